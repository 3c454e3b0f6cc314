"""What the product knows about the worth of a result, as data.

`notice.py` defines a notice. Each other module declares the kinds of one topic, and `catalogue.py`
finds them all.
"""
