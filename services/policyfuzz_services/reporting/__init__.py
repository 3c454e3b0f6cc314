"""What jobs share to show their results: phrases, notices, tables, plots, pages and JUnit."""
