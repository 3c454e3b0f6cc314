"""What disturbances change and requirements read in each kind of simulator."""
