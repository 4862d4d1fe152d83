"""What an inspected batch teaches: its labels, and what the model can see of them."""

import zlib
from contextlib import ExitStack
from functools import partial
from typing import Any

from cockpit.capture.calls import Call
from cockpit.capture.trees import tensors_in
from cockpit.checks.monitor.flow import Flow
from cockpit.checks.monitor.guard import Guard
from cockpit.checks.monitor.inputs import arguments_of, batch_tensors, main_input
from cockpit.checks.monitor.rows import Rows
from cockpit.checks.monitor.scored import Scored
from cockpit.checks.monitor.sharding import Sharding
from cockpit.checks.monitor.step_graph import StepGraph, TrainingCalls
from cockpit.checks.monitor.tokens import Tokens, end_tokens
from cockpit.errors import reason_of
from cockpit.randomness import RandomState
from cockpit.tracking.tracker import Tracker

_BATCHES_READ = 9
# After so many steps. Layers that start at zero hide all influence at first, and 16 bits hide much.
_EXPERIMENTS_AT = (2, 64)
# What a round of them costs, in plain steps.
_COST = 3.0
_CHECKS = ("head", "sight", "neighbours", "place", "padding", "order", "distinct", "overflow")


def _seed_of(call: Call) -> int | None:
    """A number for the random state that the call began with, if it or the loss drew from that."""
    state = call.random
    if state.matches(RandomState(state.accelerators, torch_only=True)):
        return None
    return zlib.crc32(
        b"".join(t.numpy().tobytes() for t in (state.cpu, *state.accelerators.values()))
    )


class Lessons:
    """Reads the labels of the first inspections, and runs the experiments when there is time."""

    def __init__(self, tracker: Tracker, calls: TrainingCalls, rows: Rows, guard: Guard) -> None:
        self.scored: Scored | None = None
        self._tracker, self._calls, self._rows, self._guard = tracker, calls, rows, guard
        self._tokens, self._batches_left = Tokens(), _BATCHES_READ
        self._rounds, self._is_due, self._is_whole = list(_EXPERIMENTS_AT), False, True
        self._ignore_index: int | None = None
        self._obstacle = ""

    def before_backward(self, graph: StepGraph, steps: int, stack: ExitStack) -> dict[str, Any]:
        found, batch, calls = dict[str, Any](), self._calls.with_the_batch(), graph.calls()
        self._is_due = bool(self._rounds) and steps >= self._rounds[0]
        if self._is_due and not self._tracker.affords(_COST):
            self._is_due, found = False, self._skipped("the budget has not had the time for it")
        if self._batches_left or self._is_due:
            self.scored = Scored(graph, self._guard, stack)
            self._is_whole = len({call.module for call in calls}) == 1
        if batch is not None and self._batches_left:
            found["dropout_seed"] = _seed_of(batch)
        if len(graph.terms) == 1:
            self._ignore_index = graph.terms[0].ignore_index
            # Of several batches, nothing says to which the targets belong.
            is_alone = list(filter(self._calls.takes_batches, calls)) == [batch]
            unused = self._calls.sizes[batch.first_size] - 1 if batch and is_alone else 0
            # Their backward passes may have run outside a block.
            if unused > 0 and self._tracker.is_cleared(self._tracker.parameters.trainable):
                found["unused_calls"] = unused
            if batch and is_alone and (main := main_input(arguments_of(batch))) is not None:
                self._rows.examples.add_scored(main, graph.terms[0])
                has_others = len(batch_tensors(*batch.arguments)) > 1
                found["relation"] = self._rows.examples.observe(has_others)
        return found

    def after_backward(self, steps: int, shards: Sharding) -> dict[str, Any]:
        scored, self.scored, found = self.scored, None, dict[str, Any]()
        if scored is None:
            return found
        self._batches_left, self._tokens.aligned = max(self._batches_left - 1, 0), {}
        call = scored.call if self._is_whole else self._calls.with_the_batch()
        arguments = call and arguments_of(call)
        main = None if call is None else main_input(arguments)
        if call and main is not None and scored.labels is not None and scored.counted is not None:
            self._tokens.add(tensors_in(arguments), main, scored.labels, scored.counted)
            found["tokens"] = self._tokens.record(end_tokens(self._calls.model), self._ignore_index)
        if (
            main is not None
            and scored.counted is not None
            and scored.counted.shape == main.shape[:1]
        ):
            found["rows_scored"] = int(scored.counted.sum()) if not scored.counted.all() else None
        if self._is_due:
            self._rounds = [max(at, 4 * steps) for at in self._rounds[1:]]
            found |= shards.with_whole_weights(
                partial(self._experiments, call, scored, steps, shards)
            )
        return found

    def _experiments(
        self, call: Call | None, scored: Scored, steps: int, shards: Sharding
    ) -> dict[str, Any]:
        if not shards.fits:
            return self._skipped("the sharded model is too large for one rank, or out of reach")
        if call is None or not self._is_whole:
            return self._skipped("the loss does not come from one call of the model")
        try:
            self._tracker.footprint.require_room_for_a_rerun()
            aligned, is_full_batch = self._tokens.aligned, self._rows.is_full_batch
            flow = Flow(self._calls.model, call, aligned, scored, is_full_batch)
            return {"flow": flow.run(is_late=steps >= _EXPERIMENTS_AT[-1])}
        except Exception as error:  # Many a sound model cannot be run twice.
            return self._skipped(reason_of(error))

    def _skipped(self, reason: str) -> dict[str, Any]:
        is_news, self._obstacle = reason != self._obstacle, reason
        return {"flow": {"skipped": dict.fromkeys(_CHECKS, reason)}} if is_news else {}
