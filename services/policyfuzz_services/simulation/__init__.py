"""The simulation service: it resets and steps batches of episodes, and runs whole rollouts."""
