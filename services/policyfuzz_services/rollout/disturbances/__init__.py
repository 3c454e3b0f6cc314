"""The kinds of disturbance, and how a spec declares one."""
