"""Learns to warn of a crash before it happens."""
