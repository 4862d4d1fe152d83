"""What becomes of a gradient: is it applied, kept or thrown away?"""

from typing import Any

import torch
from torch import Tensor, nn

from cockpit.checks.monitor.tensors import Tensors, sample
from cockpit.vectors import Vector, floats, norms

_MOST_PASSES = 64
_WITNESSES = 6


def _spread(items: list[nn.Parameter]) -> list[nn.Parameter]:
    return items[:: max(1, len(items) // _WITNESSES)]


def _is_cleared(parameter: nn.Parameter) -> bool:
    return parameter.grad is None or not sample(parameter.grad).any()


def _cosine(a: Vector, b: Vector) -> float:
    return a.dot(b) / length if (length := a.norm * b.norm) else 0.0


class GradientTrail:
    """Follows the backward passes from an inspection until the weights move.

    A few tensors serve as witnesses of the gradient, so that a further pass costs little.
    """

    def __init__(self, step: int, tensors: Tensors) -> None:
        self.step, self.tensors = step, tensors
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
        self._call_witnesses(_spread(own) + _spread(others))

    def keep_gradients(self) -> None:
        self.gradients = {
            p: sample(p.grad) for p in self.weights if p.grad is not None and not p.grad.is_sparse
        }

    def before_optimizer_step(self) -> None:
        own = [p for p in self._witnesses if p in self.tensors.optimized]
        if own and not self._optimizer_steps and all(map(_is_cleared, own)):
            self._stepped_without_gradient = True
            self._discarded += 1

    def after_optimizer_step(self) -> None:
        self._optimizer_steps += 1
        # Clipping and some optimizers change the gradient in place.
        kept = {p: sample(p.grad) for p in self._witnesses if p.grad is not None}
        self._witnesses |= {p: gradient for p, gradient in kept.items() if gradient.any()}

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

    def result(self, sees_optimizer: bool) -> dict[str, Any]:
        changes = {p: self._change(p) for p in self.weights}
        sizes, lengths = norms(list(changes.values())), norms(list(self.weights.values()))
        wanted = [g != 0 for g in self.gradients.values()]
        lost = [w & (changes[p] == 0) for w, p in zip(wanted, self.gradients, strict=True)]
        counts, losses = (floats(mask.sum() for mask in masks) for masks in (wanted, lost))
        shares = {p: k / n for p, k, n in zip(self.gradients, losses, counts, strict=True) if n}
        return {
            "update": {
                "passes": self._passes,
                "optimizer_steps": self._optimizer_steps if sees_optimizer else None,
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

    def compared_with(self, earlier: "GradientTrail") -> dict[str, Any]:
        """Which tensors stood still since an earlier trail, and whether its gradient holds."""
        still = [
            self.tensors.names[p]
            for p, now in self.weights.items()
            if p not in earlier.weights or _equal(now, earlier.weights[p])
        ]
        shared = [p for p, g in self.gradients.items() if _alike(g, earlier.gradients.get(p))]
        now, then = (Vector(trail.gradients[p] for p in shared) for trail in (self, earlier))
        return {"still": still, "alignment": _cosine(now, then) if shared else None}

    def _call_witnesses(self, candidates: list[nn.Parameter]) -> None:
        samples = {p: sample(p.grad) for p in candidates if p.grad is not None}
        self._witnesses = {p: gradient for p, gradient in samples.items() if gradient.any()}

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


class GradientWatch:
    """Keeps a trail from each inspection to the update that ends it. `trail` is None otherwise."""

    def __init__(self) -> None:
        self.trail: GradientTrail | None = None
        self._earlier: GradientTrail | None = None
        self._sees_optimizer = False

    def begin(self, step: int, tensors: Tensors, sees_optimizer: bool) -> None:
        self.trail, self._sees_optimizer = GradientTrail(step, tensors), sees_optimizer

    def complete_gradient(self) -> dict[str, Any]:
        """At the end of the inspected step."""
        if self.trail is None:
            return {}
        self.trail.keep_gradients()
        earlier, self._earlier = self._earlier, self.trail
        return {} if earlier is None else self.trail.compared_with(earlier)

    def next_pass(self, in_a_new_step: bool, must_end: bool) -> tuple[int, dict[str, Any]] | None:
        """The record of the trail, if it ends here."""
        trail = self.trail
        if trail is None or not (trail.has_ended(in_a_new_step) or must_end):
            return None
        self.drop()
        return trail.step, trail.result(self._sees_optimizer)

    def drop(self) -> None:
        self.trail = None
