"""Spaces, specs, records, errors, limits, random streams and the Protocols. No input or output."""
