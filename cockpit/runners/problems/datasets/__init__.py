"""The data of the built-in problems."""
