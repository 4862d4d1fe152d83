"""The inspection of a step: its graph before the backward pass, and its gradients after."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.calls import Call
from cockpit.capture.fsdp import shards_by_form
from cockpit.capture.parameters import lasting_parameters
from cockpit.capture.trees import tensors_in
from cockpit.checks.moments import is_plain
from cockpit.checks.monitor.fit import (
    Fit,
    bounded_output,
    broadcast_over_the_batch,
    not_log_probabilities,
    probabilities_as_logits,
    reshaped_for_the_loss,
)
from cockpit.checks.monitor.guard import Guard
from cockpit.checks.monitor.inputs import observe_inputs
from cockpit.checks.monitor.modes import Modes
from cockpit.checks.monitor.step_graph import StepGraph, TrainingCalls
from cockpit.checks.monitor.tensors import Tensors
from cockpit.checks.monitor.terms import Terms
from cockpit.checks.monitor.units import Units
from cockpit.checks.rerun import WHOLE_WEIGHTS, ModuleStack, rerun
from cockpit.diagnosis.rules.wording import layer_of
from cockpit.transfers import Reading
from cockpit.vectors import floats, norms, squared_norms

_INSPECTIONS_OF_A_TURN = 12

Observations = dict[str, Any]
_LARGE = 500_000


def steps_to_next_inspection(steps: int, parameter_count: int, is_overdrawn: bool) -> int:
    """Every step at first, then a quarter further each time, up to 200 steps or 2% of the run.

    A large model goes twice as far each time, since its runs are long enough to wait for.
    Over a given budget, any goes four times as far.
    """
    if is_overdrawn:
        return max(1, min(3 * steps, 1000))
    gap = steps if parameter_count >= _LARGE and steps >= 8 else steps // 4
    return max(1, min(gap, max(200, steps // 50), 1000))


class Inspections:
    """Holds what one inspection passes on to the next.

    Attributes:
        tensors: Those of the present one, or None if other ranks hold parts of them out of reach.
    """

    def __init__(self, calls: TrainingCalls, modes: Modes, guard: Guard) -> None:
        self.tensors: Tensors | None = None
        self._calls, self._model, self._modes = calls, calls.model, modes
        self._guard = guard
        self._fit, self._units, self._cuts = Fit(), Units(), Cuts(calls.model)
        self._table: Observations | None = None
        self._symmetric: set[str] | None = None
        self._used: dict[Call, set[int]] = {}
        self._unread: dict[str, Any] = {}
        self._weights: Reading | None = None
        self.terms, self._count = Terms(), 0

    def before_backward(
        self, graph: StepGraph, optimizers: Any, scale: Any, sees_tensors: bool
    ) -> Observations:
        self.tensors = None
        if sees_tensors:
            self.tensors = self._guard("tensors", lambda: Tensors(self._model, graph, optimizers))
        self._used = self._outputs_used(graph)
        found: Observations = self._guard("loss", self._loss, graph, scale) or {}
        found |= self._guard("modes", self._layers_in_eval) or {}
        names = {} if self.tensors is None else self.tensors.names
        frozen = self.tensors is not None and self.tensors.has_frozen
        batch = self._calls.with_the_batch()
        inputs = self._guard("inputs", lambda: observe_inputs(batch, graph, names, frozen))
        optimized = () if self.tensors is None else self.tensors.optimized
        found["terms"] = self._guard("loss", self.terms.observe, graph, optimized)
        found["calls"] = count if (count := len(graph.calls())) > 1 else None
        units = self._guard("units", lambda: self._units.observe(graph, names))
        self._unread = {"inputs": inputs, "units": units}
        return {key: value for key, value in found.items() if value}

    def expect_weights(self) -> None:
        """Before the wait that follows the backward pass, on an accelerator."""
        if self.tensors is not None:
            self._weights = Reading(squared_norms(self.tensors.parameters))

    def read(self) -> Observations:
        """What `before_backward` has left on an accelerator."""
        unread, self._unread = self._unread, {}
        found = {key: self._guard(key, give) for key, give in unread.items() if give}
        return {key: value for key, value in found.items() if value}

    def after_backward(
        self,
        squares: dict[Any, Any],
        scale: Any,
        is_first: bool,
        of_weights: dict[Any, float] | None = None,
    ) -> Observations:
        """`squares` are those of the vitals: of the whole step's gradient so far.

        A sharded model's weights come with theirs, `of_weights`.
        """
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
        found["weight_norms"] = (
            [of_weights.get(p, math.nan) ** 0.5 for p in tensors.parameters]
            if of_weights
            else self._weight_norms(tensors)
        )
        if identical := tensors.identical_units(self._symmetric):
            found["identical_units"] = identical
        self._symmetric = set(identical)
        # A generator waits for several steps of its critic before its own first one.
        self._count += 1
        waiting = tensors.of_idle_optimizers if self._count <= _INSPECTIONS_OF_A_TURN else ()
        missing = {
            p: tensors.names[p]
            for p, norm in zip(tensors.parameters, gradients, strict=True)
            if not norm and p not in tensors.reached and p not in waiting
        }
        pairs = zip(tensors.parameters, gradients, strict=True)
        if silent := [tensors.names[p] for p, norm in pairs if norm == 0 and p in tensors.wanted]:
            found["silent"] = silent
        if cut := self._guard("rerun", lambda: self._cut_off(tensors, missing, used)):
            found["cut_off"] = cut
        return found

    def start_again(self) -> None:
        """The log may have lost the table of tensors."""
        self._table = None

    def _weight_norms(self, tensors: Tensors) -> list[Any]:
        ahead, self._weights = self._weights, None
        if ahead is None:
            return norms(list(tensors.parameters))
        return [square**0.5 for square in ahead.numbers]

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
            "not_log_probabilities": not_log_probabilities(graph),
            "bounded": bounded_output(graph),
            "reshaped": reshaped_for_the_loss(graph),
            "broadcast": broadcast_over_the_batch(graph),
            **self._fit.observe(graph, 1.0 if scale is None else float(scale) or math.nan),
        }

    def _layers_in_eval(self) -> Observations:
        layers: dict[str, str] = {}
        for call in self._used:
            if (in_eval := self._modes.in_eval.get(call)) is not None:
                layers |= self._modes.confirm(call, in_eval, training=False)
        if not self._used:
            layers = self._modes.read(self._model, training=False)
        if not layers:
            return {}
        trained = {p for p in self._model.parameters() if p.requires_grad}
        if self.tensors is not None:
            shards, optimized = shards_by_form(self._model), self.tensors.optimized
            trained = {p for p in trained if shards.get(p, p) in optimized} or trained
        return {"in_eval": self._modes.not_frozen(layers, trained)}

    def _cut_off(
        self, tensors: Tensors, missing: dict[nn.Parameter, str], used: dict[Call, set[int]]
    ) -> list[str]:
        if len(missing) == len(tensors.parameters):
            return list(missing.values())
        # What the optimizer was not given is not meant to learn.
        given = tensors.optimized if tensors.knows_optimizer else missing
        meant = {p: name for p, name in missing.items() if p in given}
        return self._cuts.observe(meant, used) if meant else []


_MOST_PROBES = 8
# A zero last layer hides all influence at first, so a set is probed twice.
_PROBED_AT = (1, 5)


class Cuts:
    """Tells a layer that is cut off from the loss from one that the loss does not use."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._seen: Counter[frozenset[str]] = Counter()
        self._known: dict[frozenset[str], list[str]] = {}
        self._probes = _MOST_PROBES

    def observe(self, missing: dict[nn.Parameter, str], used: dict[Call, set[int]]) -> list[str]:
        """Those of the tensors without a gradient that shape the output, in the order of use.

        `used` has the positions of each pass's outputs that are in the graph of the loss.
        """
        key = frozenset(missing.values())
        self._seen[key] += 1
        if self._seen[key] in _PROBED_AT and self._probes and not self._known.get(key):
            self._probes -= 1
            found = (_cut(self._model, call, missing, used[call]) for call in used)
            self._known[key] = list(dict.fromkeys(name for names in found for name in names))
        return self._known.get(key, [])


