"""The kinds of task, each a preset of terms with its requirements and its preflight."""
