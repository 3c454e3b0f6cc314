"""The services behind policyfuzz. All of this package is internal."""
