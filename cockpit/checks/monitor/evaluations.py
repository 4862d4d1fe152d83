"""The forward passes that are not for training: in which mode did they run, and on which rows?"""

from collections import Counter
from typing import Any

from cockpit.capture.calls import Call
from cockpit.checks.monitor.guard import Guard
from cockpit.checks.monitor.inputs import batch_tensors
from cockpit.checks.monitor.modes import Layers, Modes
from cockpit.checks.monitor.rows import Rows
from cockpit.checks.monitor.step_graph import TrainingCalls
from cockpit.randomness import RandomState

# Of one kind. More of the same would tell nothing new.
_MOST_RECORDS = 8


class Evaluations:
    """Gathers the passes between two training steps.

    Those under `no_grad` that the user did not name may be part of training, as for pseudo-labels,
    so their record says how they are spaced.
    """

    def __init__(self, calls: TrainingCalls, modes: Modes, rows: Rows, guard: Guard) -> None:
        self.named: tuple[int, str] | None = None
        self._calls, self._modes, self._rows = calls, modes, rows
        self.pending: dict[tuple[int, str] | None, tuple[Call, Layers] | None] = {}
        self._guard, self._last_unnamed = guard, -1
        self._written: Counter[Any] = Counter()

    def before(self, call: Call) -> None:
        if self.named is None and call.module is not self._calls.model:
            return  # a frozen part of a training pass
        if self.named is not None and self.named[1] in ("validation", "test"):
            tensors = batch_tensors(*call.arguments) if self._calls.takes_batches(call) else []
            if tensors:
                self._rows.held_out(*self.named, tensors)
        layers = self._modes.read(call.module, training=True)
        if self.named is None and not layers:
            self.pending[None] = None  # one sound pass speaks for the stretch
        elif self.named not in self.pending or (
            layers and self.named and not self.pending[self.named]
        ):
            self.pending[self.named] = (call, layers) if layers else None
            if layers and self.named is not None:
                self._modes.prepare(call, layers, training=True)

    def after(self, call: Call) -> None:
        """Random numbers drawn without a live layer may be `F.dropout` with its default."""
        if self.named is None or self.pending.get(self.named, ()) is not None:
            return
        if not call.random.matches(RandomState(call.random.accelerators, torch_only=True)):
            self._modes.prepare(call, {}, training=True)
            self.pending[self.named] = call, {}

    def take(self, step: int, scored: bool) -> list[tuple[int, dict[str, Any]]]:
        """`scored` says that a held-out metric was logged after them."""
        live, self.pending, records = self.pending, {}, []
        for named, found in live.items():
            at, phase = named or (step, "unnamed")
            gap = None
            if named is None:
                gap, self._last_unnamed = step - self._last_unnamed, step
                if gap <= 1 and not scored:
                    continue
            layers = {} if found is None else self._confirmed(*found)
            kind = phase, scored, *layers
            self._written[kind] += 1
            if self._written[kind] <= _MOST_RECORDS:
                record = {"live": layers, "scored": scored, "gap": gap}
                records.append((at, {f"evaluation_{phase}": record}))
        return records

    def _confirmed(self, call: Call, layers: Layers) -> Layers:
        confirmed = self._guard("rerun", lambda: self._modes.confirm(call, layers, training=True))
        return layers if confirmed is None else confirmed
