"""Derives a declared adapter from traced runs of a script, and proves it on fresh ones."""
