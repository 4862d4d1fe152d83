"""Behind the facade: the life of a step, and the way from its quantities into the log."""
