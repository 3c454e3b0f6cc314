"""The campaign directory, and what is computed from it."""
