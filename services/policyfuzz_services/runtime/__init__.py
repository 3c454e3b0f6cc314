"""Processes, files, logs, retries, plug-ins and gRPC."""
