"""The back end that simulates a batch of robots, and what disturbances do to it."""
