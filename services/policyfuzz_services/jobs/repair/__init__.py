"""Trains an agent on its crashes, and measures whether it got better."""
