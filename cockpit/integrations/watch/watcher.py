"""Pass each backward pass and each update of the process to the run that it belongs to."""

import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from cockpit import meter
from cockpit.capture.backward import OptimizerListener, watch_optimizers, watching_backward
from cockpit.capture.wrappers import Modules, parameters_of, unwrap
from cockpit.diagnosis import FindingError
from cockpit.errors import reason_of
from cockpit.integrations.redirection import hide_redirection
from cockpit.integrations.session import Session, warn
from cockpit.integrations.watch.discovery import (
    HIDDEN,
    Census,
    Trainee,
    a_last_weight,
    weights_below,
)
from cockpit.integrations.watch.first_calls import FirstCalls
from cockpit.integrations.watch.run import Run, Site
from cockpit.ranks import is_in_a_job
from cockpit.threads import EXCLUSIVE, replaced

_LINES_OF_A_SITE, _MOST_SITES = 24, 4096
# A search for models takes a tenth of a second or more. Beyond these seconds, so much of the time.
_FREE_SEARCHING, _SHARE_OF_SEARCHING = 5.0, 0.01
_INHERITED: list[Any] = []


class Logs(Protocol):
    def new(self, trainee: Trainee) -> tuple[Session, int] | None:
        """For a model that is met for the first time, with its step. None leaves it unwatched."""

    def opened(self) -> None: ...

    def discard(self, session: Session) -> None:
        """It is closed, and holds nothing of use."""


def _lines() -> tuple[Any, ...]:
    frame, lines = sys._getframe(2), []
    for _ in range(_LINES_OF_A_SITE):
        lines.append((id(frame.f_code), frame.f_lineno))
        if (frame := frame.f_back) is None:  # type: ignore[assignment]
            break
    return tuple(lines)


def _anchor(model: nn.Module) -> nn.Module:
    """What stays the same when a model is wrapped or put together again."""
    return unwrap(next(model.children()) if isinstance(model, Modules) else model)


class _Flag(threading.local):
    is_set = False


