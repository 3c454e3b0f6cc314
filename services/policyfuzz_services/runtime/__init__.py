"""Processes, files, logs, retries, the user's code and gRPC."""
