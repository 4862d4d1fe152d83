"""The inspection of a step: its graph before the backward pass, and its gradients after."""

import math
from functools import partial
from typing import Any

from torch import nn

from cockpit.capture.calls import Call
from cockpit.checks.monitor.cuts import Cuts
from cockpit.checks.monitor.fit import Fit, broadcast_over_the_batch, probabilities_as_logits
from cockpit.checks.monitor.guard import Guard
from cockpit.checks.monitor.inputs import observe_inputs
from cockpit.checks.monitor.modes import Modes
from cockpit.checks.monitor.step_graph import StepGraph, TrainingCalls
from cockpit.checks.monitor.tensors import Tensors
from cockpit.checks.monitor.units import Units
from cockpit.vectors import floats, norms

Observations = dict[str, Any]
_LARGE = 500_000


def steps_to_next_inspection(steps: int, parameter_count: int) -> int:
    """Every step at first, then a quarter further each time, up to 200 steps or 2% of the run.

    A large model goes twice as far each time, since its runs are long enough to wait for.
    """
    gap = steps if parameter_count >= _LARGE and steps >= 8 else steps // 4
    return max(1, min(gap, max(200, steps // 50), 1000))


class Inspections:
    """Holds what one inspection passes on to the next.

    Attributes:
        tensors: Those of the present one, or None if the model is sharded.
    """

    def __init__(self, calls: TrainingCalls, modes: Modes, sharded: bool, guard: Guard) -> None:
        self.tensors: Tensors | None = None
        self._calls, self._model, self._modes = calls, calls.model, modes
        self._sharded, self._guard = sharded, guard
        self._fit, self._units, self._cuts = Fit(), Units(), Cuts(calls.model)
        self._table: Observations | None = None
        self._symmetric: set[str] | None = None
        self._used: dict[Call, set[int]] = {}

    def before_backward(self, graph: StepGraph, optimizer: Any, scale: Any) -> Observations:
        if not self._sharded:
            self.tensors = self._guard("tensors", lambda: Tensors(self._model, graph, optimizer))
        self._used = self._outputs_used(graph)
        found: Observations = self._guard("loss", self._loss, graph, scale) or {}
        found |= self._guard("modes", self._layers_in_eval) or {}
        names = {} if self.tensors is None else self.tensors.names
        frozen = self.tensors is not None and self.tensors.has_frozen
        batch = self._calls.with_the_batch()
        found["inputs"] = self._guard("inputs", lambda: observe_inputs(batch, graph, names, frozen))
        found["units"] = self._guard("units", lambda: self._units.observe(graph, names))
        return {key: value for key, value in found.items() if value}

    def after_backward(self, squares: dict[Any, Any], scale: Any, is_first: bool) -> Observations:
        """`squares` are those of the vitals: of the whole step's gradient so far."""
        tensors, used, self._used = self.tensors, self._used, {}
        if tensors is None:
            return {}
        registered = floats([squares.get(p) for p in tensors.parameters])
        others = norms([None if p in tensors.registered else p.grad for p in tensors.parameters])
        gradients = [b if a is None else a**0.5 for a, b in zip(registered, others, strict=True)]
        factor = 1.0 if scale is None else float(scale)
        found: Observations = {
            "gradient_norms": [g and g / (factor or math.nan) for g in gradients],
            "loss_scale": None if scale is None else factor,
        }
        if not is_first:
            return found
        if (table := tensors.describe()) != self._table:
            found["tensors"], self._table, self._symmetric = table, table, None
        found["weight_norms"] = norms(list(tensors.parameters))
        if identical := tensors.identical_units(self._symmetric):
            found["identical_units"] = identical
        self._symmetric = set(identical)
        missing = {
            p: tensors.names[p]
            for p, norm in zip(tensors.parameters, gradients, strict=True)
            if not norm and p not in tensors.reached
        }
        if cut := self._guard("rerun", lambda: self._cut_off(tensors, missing, used)):
            found["cut_off"] = cut
        return found

    def start_again(self) -> None:
        """The log may have lost the table of tensors."""
        self._table = None

    def _outputs_used(self, graph: StepGraph) -> dict[Call, set[int]]:
        used: dict[Call, set[int]] = {}
        for output in graph.outputs.values():
            used.setdefault(output.call, set()).add(output.position)
        passes = list(self._calls)
        # A part may feed the next through `detach`. Other calls of the whole model are unrelated.
        others = [call for call in passes if call.module is not self._model]
        for call in others or ([] if used else passes[-1:]):
            used.setdefault(call, set())
        return used

    def _loss(self, graph: StepGraph, scale: Any) -> Observations:
        return {
            "probabilities_as_logits": probabilities_as_logits(graph),
            "broadcast": broadcast_over_the_batch(graph),
            **self._fit.observe(graph, 1.0 if scale is None else float(scale) or math.nan),
        }

    def _layers_in_eval(self) -> Observations:
        layers: dict[str, str] = {}
        for call in self._used:
            if (in_eval := self._modes.in_eval.get(call)) is not None:
                confirmed = self._guard("rerun", partial(self._modes.confirm, call, in_eval, False))
                layers |= in_eval if confirmed is None else confirmed
        if not self._used:
            layers = self._modes.read(self._model, training=False)
        if not layers:
            return {}
        trained = {p for p in self._model.parameters() if p.requires_grad}
        if self.tensors is not None:
            trained = trained & self.tensors.optimized or trained
        return {"in_eval": self._modes.not_frozen(layers, trained)}

    def _cut_off(
        self, tensors: Tensors, missing: dict[nn.Parameter, str], used: dict[Call, set[int]]
    ) -> list[str]:
        if len(missing) == len(tensors.parameters):
            return list(missing.values())
        # What the optimizer was not given is not meant to learn.
        meant = {
            p: n
            for p, n in missing.items()
            if p in tensors.optimized or not tensors.knows_optimizer
        }
        return self._cuts.observe(meant, used) if meant else []
