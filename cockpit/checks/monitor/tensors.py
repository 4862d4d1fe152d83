"""The trainable tensors: their names, their depths, and who holds them."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.fsdp import shards_by_form
from cockpit.capture.graph import walk
from cockpit.capture.parameters import lasting_parameters
from cockpit.capture.wrappers import module_names, parameters_of, unregistered
from cockpit.checks.monitor.step_graph import StepGraph, is_product
from cockpit.internals import Convolution
from cockpit.vectors import real

_COMPARED = 128
_LAYERS = (nn.Linear, Convolution, nn.RNNBase, nn.RNNCellBase)


class Tensors:
    """The model's trainable parameters, and those that it uses without having registered them."""

    def __init__(self, model: nn.Module, graph: StepGraph, optimizers: Collection[Any]) -> None:
        registered = {p: name for name, p in lasting_parameters(model).items()}
        depths = graph.parameter_depths()
        self.has_frozen = not all(p.requires_grad for p in registered)
        self.names = {
            p: name
            for p, name in registered.items()
            if p.requires_grad and not nn.parameter.is_lazy(p) and p.numel()
        }
        if strangers := [p for p in depths if p not in registered]:
            self.names |= _names_of_strangers(model, strangers, graph)
        self.parameters = list(self.names)
        self.reached = graph.reached()
        # A term may wait for its turn, or only keep DistributedDataParallel from waiting for it.
        self.wanted = graph.reached(off) if (off := graph.switched_off()) else self.reached
        self.optimized, self.knows_optimizer = set(parameters_of(optimizers)), bool(optimizers)
        held = [set(parameters_of([optimizer])) for optimizer in optimizers]
        idle = [own for own in held if own.isdisjoint(self.reached)]
        self.of_idle_optimizers = set[Any]().union(*idle) if len(idle) < len(held) else set()
        self.registered = registered
        self._depths = _depths_by_order(self.parameters) if graph.opaque else depths
        self._in_layers = {w for node, ws in graph.weights.items() if is_product(node) for w in ws}
        shards = shards_by_form(model)
        for module in model.modules():
            if isinstance(module, _LAYERS) and getattr(module, "groups", 1) == 1:
                self._in_layers.update(shards.get(p, p) for p in module.parameters(recurse=False))

    def describe(self) -> dict[str, list[Any]]:
        parameters, known = self.parameters, self.knows_optimizer
        return {
            "names": list(self.names.values()),
            "shapes": [list(p.shape) for p in parameters],
            "dtypes": [str(p.dtype).removeprefix("torch.") for p in parameters],
            "depths": [self._depths.get(p) for p in parameters],
            "in_layer": [p.ndim > 1 and p in self._in_layers for p in parameters],
            "registered": [p in self.registered for p in parameters],
            "optimized": [p in self.optimized if known else None for p in parameters],
        }

    def identical_units(self, names: set[str] | None) -> dict[str, float]:
        """The share of a layer's units that repeat another, among `names` or all, from a half."""
        shares = {
            name: _repeated_rows(p)
            for p, name in self.names.items()
            if (names is None or name in names) and p.ndim > 1 and p in self._in_layers
        }
        return {name: share for name, share in shares.items() if share >= 0.5}


def _repeated_rows(weight: Tensor) -> float:
    rows = real(weight).flatten(1)[:_COMPARED, :1024].cpu().double()
    if rows.any():
        rows = rows[rows.any(1)]  # pruned units are no copies
    if min(rows.shape) < 2:
        return 0.0
    mixture = torch.arange(1, rows.shape[1] + 1, dtype=rows.dtype, device="cpu").sin()
    keys = (rows @ mixture).sort().values
    return float((keys.diff() <= 1e-5 * rows.abs().max()).double().mean())


def _depths_by_order(parameters: list[nn.Parameter]) -> dict[nn.Parameter, int]:
    """Where the graph hides the layers, they are taken to run in the order of registration."""
    matrices = [p for p in reversed(parameters) if p.ndim > 1]
    return {p: depth for depth, p in enumerate(matrices)}


def _names_of_strangers(
    model: nn.Module, strangers: list[nn.Parameter], graph: StepGraph
) -> dict[nn.Parameter, str]:
    """Those of another network, such as a discriminator, are left out."""
    held: dict[Any, str] = {}
    for module, prefix in module_names(model).items():
        held |= {p: name for name, p in module.named_parameters(prefix, recurse=False)}
        held |= dict(unregistered(module, prefix))
    inside = _used_inside_the_model(graph)
    return {
        p: held.get(p, f"unregistered[{index}]")
        for index, p in enumerate(strangers)
        if p in held or p in inside
    }


def _used_inside_the_model(graph: StepGraph) -> set[nn.Parameter]:
    """Only if the inputs need no gradient does all below the outputs belong to the model."""
    if any(any(call.edges) for call in graph.calls()):
        return set()
    return {weight for node in walk(graph.outputs) for weight in graph.weights.get(node, ())}
