"""How a drill refuses a request."""

import reprlib
from collections.abc import Collection
from typing import Any


class DrillError(ValueError):
    """A request was refused, and the episode is unchanged.

    Attributes:
        code: "malformed", "invalid", "out_of_order", or "no_plan" if the baseline is at a loss.
    """

    def __init__(self, message: str, code: str = "invalid") -> None:
        super().__init__(message)
        self.code = code


def quoted(value: Any) -> str:
    """A client's value for a message: short, however long or deep it is."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to write the longest numbers out.
        return "a huge number"


def choice(value: Any, name: str, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise DrillError(f"{name} must be one of {', '.join(known)}; got {quoted(value)}")
    return value


def only_fields(given: Collection[Any], known: Collection[str], owner: str) -> None:
    for name in given:
        if name not in known:
            takes = f"only {', '.join(known)}" if known else "no fields"
            raise DrillError(f"{owner} takes {takes}; got {quoted(name)}")
