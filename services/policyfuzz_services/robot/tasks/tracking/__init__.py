"""Following a reference motion, or a phase clock."""
