"""Converts users' policy files and live models into bundles, once, on their own machine.

`convert` is the entry point. The other modules each read one format or one library's records.
"""
