"""The study's driving benchmark, on CARLA servers that the user or the operator runs."""

LEFT, RIGHT, STRAIGHT, FOLLOW_LANE = 1, 2, 3, 4
"""The commands in a route's last column, as CARLA's RoadOption; 1 to 3 are in junctions."""
