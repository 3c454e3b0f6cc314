"""The fuzzer service: the search strategies, and the session that runs one for a campaign."""
