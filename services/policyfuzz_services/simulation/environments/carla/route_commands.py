"""The last column of a route, with the values of CARLA's RoadOption."""

LEFT, RIGHT, STRAIGHT, FOLLOW_LANE = 1, 2, 3, 4
"""The first three are those of waypoints inside a junction."""
