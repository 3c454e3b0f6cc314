"""Errors of a robot's sensors, and the state that the robot believes itself to be in."""
