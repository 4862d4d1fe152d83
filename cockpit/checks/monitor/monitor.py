"""Observe a run and diagnose it as it goes."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from torch import nn

from cockpit.arguments import one_of
from cockpit.checks.monitor.announcer import Announcer, OnFinding
from cockpit.checks.monitor.backward import Block
from cockpit.checks.monitor.guard import Guard
from cockpit.checks.monitor.losses import LossTrace
from cockpit.checks.monitor.nan_case import NanCase
from cockpit.checks.monitor.observer import Observer
from cockpit.diagnosis import Finding, Rule, cause_first
from cockpit.diagnosis.run import HELD_OUT_METRIC
from cockpit.diagnosis.verdict import checked_rules
from cockpit.log import Log
from cockpit.meter import FIXED, USER, Meter

# These are diagnosed at once, however long the log is.
_URGENT = frozenset({"non_finite", "inplace_error", "loss_without_graph"})
# A review reads the whole log. One is due after a step for so many rows, so the total is linear.
_ROWS_PER_STEP = 20


def check_options(rules: Iterable[Rule], on_finding: OnFinding) -> tuple[Rule, ...]:
    """Raise on wrong arguments, and return the rules as a tuple."""
    if isinstance(on_finding, str):
        one_of(on_finding, "on_finding", ("raise", "breakpoint"))
    elif on_finding is not None and not callable(on_finding):
        raise TypeError(
            f'on_finding must be a function, "raise" or "breakpoint", got {on_finding!r}'
        )
    return checked_rules(rules)


class Monitor:
    """Writes the observations that diagnosis needs, and announces new findings.

    Args:
        model: With or without the wrappers of `torch.compile` and DistributedDataParallel.
        lossfunc: Not needed: losses are recognised in the graph.
        log: Holds each record once `add` has had it.
        add: Appends a record.
        optimizer: Can also be set later.
        scaler: The GradScaler, whose overflows are no fault.
        meter: Is charged with the time.
        rules: The user's own.
        on_finding: A function of each new finding, "raise" or "breakpoint".
        strict: Raise where an observation or a rule fails.
        announce: False keeps findings to the log, and does not trigger `on_finding`.
    """

    def __init__(
        self,
        model: nn.Module,
        lossfunc: object,
        log: Log,
        add: Callable[[dict[str, Any]], None],
        *,
        optimizer: Any = None,
        scaler: Any = None,
        meter: Meter | None = None,
        rules: Iterable[Rule] = (),
        on_finding: OnFinding = None,
        strict: bool = False,
        announce: bool = True,
    ) -> None:
        rules = check_options(rules, on_finding)
        self.log, self._add, self._meter = log, add, meter or Meter()
        self._has_own_rules = bool(rules)
        self._reviews = announce or log.path is not None
        self._announcer = Announcer(log, add, rules, on_finding, strict, announce)
        guard, losses = (
            Guard(self._meter, strict, announce),
            LossTrace(scaler, on_finding is not None),
        )
        self._observer = Observer(model, self._write, guard, losses, log.path)
        self._observer.optimizer = optimizer
        self._block = Block(self._observer, self._meter, self._after_block)
        self._is_urgent = self._closed = False
        self._next_review, self._traced_at = 0, -1
        self._keys_seen: set[str] = set()

    @classmethod
    def alone(cls, model: nn.Module, optimizer: Any = None, **options: Any) -> "Monitor":
        """One without a Cockpit, silent by default, whose `log` is in memory."""
        log, options = Log(), {"announce": False, **options}
        return cls(model, None, log, log.add, optimizer=optimizer, **options)

    @property
    def optimizer(self) -> Any:
        return self._observer.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self._observer.optimizer = optimizer

    @property
    def first_nan(self) -> NanCase | None:
        """The batch and weights of the first NaN or Inf."""
        return self._observer.incidents.first_nan

    def block(
        self, step: int, info: object = None, last: bool = True
    ) -> AbstractContextManager[None]:
        """The context for one backward pass."""
        if self._closed:
            return nullcontext()
        block = self._block
        if not block.depth:
            block.step, block.last = step, last
        return block

    @contextmanager
    def evaluating(self, step: int, phase: str) -> Iterator[None]:
        """Names the forward passes inside."""
        earlier = self._observer.name_passes((step, phase))
        try:
            yield
        finally:
            self._observer.name_passes(earlier)

    def logged(self, step: int) -> None:
        """Call this after adding metrics, or observations of another's, at `step`."""
        scored = any(map(HELD_OUT_METRIC.fullmatch, self.log.metrics.get(step, ())))
        if scored:
            self._observer.end_evaluation(step, scored=True)
        compared = "replicas" in self.log.observations.get(step, ())
        self._block.has_news |= scored or compared or self._has_own_rules
        if self._block.has_news and not self._block.depth:
            self._review()

    def diagnose(self, fold: bool = True) -> list[Finding]:
        """What is wrong so far. The log gets the findings too, but nothing is announced."""
        if not self._closed:
            self._flush()
        with self._meter(FIXED):
            found = self._announcer.findings()
            folded = cause_first(found)
            if not self._closed:
                self._announcer.record(self._observer.step, folded, folded, refresh=True)
        return folded if fold else found

    def close(self) -> None:
        """Remove every hook, and announce the findings that were held back."""
        if self._closed:
            return
        try:
            self._observer.end_step()
            self._flush()
        finally:
            self._closed = True
            self._observer.close()
        if self._reviews:
            # In a `finally` or an `except`, the exception that is on its way matters more.
            may_raise = sys.exc_info()[0] is None
            self._announcer.announce(self._announcer.review(self._observer.step, True), may_raise)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain data."""
        if not self._closed:
            self._observer.flush()
        return self._observer.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._observer.load_state_dict(state)
        self._next_review, self._traced_at = 0, -1

    def _write(self, step: int, observations: dict[str, Any]) -> None:
        earlier = self.log.observations.get(step, {}).get("losses")
        if "losses" in observations and self._traced_at == step and earlier:
            # A step that was flushed half-way must not lose the steps before it.
            observations["losses"] = {k: earlier[k] + v for k, v in observations["losses"].items()}
        if "losses" in observations:
            self._traced_at = step
        self._add({"step": step, "observations": observations})
        self._block.has_news = True
        self._is_urgent |= not _URGENT.isdisjoint(observations)
        if not self._keys_seen.issuperset(observations):
            self._keys_seen.update(observations)
            self._next_review = 0

    def _flush(self) -> None:
        self._observer.end_evaluation(self._observer.step + 1, scored=False)
        self._observer.flush()

    def _after_block(self, failed: bool) -> None:
        if not failed:
            self._review()
        elif self._is_urgent:
            with suppress(Exception):
                self._review(may_raise=False)

    def _review(self, may_raise: bool = True) -> None:
        observer, log = self._observer, self.log
        if not self._reviews or not (self._is_urgent or observer.steps >= self._next_review):
            return
        if self._is_urgent:
            observer.flush()
        self._block.has_news = self._is_urgent = False
        rows = len(log.observations) + len(log.metrics) + len(log.steps)
        self._next_review = observer.steps + max(
            min(observer.steps // 3, 50), rows // _ROWS_PER_STEP
        )
        with self._meter(FIXED):
            due = self._announcer.review(observer.step, final=False)
        with self._meter(USER):  # `on_finding` may sit at a breakpoint for an hour
            self._announcer.announce(due, may_raise)
