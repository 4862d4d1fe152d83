"""Turn the user's step into one value that engines read, and replay it."""
