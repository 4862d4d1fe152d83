"""What became of the runs of a sweep."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from cockpit.log.printable import printable

Status = Literal["finished", "diverged", "skipped", "failed"]


@dataclass(frozen=True)
class Outcome:
    """One run's.

    Attributes:
        status: "skipped" means that its result was there before the sweep.
        reason: Why it failed.
        output_file: What it printed, such as warnings or a traceback, if it printed anything.
    """

    label: str
    status: Status
    result_file: Path | None = None
    reason: str = ""
    output_file: Path | None = None

    def __str__(self) -> str:
        line = printable(f"{self.status:8}  {self.label}" + (self.reason and f": {self.reason}"))
        return line + (
            f"\n{'':10}see {printable(str(self.output_file))}" if self.output_file else ""
        )


@dataclass(frozen=True)
class SweepReport:
    """An outcome for each run, in the order of the plan. Printing it names those that failed."""

    outcomes: tuple[Outcome, ...]

    @property
    def failed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "failed"]

    @property
    def result_files(self) -> list[Path]:
        return [outcome.result_file for outcome in self.outcomes if outcome.result_file]

    def __str__(self) -> str:
        counts = Counter(outcome.status for outcome in self.outcomes)
        parts = [f"{counts[status]:,} {status}" for status in get_args(Status) if counts[status]]
        total = f"{len(self.outcomes):,} run{'' if len(self.outcomes) == 1 else 's'}"
        return "\n".join([f"{total}: {', '.join(parts)}", *map(str, self.failed)])
