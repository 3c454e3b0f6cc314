"""What each kind of job is asked, and what it answers. jobs.proto specifies the fields."""
