"""Processes, files, logs, retries, user code, gRPC, the supervisor, and upgrades of old formats."""
