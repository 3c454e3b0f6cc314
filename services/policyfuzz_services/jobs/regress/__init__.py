"""Tests whether a new agent is worse than a campaign's own."""
