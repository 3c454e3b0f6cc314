"""The metrics service: writes campaigns and their checkpoints, answers queries, and analyses."""
