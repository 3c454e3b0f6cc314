"""The user's own sim2sim script: run as it is, traced, and turned into a declared adapter."""
