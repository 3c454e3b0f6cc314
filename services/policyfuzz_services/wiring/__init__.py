"""Puts the services together, in one process or behind gRPC servers."""
