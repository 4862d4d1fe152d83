"""The making of a built-in finding."""

import math
from collections.abc import Iterable
from typing import Any

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.fixes import FIXES

_MOST_LISTED = 20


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


def layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0] or parameter


def layers_of(parameters: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(layer_of, parameters)))
