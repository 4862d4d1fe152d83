"""How Cockpit says that it could not measure something."""


class CockpitWarning(UserWarning):
    """Something was skipped or looks misconfigured. Training goes on."""


class Skip(RuntimeError):
    """A value cannot be had. The message is the reason that goes into the log.

    Raise it from a quantity to leave the step out. With `strict=True` it reaches the user.

    Args:
        reason: Why, and what the user can do about it.
        expected: Nothing is wrong, so there is no warning, and `strict` does not raise.
    """

    def __init__(self, reason: str, *, expected: bool = False) -> None:
        super().__init__(reason)
        self.expected = expected


def reason_of(error: Exception) -> str:
    """One line for the log."""
    if isinstance(error, Skip):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def without_frames(error: Exception) -> Exception:
    """For an error that is kept. Its frames hold replays, in cycles that are collected late."""
    link: BaseException | None = error
    while link is not None:
        link.__traceback__, link.__context__ = None, None
        link = link.__cause__
    return error
