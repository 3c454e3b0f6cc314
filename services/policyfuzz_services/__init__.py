"""The services behind policyfuzz. Internal, apart from what docs/extending.md names."""
