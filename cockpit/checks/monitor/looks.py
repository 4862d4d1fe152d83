"""A close look at one step: its graph before the backward pass, and its gradients after."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from cockpit.checks.monitor.cuts import Cuts
from cockpit.checks.monitor.fit import Fit
from cockpit.checks.monitor.forward import ForwardWatcher, Pass
from cockpit.checks.monitor.inputs import observe_inputs
from cockpit.checks.monitor.modes import Modes
from cockpit.checks.monitor.step_graph import StepGraph
from cockpit.checks.monitor.tensors import Tensors, norms
from cockpit.checks.monitor.units import Units
from cockpit.checks.monitor.wiring import broadcast_over_the_batch, probabilities_as_logits

Observations = dict[str, Any]
# Runs a named part of the work, and gives None if that fails.
Attempt = Callable[[str, Callable[[], Any]], Any]
_LARGE = 500_000


def steps_to_next_look(steps: int, parameter_count: int) -> int:
    """Every step at first, then a quarter further each time, up to 200 steps or 2% of the run.

    A large model goes twice as far each time, since its runs are long enough to wait for.
    """
    gap = steps if parameter_count >= _LARGE and steps >= 8 else steps // 4
    return max(1, min(gap, max(200, steps // 50), 1000))


class Looks:
    """Holds what one look passes on to the next.

    Attributes:
        tensors: Those of the present look, or None if the model is sharded.
    """

    def __init__(
        self, watcher: ForwardWatcher, modes: Modes, sharded: bool, attempt: Attempt
    ) -> None:
        self.tensors: Tensors | None = None
        self._watcher, self._model, self._modes = watcher, watcher.model, modes
        self._sharded, self._attempt = sharded, attempt
        self._fit, self._units, self._cuts = Fit(), Units(), Cuts(watcher.model)
        self._table: Observations | None = None
        self._symmetric: set[str] | None = None
        self._used: dict[Pass, set[int]] = {}

    def before_backward(self, graph: StepGraph, optimizer: Any) -> Observations:
        if not self._sharded:
            self.tensors = self._attempt("tensors", lambda: Tensors(self._model, graph, optimizer))
        if not self._watcher.passes and graph.nodes:
            self._watcher.search(graph.compiled)
        self._used = self._outputs_used(graph)
        found: Observations = self._attempt("loss", lambda: self._loss(graph)) or {}
        found |= self._attempt("modes", self._layers_in_eval) or {}
        names = {} if self.tensors is None else self.tensors.names
        frozen = self.tensors is not None and self.tensors.has_frozen
        batch = self._watcher.batch_pass()
        found["inputs"] = self._attempt(
            "inputs", lambda: observe_inputs(batch, graph, names, frozen)
        )
        found["units"] = self._attempt("units", lambda: self._units.observe(graph, names))
        return {key: value for key, value in found.items() if value}

    def after_backward(self, scale: float) -> Observations:
        tensors, used, self._used = self.tensors, self._used, {}
        if tensors is None:
            return {}
        found: Observations = {}
        if (table := tensors.describe()) != self._table:
            found["tensors"], self._table, self._symmetric = table, table, None
        gradients = norms([p.grad for p in tensors.parameters])
        found["gradient_norms"] = [None if g is None else g / scale for g in gradients]
        found["weight_norms"] = norms(list(tensors.parameters))
        if identical := tensors.identical_units(self._symmetric):
            found["identical_units"] = identical
        self._symmetric = set(identical)
        missing = {
            p: tensors.names[p]
            for p, norm in zip(tensors.parameters, gradients, strict=True)
            if not norm and p not in tensors.reached
        }
        if cut := self._attempt("rerun", lambda: self._cut_off(tensors, missing, used)):
            found["cut_off"] = cut
        return found

    def start_again(self) -> None:
        """The log may have lost the table of tensors."""
        self._table = None

    def _outputs_used(self, graph: StepGraph) -> dict[Pass, set[int]]:
        used: dict[Pass, set[int]] = {}
        for result in graph.results.values():
            used.setdefault(result.call, set()).add(result.position)
        passes = list(self._watcher.passes)
        # A part may feed the next through `detach`. Other calls of the whole model are unrelated.
        others = [call for call in passes if call.module is not self._model]
        for call in others or ([] if used else passes[-1:]):
            used.setdefault(call, set())
        return used

    def _loss(self, graph: StepGraph) -> Observations:
        return {
            "probabilities_as_logits": probabilities_as_logits(graph),
            "broadcast": broadcast_over_the_batch(graph),
            **self._fit.observe(graph),
        }

    def _layers_in_eval(self) -> Observations:
        layers: dict[str, str] = {}
        for call in self._used:
            if call.in_eval is not None:
                confirmed = self._attempt(
                    "rerun", partial(self._modes.confirm, call, call.in_eval, False)
                )
                layers |= call.in_eval if confirmed is None else confirmed
        if not self._used:
            layers = self._modes.read(self._model, training=False)
        if not layers:
            return {}
        trained = {p for p in self._model.parameters() if p.requires_grad}
        if self.tensors is not None:
            trained = trained & self.tensors.optimized or trained
        return {"in_eval": self._modes.not_frozen(layers, trained)}

    def _cut_off(
        self, tensors: Tensors, missing: dict[nn.Parameter, str], used: dict[Pass, set[int]]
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


def all_finite(values: list[float | None]) -> bool:
    return all(value is None or math.isfinite(value) for value in values)
