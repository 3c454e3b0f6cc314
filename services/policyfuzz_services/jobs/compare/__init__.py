"""Ranks checkpoints on the same cases."""
