"""What a page asks to see."""

from dataclasses import dataclass, fields
from typing import Any

VIEWS = ("overview", "primary", "secondary", "layers", "events", "summary", "compare")
MOST_COMPARED = 12

Window = tuple[float, float]


@dataclass(frozen=True)
class ViewRequest:
    """The data of a `watch` message.

    Attributes:
        run: A name from the list of runs, or None for the one written last.
        window: The steps that the page has zoomed in on.
        step: Where the slider stands, or None for the latest.
        compared: The runs of the view "compare".
    """

    run: str | None = None
    view: str = "overview"
    window: Window | None = None
    step: int | None = None
    log_steps: bool = False
    compared: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, data: Any) -> "ViewRequest":
        """Raises ValueError with the field that is wrong."""
        if not isinstance(data, dict):
            raise ValueError('"data" must be an object')
        known = [field.name for field in fields(cls)]
        if data.keys() - known:
            raise ValueError(f'"data" may hold only {", ".join(known)}')
        given = {key: value for key, value in data.items() if value is not None}
        for key, value in given.items():
            expected, is_right = _RULES[key]
            if not is_right(value):
                raise ValueError(f'"{key}" must be {expected}')
        given |= {key: tuple(value) for key, value in given.items() if isinstance(value, list)}
        return cls(**given)


def _is_step(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63


def _is_window(value: Any) -> bool:
    is_pair = isinstance(value, list) and len(value) == 2 and all(map(_is_step, value))
    return is_pair and value[0] < value[1]


def _is_names(value: Any) -> bool:
    is_short = isinstance(value, list) and len(value) <= MOST_COMPARED
    return is_short and all(isinstance(name, str) for name in value)


_RULES = {
    "run": ("the name of a run", lambda value: isinstance(value, str)),
    "view": (f"one of {', '.join(VIEWS)}", lambda value: value in VIEWS),
    "window": ("a first and a later last step", _is_window),
    "step": ("a whole number", lambda value: type(value) is int and _is_step(value)),
    "log_steps": ("true or false", lambda value: isinstance(value, bool)),
    "compared": (f"a list of up to {MOST_COMPARED} names", _is_names),
}
