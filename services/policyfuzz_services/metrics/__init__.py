"""The metrics service: stores campaigns, answers queries about them, and analyses them."""
