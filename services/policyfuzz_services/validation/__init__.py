"""The differential check that a crash was avoidable."""
