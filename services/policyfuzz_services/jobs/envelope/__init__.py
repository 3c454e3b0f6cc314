"""How much of each disturbance an agent tolerates."""
