"""The directories of campaigns, studies and jobs."""