class Watcher(OptimizerListener):
    """Makes a run for each model that trains on a loss of its own.

    A run holds its model, so it *rests* when the program seems done with that: it is closed, and
    opened again if training goes on after all. Then it stays open.

    Args:
        everywhere: Whether it sees all passes of the process. Otherwise the caller hands it those
            of models that outlive it, and no run rests.
        loading: The seconds that it took to import Cockpit, which the first run pays.
    """

    def __init__(self, logs: Logs, everywhere: bool = True, loading: float = 0.0) -> None:
        self._logs, self._runs, self._everywhere = logs, dict[Run, ExitStack](), everywhere
        self._routes: dict[Site, list[Run]] = {}
        self._by_optimizer = weakref.WeakKeyDictionary[Optimizer, Run | None]()
        self._resting = weakref.WeakKeyDictionary[nn.Module, tuple[Session, int]]()
        self._may_rest: dict[Run, tuple[nn.Module, int]] = {}
        self._lock, self._at_work = threading.RLock(), _Flag()
        self._started, self._searching, self._has_failed = meter.now(), 0.0, False
        self._stepped_last, self._has_passed = set[int](), False
        self._starting = loading  # the seconds that no run has paid for yet
        self._installed = ExitStack()
        self._installed.callback(watch_optimizers(self))
        self._first_calls = FirstCalls(self._meet) if everywhere else None
        if self._first_calls is not None:
            self._installed.callback(self._first_calls.close)
            self._installed.enter_context(watching_backward(self.backward, everywhere=True))

    def expect_those_that_exist(self) -> None:
        """The optimizers that were made before this watcher."""
        if self._first_calls is not None:
            self._first_calls.expect(Census().optimizers)

    def next_steps(self) -> dict[Session, int]:
        """Of the sessions that are open."""
        return {run.session: run.number + bool(run.stepped) for run in self._runs}

    def start_afresh(self) -> None:
        """In a forked process. The runs are kept from being collected, which would write them."""
        _INHERITED.append((self._runs, self._resting))
        self._runs, self._routes, self._may_rest = {}, {}, {}
        self._by_optimizer, self._resting = weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()
        self._lock = threading.RLock()

    def close(self) -> None:
        self._installed.close()
        with self._lock, ExitStack() as closing:
            for run in reversed(list(self._runs)):
                closing.callback(self._close, run)

    def backward(self, run: Callable[[], Any], roots: Any, seeds: Any, inputs: Any) -> Any:
        if self._is_busy():
            return run()  # one of Cockpit's own
        self._at_work.is_set = True
        try:
            started, starting, first = meter.now(), self._starting, a_last_weight(roots)
            site = hash((_lines(), id(first), len(inputs)))
            runs = [] if first is None else self._route(site, roots, inputs)
            owners = [each for each in runs if each.takes(site, is_shared=len(runs) > 1)]
            self._has_passed = True
            for owner in self._whose_turn(owners) if len(owners) > 1 else owners:
                run = partial(owner.backward, site, run, roots, seeds, inputs)
            if runs:
                runs[0].meter.add(meter.FIXED, meter.now() - started - (self._starting - starting))
            if owners and self._starting:
                owners[0].meter.add(meter.START, self._starting)
                self._starting = 0.0
            return run()
        finally:
            self._at_work.is_set = False

    def _whose_turn(self, owners: list[Run]) -> list[Run]:
        """A loop over the optimizers makes each model's pass on the same line."""
        waiting = [run for run in owners if self._stepped_last.isdisjoint(map(id, run.optimizers))]
        return waiting if waiting and all(run.is_cleared() for run in waiting) else owners

    def optimizer_step(self, optimizer: Any, has_closure: bool, is_over: bool) -> None:
        if self._is_busy():
            return
        if is_over:
            if self._has_passed:
                self._stepped_last, self._has_passed = set(), False
            self._stepped_last.add(id(optimizer))
        try:
            run = self._by_optimizer[optimizer]
        except KeyError:
            held = set(parameters_of([optimizer]))
            owners = (run for run in list(self._runs) if not held.isdisjoint(run.weights))
            run = self._by_optimizer[optimizer] = next(owners, None)
            if run is None and any(map(_is_a_weight, held)):
                self._routes.clear()  # A pass that seemed to be known reaches a further model.
        if run is not None:
            self._at_work.is_set = True
            try:
                run.after_update(optimizer) if is_over else run.before_update(
                    optimizer, has_closure
                )
            finally:
                self._at_work.is_set = False

    def _is_busy(self) -> bool:
        """Whether this thread is doing Cockpit's own work, such as a replay or preflight."""
        return self._at_work.is_set or EXCLUSIVE._is_owned()  # type: ignore[attr-defined]

    def _meet(self, weights: dict[Any, None]) -> None:
        if not self._is_busy():
            with self._lock, replaced(self._at_work, "is_set", True):
                self._try_to_discover(weights, is_late=False)

    def _try_to_discover(self, reached: dict[Any, None], is_late: bool) -> None:
        started = meter.now()
        try:
            self._discover(reached, is_late)
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                warn(f"Cockpit leaves a model unwatched: {reason_of(error)}")
        self._starting += meter.now() - started

    def _route(self, site: Site, roots: Sequence[Any], inputs: Sequence[Any]) -> list[Run]:
        """The runs whose weights the pass reaches."""
        runs = self._routes.get(site)
        if runs is not None and not any(map(Run.has_two_models, runs)):
            return runs
        with self._lock:
            reached = dict.fromkeys(
                filter(_is_a_weight, inputs) if inputs else weights_below(roots)
            )
            self._try_to_discover(reached, is_late=True)
            runs = self._reaching(reached)
            if len(self._routes) >= _MOST_SITES:
                self._routes.clear()
            self._routes[site] = runs
        return runs

    def _reaching(self, reached: dict[Any, None]) -> list[Run]:
        runs = [run for run in self._runs if not run.weights.isdisjoint(reached)]
        unseen = (run for run in self._runs if run.is_sharded or HIDDEN in reached)
        return runs or sorted(unseen, key=Run.was_called)[-1:]

    def _discover(self, reached: dict[Any, None], is_late: bool) -> None:
        for run in [run for run in self._runs if run.has_two_models()]:
            self._split(run)
        taken = set[Any]().union(*(run.weights for run in self._runs))
        free = dict.fromkeys(weight for weight in reached if weight not in taken)
        allowed = _FREE_SEARCHING + _SHARE_OF_SEARCHING * (meter.now() - self._started)
        if not free or self._searching > allowed:
            return
        # By this thread's clock, so that a busy machine leaves no model unwatched.
        started, census = time.thread_time(), Census()
        self._searching += time.thread_time() - started
        optimizers, others = census.optimizers_for(free, taken), self._reaching(reached)
        # Beside a model that has an optimizer, one without is a part of the loss.
        if not (optimizers or all(run.is_by_hand for run in others)):
            return
        if (trainee := census.trainee(optimizers, free)) is not None:
            for run in [run for run in self._may_rest if run not in others and run.number > 1]:
                self._rest(run)
            self._open(trainee, is_late)

    def _open(self, trainee: Trainee, is_late: bool, steps_taken: int = 0) -> Run | None:
        is_new = (anchor := _anchor(trainee.model)) not in self._resting
        if (start := self._logs.new(trainee) if is_new else self._resting.pop(anchor)) is None:
            return None
        session, step = start[0], max(start[1], steps_taken)
        found: dict[str, Any] = {"optimizer": trainee.optimizers, "parameters": trainee.selection}
        session.open(
            trainee.model, step, training=True, restored=session.state(), loggers=[], **found
        )
        self._logs.opened()
        run = Run(trainee, session, step, is_late)
        if self._first_calls is not None:
            self._first_calls.met(run.weights)
        run.has_trained = not is_new
        self._runs[run] = until = ExitStack()
        if (model := trainee.model) is not unwrap(model) and hasattr(
            unwrap(model), "training_step"
        ):
            hide_redirection(model, unwrap(model), until)
        self._routes.clear()
        self._by_optimizer.clear()
        # The ranks of a job would not do that at the same step.
        if is_new and self._everywhere and not is_in_a_job():
            self._may_rest[run] = anchor, threading.get_ident()
            for optimizer in trainee.optimizers:
                ending = weakref.finalize(optimizer, self._optimizer_ended, run)
                ending.atexit = False
                until.callback(ending.detach)
        return run

    def _optimizer_ended(self, run: Run) -> None:
        in_its_thread = self._may_rest.get(run, (None, None))[1] == threading.get_ident()
        if in_its_thread and not (self._is_busy() or list(run.optimizers)):
            with self._lock:
                self._rest(run)

    def _rest(self, run: Run) -> None:
        anchor, thread = self._may_rest[run]
        if thread == threading.get_ident():
            with suppress(FindingError):  # It is in the log, and has no place where this happens.
                self._close(run, may_go_on=True)
            run.session.cockpit = None
            if run.has_trained:
                self._resting[anchor] = run.session, run.number

    def _close(self, run: Run, may_go_on: bool = False) -> None:
        with self._forget(run), torch.inference_mode(False):
            run.finish()
            run.session.close(run.number if may_go_on else None)
            if not run.has_trained and (run.is_by_hand or not run.passes):
                self._logs.discard(run.session)
            elif not run.has_trained and run.passes > 1:
                warn(f"After {run.passes} backward passes, no optimizer has stepped {run.name}.")

    def _forget(self, run: Run) -> ExitStack:
        self._routes.clear()
        self._by_optimizer.clear()
        self._may_rest.pop(run, None)
        return self._runs.pop(run)

    def _split(self, run: Run) -> None:
        """The first pass reached two models and trained one, which keeps that step."""
        optimizers = [each for each in run.optimizers if each in run.stepped]
        with self._forget(run), suppress(FindingError):
            run.session.close()
        self._logs.discard(run.session)
        trainee = Census().trainee(optimizers, run.weights)
        if trainee is not None and (own := self._open(trainee, True, run.number + 1)) is not None:
            own.take_over(run)


def _is_a_weight(tensor: Any) -> bool:
    return isinstance(tensor, nn.Parameter)
