"""The study's driving benchmark, on CARLA servers that the user or the operator runs."""
