"""Metrics and statistics of stored campaigns. docs/studies.md defines each."""
