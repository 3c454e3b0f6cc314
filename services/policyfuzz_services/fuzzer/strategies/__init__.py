"""The built-in search strategies, each in one file with the models that it learns."""
