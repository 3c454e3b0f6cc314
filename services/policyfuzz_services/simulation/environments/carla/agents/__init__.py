"""The policies that drive in CARLA, which the agent service runs."""
