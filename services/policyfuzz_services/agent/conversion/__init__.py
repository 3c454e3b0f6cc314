"""Turns what users have into bundles, once, on their own machine."""
