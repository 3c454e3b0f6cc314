"""The loop that joins the services, and the front door."""
