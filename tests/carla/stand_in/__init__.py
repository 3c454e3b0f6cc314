"""Speaks CARLA's wire protocol to the real client. It is a test fixture, and no simulator."""
