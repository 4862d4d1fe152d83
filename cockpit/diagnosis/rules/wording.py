"""The making of a built-in finding."""

import math
from collections.abc import Iterable
from typing import Any

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.fixes import FIXES

_MOST_NAMED, _MOST_LISTED = 3, 20


def finding(
    code: str, severity: str, step: float, where: str | None, message: str, **evidence: Any
) -> Finding:
    """Evidence that is not known, as None or NaN, is left out."""
    known = {
        name: value[:_MOST_LISTED] if isinstance(value, list) else value
        for name, value in evidence.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }
    plain = {name: float(v) if isinstance(v, float) else v for name, v in known.items()}
    return Finding(code, severity, int(step), where, message, plain, FIXES[code])


def listed(names: Iterable[str]) -> str:
    """Such as "a, b, c and 4 more"."""
    names = list(names)
    if len(names) > _MOST_NAMED + 1:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0] or parameter


def layers_of(parameters: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(layer_of, parameters)))
