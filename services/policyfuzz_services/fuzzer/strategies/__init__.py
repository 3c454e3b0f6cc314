"""One method in each file."""
