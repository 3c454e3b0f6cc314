"""Readers of the files in which training frameworks describe how a policy is connected."""
