"""What the path of a runner's log says of its run, also while there is no result file."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from cockpit.comparison.run import Run
from cockpit.comparison.settings import OF_THE_RUN

_LAYOUT = re.compile(
    r".*/(?P<problem>[^/]+)/(?P<optimizer>[^/]+)/(?P<setting>num_epochs__[^/]+)/(?:cockpit/)?"
    r"random_seed__(?P<seed>\d{1,20})__[^/]*__log\.json(?:\.gz)?"
)


def run_of_path(log: Path) -> Run | None:
    """A run without final values, or None unless the log lies where a runner puts one."""
    if not (parts := _LAYOUT.fullmatch(log.absolute().as_posix())):
        return None
    words = parts["setting"].split("__")
    pairs = zip(words[::2], map(_value, words[1::2]), strict=False)
    # As in a result file: those of the optimizer first, and none that is None.
    ordered = sorted(pairs, key=lambda pair: pair[0] in OF_THE_RUN)
    return Run(
        log,
        parts["optimizer"],
        {},
        problem=parts["problem"],
        seed=int(parts["seed"]),
        hyperparameters={name: value for name, value in ordered if value is not None},
        log_file=log,
    )


def _value(text: str) -> Any:
    try:
        return json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, MemoryError):
        return text
