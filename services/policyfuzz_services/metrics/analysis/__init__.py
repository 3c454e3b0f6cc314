"""Metrics and statistics of stored campaigns. docs/study/studies.md defines each."""
