"""Groups crashes into failure modes, and explains each."""
