"""What disturbances change in each kind of simulator."""
