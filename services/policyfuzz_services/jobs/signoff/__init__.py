"""A campaign, its triage, the envelope and the estimate within one budget, and their verdict."""
