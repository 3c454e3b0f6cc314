"""The stored form of campaigns, studies and their results. docs/format.md describes it."""
