"""The processes in which rollouts, and all of the users' code, run."""
