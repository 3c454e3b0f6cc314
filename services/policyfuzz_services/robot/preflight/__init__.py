"""The trial that tells a wrongly connected policy from a weak one."""
