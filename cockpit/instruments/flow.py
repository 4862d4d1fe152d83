"""Groups of panels, broken into the rows of a screen."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from cockpit.instruments.charts import Heading

_Member = TypeVar("_Member")

_MOST_IN_A_ROW = 4


def flow(
    groups: Iterable[tuple[Heading, Sequence[_Member]]], length: int
) -> list[tuple[list[_Member], list[Heading]]]:
    """Small groups share a row of about `length`, and large ones take several. None has a gap."""
    rows: list[tuple[list[_Member], list[Heading]]] = []
    for heading, members in groups:
        taken = len(rows[-1][0]) if rows and rows[-1][1] else _MOST_IN_A_ROW
        # Rather a tight row than a lone panel across the page.
        room = _MOST_IN_A_ROW if taken == 1 else length
        if members and taken + len(members) <= room:
            rows[-1][0].extend(members)
            rows[-1][1].append(replace(heading, span=len(members)))
            continue
        for index, part in enumerate(evenly(members, length)):
            rows.append((part, [] if index else [replace(heading, span=len(part))]))
    return rows


def evenly(members: Sequence[_Member], most: int) -> list[list[_Member]]:
    """The fewest rows of at most `most`, with lengths as equal as can be."""
    if not members:
        return []
    rows = np.array_split(np.arange(len(members)), math.ceil(len(members) / most))
    return [[members[index] for index in row] for row in rows]
