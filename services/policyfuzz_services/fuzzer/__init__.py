"""Strategies, and the session that runs one for a campaign."""
