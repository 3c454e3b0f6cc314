"""Commands that explain crashes and check for their return: triage and regress."""
