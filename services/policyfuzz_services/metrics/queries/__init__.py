"""Answers questions about stored campaigns, reading one segment at a time."""
