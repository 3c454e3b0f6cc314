"""The episode loop and its stages, and the runner that turns cases into results."""
