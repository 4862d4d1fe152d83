"""The networks of the built-in problems."""
