"""How Cockpit says that it could not measure something."""

import re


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


class Inapplicable(Skip):
    """The model has nothing that the quantity is about, so the log does not mention it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, expected=True)


class OutOfTime(Skip):
    """Work of Cockpit's own choosing was abandoned, with at least `seconds` still to go."""

    def __init__(self, seconds: float) -> None:
        reason = "it takes longer than the budget allows a step; pass `track_interval` to have it"
        super().__init__(reason, expected=True)
        self.seconds = seconds
        self.account: object = None  # the meter's, on which it happened


class OutOfMemory(Skip):
    """Work was left out or abandoned, so that the job keeps the memory that it needs."""

    def __init__(self, reason: str, need: float = 0.0, *, expected: bool = False) -> None:
        super().__init__(reason, expected=expected)
        self.need = need


_ALLOCATION_FAILED = re.compile(
    "can't allocate memory|not enough memory|out of memory|bad_alloc|ALLOC_FAILED"
    "|could not (create|execute) a primitive$"
)


def is_failed_allocation(error: BaseException) -> bool:
    """On the host, PyTorch has no class for it."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return type(error) is RuntimeError and bool(_ALLOCATION_FAILED.search(str(error)))


def exhaustion(error: BaseException | None) -> OutOfTime | OutOfMemory | None:
    """The lack of time or memory that is behind an error, if that is what it is."""
    while error is not None:
        if isinstance(error, (OutOfTime, OutOfMemory)):
            return error
        if is_failed_allocation(error):
            return OutOfMemory("an allocation failed for lack of memory")
        error = error.__cause__
    return None


def raise_if_exhausted(error: Exception) -> None:
    """For a handler that would blame the model, or try a dearer route."""
    if (found := exhaustion(error)) is not None:
        raise found from None


def reason_of(error: Exception) -> str:
    """One line for the log."""
    error = error if isinstance(error, Skip) else exhaustion(error) or error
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
