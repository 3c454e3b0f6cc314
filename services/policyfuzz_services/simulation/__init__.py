"""Environments: batched reset and step, and whole rollouts."""
