"""Reads a campaign as a user states it, in a file or in options, and turns it into a spec."""
