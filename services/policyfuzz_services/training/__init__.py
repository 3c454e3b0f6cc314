"""The recipes behind the bundled agents."""
