"""The recipes, tasks and checkpoint selection behind the bundled agents."""
