"""Run workers side by side, and let them take turns, so that all meet the same machine."""

import json
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

_WARM_UP_STEPS = 3
# By default glibc hands freed tensors back to the system, and a plain step then spends up to a
# quarter of its time on page faults. Any tool that fragments the heap would seem to be a gain.
_STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**33), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


@dataclass(frozen=True)
class Job:
    workload: str
    tool: str = "plain"
    options: dict[str, Any] = field(default_factory=dict)
    device: str = "cpu"
    batch: float = 1
    width: float = 1
    sgd: bool = False


class Turn(NamedTuple):
    seconds: float
    steps: int
    peak: float

    @property
    def per_step(self) -> float:
        return self.seconds / self.steps


class Crash(Exception):
    """A tool could not train the workload."""


class Worker:
    def __init__(self, job: Job, first_on_path: Path | None = None) -> None:
        folders = filter(None, (first_on_path, Path(__file__).parents[1]))
        path = {"PYTHONPATH": os.pathsep.join(map(str, folders))}
        self._process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("worker.py"), json.dumps(asdict(job))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | _STEADY_HEAP | path,
        )

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *error: Any) -> None:
        with suppress(BrokenPipeError):
            self._process.__exit__(*error)

    def train(self, seconds: float, fewest_steps: int = 1) -> Turn:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([seconds, fewest_steps]), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline() or '{"error": "the process died"}')
        if "error" in answer:
            raise Crash(answer["error"])
        return Turn(**answer)


class Comparison(NamedTuple):
    ratio: float  # the median over the turns
    quartiles: tuple[float, float]
    extra_megabytes: float
    plain_seconds: float


def compare(
    plain: Worker, job: Job, turns: int, seconds: float, folder: Path | None = None
) -> Comparison:
    """Each turn of the job is set against the turns of plain training before and after it."""
    with ExitStack() as stack:
        worker = stack.enter_context(Worker(job, folder))
        worker.train(0, 1 if job.tool == "peer" else _WARM_UP_STEPS)
        plain.train(0, _WARM_UP_STEPS)
        baseline, own = [plain.train(seconds)], []
        for _ in range(turns):
            own.append(worker.train(seconds))
            baseline.append(plain.train(seconds))
    ratios = [
        2 * turn.per_step / (before.per_step + after.per_step)
        for turn, before, after in zip(own, baseline, baseline[1:], strict=False)
    ]
    low, _, high = statistics.quantiles(ratios, method="inclusive") if turns > 1 else ratios * 3
    return Comparison(
        statistics.median(ratios),
        (low, high),
        own[-1].peak - baseline[-1].peak,
        statistics.median(turn.per_step for turn in baseline),
    )
