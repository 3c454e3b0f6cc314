"""The commands that make and judge a safety monitor."""
