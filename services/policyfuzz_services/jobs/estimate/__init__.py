"""How often an agent fails under the declared distributions."""
