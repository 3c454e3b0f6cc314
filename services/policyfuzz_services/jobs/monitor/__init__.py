"""Trains and evaluates safety monitors."""
