"""A robot's scene: its files, its compiled model, its servos and its ground."""
