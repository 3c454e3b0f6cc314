"""The terms that tasks are made of: observations, actions, commands, endings and signals."""
