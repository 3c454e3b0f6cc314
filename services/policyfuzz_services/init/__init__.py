"""The init command, which writes a first campaign file for an environment, agent or robot."""
