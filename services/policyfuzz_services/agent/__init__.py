"""The agent service, which runs policies on batches of episodes, and policy conversion."""
