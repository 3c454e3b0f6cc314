"""Runs an unmodified script in child processes, and takes control of its policy and physics."""
