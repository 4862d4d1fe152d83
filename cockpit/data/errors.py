"""How a loader says that it has no data."""


class DataError(ValueError):
    """A data set cannot be had. The message is one line that names the place and the cause."""
