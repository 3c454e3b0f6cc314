"""The campaign service, and the loop that joins the other services to run a campaign."""
