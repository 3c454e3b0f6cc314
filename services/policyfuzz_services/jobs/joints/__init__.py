"""The stage of a sign-off that names the joint which runs hottest and the one that shakes first."""
