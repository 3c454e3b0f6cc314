"""A trained safety monitor at work: its file, its service, and a Gymnasium wrapper."""
