"""Notices: what the product knows about the worth of a result, as data.

`notice.py` defines a notice, and the other modules declare the kinds that several features share. A
service or a job declares its own kinds in its `notices.py`.
"""
