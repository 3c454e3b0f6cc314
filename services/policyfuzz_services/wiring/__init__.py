"""The only place that knows which implementation stands behind each Protocol."""
