"""Reports of campaigns and studies, from stored data alone."""
