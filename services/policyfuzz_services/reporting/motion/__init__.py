"""Where in a reference motion a policy fails: the counts, their sentences and their plot."""
