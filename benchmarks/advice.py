"""How often `advise` sends a run the right way, on grids of rates and of batch sizes."""

import argparse
import math
import statistics
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from benchmarks.advice_grids import Store, Trial, best_of
from benchmarks.advice_problems import HALVES, OPTIMIZERS, schedule_of
from cockpit import advise
from cockpit.text import table

_REACH, _BAD, _AS_GOOD = 3, 1.15, 1.05
_VERDICTS = ("raise", "keep", "lower", "unknown")
_BATCH_STEPS = 400
# Large batches are affordable on these alone.
_FURTHER_BATCHES = {"fashion_mlp": (512,), "friedman": (512, 4096), "table": (512, 4096)}


class Outcome(NamedTuple):
    """Losses are over the best of the grid, and at most that of the untrained model.

    Attributes:
        distance: From the best rate, in factors of √10.
        after: The loss at the advised rate, rounded to the grid.
    """

    trial: Trial
    distance: int
    verdict: str
    loss: float
    after: float

    @property
    def direction(self) -> int:
        return {"raise": 1, "lower": -1}.get(self.verdict, 0)

    @property
    def is_right(self) -> bool:
        return self.direction * self.distance < 0

    @property
    def is_wrong(self) -> bool:
        """That includes any move from the best rate."""
        return bool(self.direction) and not self.is_right


def rate_grid(store: Store, start: Trial, with_held_out: bool) -> Iterator[Outcome]:
    best = best_of(start, store.watched_loss, _REACH)
    trials = [best.at(best.exponent + distance) for distance in range(-_REACH, _REACH + 1)]
    # A loss of 1e30 would outweigh all other gaps, and no run is worse than one that did nothing.
    worst = store.loss(start._replace(steps=0))
    for trial in trials:
        log = copy(store.log(trial))
        log.metrics = log.metrics if with_held_out else {}
        advice = advise(log)["learning_rate"]
        advised = trial.at(trial.exponent + round(2 * math.log10(advice["factor"])))
        losses = (min(store.loss(each), worst) / store.loss(best) for each in (trial, advised))
        yield Outcome(trial, trial.exponent - best.exponent, advice["verdict"], *losses)


def _of(part: int, whole: int) -> str:
    return f"{part} of {whole}" + (f", {part / whole:.1%}" if whole else "")


def rate_summary(outcomes: Sequence[Outcome]) -> list[str]:
    bad = [outcome for outcome in outcomes if outcome.loss > _BAD]
    closed = [(o.loss - o.after) / (o.loss - 1) for o in bad] or [math.nan]
    counts = Counter((outcome.distance, outcome.verdict) for outcome in outcomes)
    distances = range(-_REACH, _REACH + 1)
    rows = [[verdict, *(str(counts[d, verdict]) for d in distances)] for verdict in _VERDICTS]
    head = ["Rate over the best", *(f"{10 ** (d / 2):.2g}" for d in distances)]
    return [
        table([head, *rows], right=range(1, len(head))),
        "Runs over 15% above the best that are sent the right way: "
        + _of(sum(outcome.is_right for outcome in bad), len(bad)),
        f"Runs sent the wrong way: {_of(sum(o.is_wrong for o in outcomes), len(outcomes))}",
        f"Of their gap, one round of advice closes {statistics.median(closed):.0%} in the median, "
        f"and {statistics.mean(closed):.0%} on average",
        f"Then within 15% of the best: {_of(sum(o.after <= _BAD for o in bad), len(bad))}",
        "Runs that the advice makes over 15% worse: "
        + _of(sum(o.after > _BAD * o.loss for o in outcomes), len(outcomes)),
    ]


def batch_grid(store: Store, start: Trial) -> Iterator[tuple[Trial, str, float]]:
    """Each verdict with the loss after it over that before, both at their best rates.

    Where the verdict is "unknown", the loss is what "raise" would have led to.
    """
    for batch in (start.batch // 4, start.batch * 2, *_FURTHER_BATCHES.get(start.problem, ())):
        start = best_of(start._replace(batch=batch), store.loss, 1)
        verdict = advise(store.log(start))["batch_size"]["verdict"]
        changed = start._replace(batch=2 * batch, steps=start.steps // 2)
        changed = start._replace(batch=batch // 2) if verdict == "lower" else changed
        yield start, verdict, store.loss(best_of(changed, store.loss, 1)) / store.loss(start)


def _rates(store: Store, half: str, names: Sequence[str], optimizers: Sequence[str]) -> None:
    starts = [
        Trial(half, name, kind, schedule_of(half, name, kind), own.batch, own.steps, exponent)
        for name, own in HALVES[half].items()
        for kind, (_, exponent) in OPTIMIZERS.items()
        if name in names and kind in optimizers
    ]
    for with_held_out in (True, False):
        print(f"\n{'With' if with_held_out else 'Without'} the held-out loss in the log")
        outcomes: list[Outcome] = []
        for start in starts:
            outcomes += (grid := list(rate_grid(store, start, with_held_out)))
            cells = (f"{o.loss:6.2f} {o.verdict:7}" for o in grid)
            print(f"{start.problem:20}{start.optimizer:9}{start.schedule:9}", *cells, flush=True)
        print("", *rate_summary(outcomes), sep="\n")


def _batches(store: Store, half: str, names: Sequence[str]) -> None:
    holds: dict[str, list[bool]] = {}
    for place, (name, own) in enumerate(HALVES[half].items()):
        kind = ("adamw", "momentum")[place // 2 % 2]
        start = Trial(half, name, kind, "cosine", own.batch, _BATCH_STEPS, OPTIMIZERS[kind][1])
        for trial, verdict, ratio in batch_grid(store, start) if name in names else ():
            holds.setdefault(verdict, []).append(ratio <= _AS_GOOD)
            print(f"{name:20}{kind:9}{trial.batch:5} {verdict:8}{ratio:5.2f}", flush=True)
    for verdict, held in holds.items():
        what = '"raise" would have ended' if verdict == "unknown" else "the change ends"
        print(f"{verdict}: {what} within 5% of the loss in {_of(sum(held), len(held))}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.advice", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PROBLEM", help="default: all of the half")
    parser.add_argument("--half", choices=HALVES, required=True)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--batch", action="store_true", help="check the advice on the batch size")
    purpose = "keep the runs in this folder, and reuse those that it holds"
    parser.add_argument("--logs", type=Path, metavar="DIR", help=purpose)
    options = parser.parse_intermixed_args(arguments)
    names = options.names or list(HALVES[options.half])
    if strangers := [name for name in names if name not in HALVES[options.half]]:
        parser.error(f"the {options.half} half has no problem {strangers[0]!r}")
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        store = Store(options.logs or Path(scratch))
        if options.batch:
            _batches(store, options.half, names)
        else:
            _rates(store, options.half, names, options.optimizers)
    return 0


if __name__ == "__main__":
    sys.exit(main())
