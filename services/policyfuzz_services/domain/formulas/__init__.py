"""Signal temporal logic: its syntax, its checks and its margins."""
