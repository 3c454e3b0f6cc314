"""The environments, one file or folder each."""
