"""The command that repairs an agent."""
