"""Running episodes: the episode loop, its pipeline of stages, and the evaluation of cases."""
