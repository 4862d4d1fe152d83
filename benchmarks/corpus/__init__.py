"""Training programs with one planted fault each, and healthy ones, in two halves.

Thresholds are set on `tune`, and `python -m benchmarks.diagnosis` reports its rates on `report`.
The programs are model-labelled. `python -m benchmarks.corpus` checks each label by plain training.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from benchmarks.corpus import report, tune
from benchmarks.corpus.program import Program

HALVES: dict[str, list[Program]] = {
    "tune": [*tune.FAULTY, *tune.HEALTHY],
    "report": [*report.FAULTY, *report.HEALTHY],
}
PROGRAMS = {program.name: program for half in HALVES.values() for program in half}


def select(half: str, names: Sequence[str] = ()) -> list[Program]:
    """The programs of a half, or those that go by one of the names, codes or glob patterns."""

    def matches(program: Program, name: str) -> bool:
        return fnmatchcase(program.name, name) or program.name.startswith(f"{name}.")

    for name in names:
        if not any(matches(program, name) for program in HALVES[half]):
            raise ValueError(f"the {half} half has no program {name!r}")
    return [p for p in HALVES[half] if not names or any(matches(p, name) for name in names)]
