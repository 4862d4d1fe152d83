"""The trainable tensors: who holds them, and whether their gradient is applied, kept or lost."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.graph import walk
from cockpit.capture.wrappers import module_names, parameters_of, unregistered
from cockpit.checks.monitor.step_graph import StepGraph, is_product
from cockpit.vectors import Vector, floats, norms, real, sample, stored_values

_COMPARED = 128
_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.RNNBase, nn.RNNCellBase)


class Tensors:
    """The model's trainable parameters, and those that it uses without having registered them."""

    def __init__(self, model: nn.Module, graph: StepGraph, optimizers: Collection[Any]) -> None:
        registered = {p: name for name, p in model.named_parameters()}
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
        self.optimized, self.knows_optimizer = set(parameters_of(optimizers)), bool(optimizers)
        self.registered = registered
        self._depths = _depths_by_order(self.parameters) if graph.opaque else depths
        self._in_layers = {w for node, ws in graph.weights.items() if is_product(node) for w in ws}
        for module in model.modules():
            if isinstance(module, _LAYERS) and getattr(module, "groups", 1) == 1:
                self._in_layers.update(module.parameters(recurse=False))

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


_MOST_PASSES = 64
_WITNESSES = 6


def _spread(items: list[nn.Parameter]) -> list[nn.Parameter]:
    return items[:: max(1, len(items) // _WITNESSES)]


def _witnesses(candidates: Iterable[nn.Parameter]) -> dict[nn.Parameter, Tensor]:
    samples = {p: sample(p.grad) for p in candidates if p.grad is not None}
    return {p: gradient for p, gradient in samples.items() if gradient.any()}


def _is_cleared(parameter: nn.Parameter) -> bool:
    return parameter.grad is None or not sample(stored_values(parameter.grad)).any()


def _cosine(a: Vector, b: Vector) -> float:
    return a.dot(b) / length if (length := a.norm * b.norm) else 0.0


class GradientTrail:
    """Follows the backward passes from an inspection until the weights move.

    A few tensors serve as witnesses of the gradient, so that a further pass costs little.
    """

    def __init__(self, step: int, tensors: Tensors, sees_optimizer: bool) -> None:
        self.step, self.tensors, self._sees_optimizer = step, tensors, sees_optimizer
        self.weights = {p: sample(p) for p in tensors.parameters}
        self.gradients: dict[nn.Parameter, Tensor] = {}
        self._witnesses: dict[nn.Parameter, Tensor] = {}
        self._passes = self._discarded = self._optimizer_steps = 0
        self._stepped_without_gradient = self._survived = False

    def after_backward(self) -> None:
        self._passes += 1
        having = [p for p in self.weights if p.grad is not None and not p.grad.is_sparse]
        own = [p for p in having if p in self.tensors.optimized]
        others = [p for p in having if p not in self.tensors.optimized]
        self._witnesses = _witnesses(_spread(own) + _spread(others))

    def before_optimizer_step(self) -> None:
        own = [p for p in self._witnesses if p in self.tensors.optimized]
        if own and not self._optimizer_steps and all(map(_is_cleared, own)):
            self._stepped_without_gradient = True
            self._discarded += 1

    def after_optimizer_step(self) -> None:
        self._optimizer_steps += 1
        # Clipping and some optimizers change the gradient in place.
        self._witnesses |= _witnesses(self._witnesses)

    def has_ended(self, in_a_new_step: bool) -> bool:
        """Asked as the next backward pass begins."""
        cleared = [p for p in self._witnesses if _is_cleared(p)]
        moved = [p for p in self._witnesses if self._has_moved(p)]
        if moved and in_a_new_step and not cleared:
            self._survived = all(self._is_the_same(p) for p in moved)
        if moved or self._optimizer_steps or not self._witnesses:
            return True
        if len(cleared) == len(self._witnesses):
            if any(map(self._has_moved, self.weights)):
                return True
            self._discarded += 1
        return self._passes >= _MOST_PASSES

    def result(self) -> dict[str, Any]:
        changes = {p: self._change(p) for p in self.weights}
        sizes, lengths = norms(list(changes.values())), norms(list(self.weights.values()))
        wanted = [g != 0 for g in self.gradients.values()]
        lost = [w & (changes[p] == 0) for w, p in zip(wanted, self.gradients, strict=True)]
        counts, losses = (floats(mask.sum() for mask in masks) for masks in (wanted, lost))
        shares = {p: k / n for p, k, n in zip(self.gradients, losses, counts, strict=True) if n}
        return {
            "update": {
                "passes": self._passes,
                "optimizer_steps": self._optimizer_steps if self._sees_optimizer else None,
                "moved": any(size != 0 for size in sizes),
                "discarded": self._discarded,
                "stepped_without_gradient": self._stepped_without_gradient,
                "survived": self._survived,
            },
            "update_ratios": [
                size / length if size is not None and length else None
                for size, length in zip(sizes, lengths, strict=True)
            ],
            "unchanged_shares": [shares.get(p) for p in self.weights],
        }

    def complete_gradient(self, earlier: "GradientTrail | None") -> dict[str, Any]:
        """Which tensors stood still since an earlier trail, and whether its gradient holds."""
        self.gradients = {
            p: sample(p.grad) for p in self.weights if p.grad is not None and not p.grad.is_sparse
        }
        if earlier is None:
            return {}
        still = [
            self.tensors.names[p]
            for p, now in self.weights.items()
            if p not in earlier.weights or _equal(now, earlier.weights[p])
        ]
        shared = [p for p, g in self.gradients.items() if _alike(g, earlier.gradients.get(p))]
        now, then = (Vector(trail.gradients[p] for p in shared) for trail in (self, earlier))
        return {"still": still, "alignment": _cosine(now, then) if shared else None}

    def _change(self, parameter: nn.Parameter) -> Tensor:
        then, now = self.weights[parameter], sample(parameter)
        return now.to(then) - then if now.shape == then.shape else torch.full_like(then, torch.nan)

    def _has_moved(self, parameter: nn.Parameter) -> bool:
        return not _equal(sample(parameter), self.weights[parameter])

    def _is_the_same(self, parameter: nn.Parameter) -> bool:
        assert parameter.grad is not None
        now, then = sample(parameter.grad), self._witnesses[parameter]
        return _alike(now, then) and _cosine(Vector([now]), Vector([then])) > 0.999


def _alike(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and (a.shape, a.device, a.dtype) == (b.shape, b.device, b.dtype)


def _equal(a: Tensor, b: Tensor) -> bool:
    return _alike(a, b) and torch.equal(a, b)
