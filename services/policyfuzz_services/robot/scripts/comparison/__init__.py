"""Compares a declared adapter with a script or a recorded log, and names each difference."""
