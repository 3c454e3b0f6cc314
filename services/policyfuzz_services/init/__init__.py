"""Writes a first campaign file, from an environment, an agent or a deployment file."""