def _cut(
    model: nn.Module, call: Call, missing: dict[nn.Parameter, str], used: set[int]
) -> list[str]:
    own = set(lasting_parameters(call.module).values())
    missing = {p: name for p, name in missing.items() if p in own}
    if not missing:
        return []
    ran = (stack := ModuleStack()).ran
    with rerun(model, call) as again:
        before = tensors_in(again.call(stack))
    wholes = WHOLE_WEIGHTS.get()({})
    shaken = {id(p): nn.Parameter(_shaken(wholes.get(id(p), p))) for p in missing}
    with rerun(model, call, shaken) as again:
        after = tensors_in(again.call())
    pairs = enumerate(zip(before, after, strict=False))
    if not any(_differ(a, b) for position, (a, b) in pairs if position in used or not used):
        return []
    # A tensor may also be used without a call of the module that owns it.
    running = [name for name in missing.values() if layer_of(name) in ran or "." not in name]
    return sorted(running or missing.values(), key=lambda name: ran.get(layer_of(name), -1))


def _shaken(parameter: Tensor) -> Tensor:
    noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    weights = parameter.detach()
    return weights + noise.to(weights) * (weights.abs().mean() + 0.1)


def _differ(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not is_plain(a):
        return a.is_nested or a.shape != b.shape
    return not torch.allclose(a, b, rtol=1e-3, atol=0, equal_nan=True)
