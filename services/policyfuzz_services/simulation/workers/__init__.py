"""The worker processes, in which rollouts and all of the user's code run."""
