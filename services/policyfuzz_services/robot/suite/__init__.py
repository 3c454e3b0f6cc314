"""The suite `hardware`: standard disturbances, scaled to a robot. See docs/hardware.md."""
