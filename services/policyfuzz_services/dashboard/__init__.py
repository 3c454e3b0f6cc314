"""The dashboard: web pages over the campaign, job and query services."""
