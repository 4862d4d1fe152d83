"""When a quantity is tracked. Any function from the step to a bool is a schedule.

Cockpit asks ahead of each step and again at it, so a schedule should not count its calls.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from cockpit.arguments import whole_number

Schedule = Callable[[int], bool]


@dataclass(frozen=True)
class _Linear:
    interval: int
    offset: int

    def __call__(self, step: int) -> bool:
        return step >= self.offset and (step - self.offset) % self.interval == 0


def linear(interval: int, offset: int = 0) -> Schedule:
    """Every `interval`-th step, from `offset` on."""
    return _Linear(whole_number(interval, "interval", 1), whole_number(offset, "offset", 0))


def logarithmic(start: float, end: float, steps: int = 300, base: float = 10) -> Schedule:
    """Step 0, and up to `steps` steps spaced evenly on a log scale from base^start to base^end.

    `logarithmic(0, 4, 50)` tracks densely at first and ends at step 10,000.
    """
    count = whole_number(steps, "steps", 1)
    if not (start <= end and base > 1):
        raise ValueError(f"need start <= end and base > 1, got {start}, {end} and {base}")
    if end * math.log10(base) > 18:
        raise ValueError(f"start and end are exponents: step {base}^{end} will never come")
    exponents = (start + (end - start) * i / max(count - 1, 1) for i in range(count))
    return frozenset({0, *(round(base**exponent) for exponent in exponents)}).__contains__
