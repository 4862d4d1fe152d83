"""A gradient from its backward pass to the update: whether it is applied, kept, altered or lost."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cockpit.capture.calls import Call
from cockpit.capture.criteria import Criterion
from cockpit.capture.graph import leaf_of, walk
from cockpit.checks.monitor.inputs import batch_print
from cockpit.checks.monitor.tensors import Tensors
from cockpit.transfers import Reading
from cockpit.vectors import Vector, floats, norms, sample, stored_values

_MOST_PASSES = 64
_WITNESSES = 6


def _spread(items: list[nn.Parameter]) -> list[nn.Parameter]:
    return items[:: max(1, len(items) // _WITNESSES)] + items[-1:]


class _Samples(Mapping[nn.Parameter, Tensor]):
    """For each parameter, a `sample` on the host. An accelerator's come with its next wait."""

    def __init__(self, tensors: Mapping[Any, Tensor]) -> None:
        self._places = {parameter: place for place, parameter in enumerate(tensors)}
        self._reading = Reading(map(sample, tensors.values()))

    @classmethod
    def of_gradients(cls, parameters: Iterable[nn.Parameter]) -> "_Samples":
        return cls({p: p.grad for p in parameters if p.grad is not None})

    def __getitem__(self, parameter: nn.Parameter) -> Tensor:
        return self._reading.values[self._places[parameter]]

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._places

    def __iter__(self) -> Iterator[nn.Parameter]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class _Present:
    """Samples of the weights and gradients as they are now. Those named ahead take one wait."""

    def __init__(self, weights: Iterable[Any] = (), gradients: Iterable[Any] = ()) -> None:
        self._weights = _Samples({p: p for p in weights if not p.is_cpu})
        self._gradients = _Samples.of_gradients(p for p in gradients if not p.is_cpu)

    def has_all(self, weights: Iterable[Any]) -> bool:
        return all(p.is_cpu or p in self._weights for p in weights)

    def weight(self, p: nn.Parameter) -> Tensor:
        return self._weights[p] if p in self._weights else sample(p).cpu()

    def gradient(self, p: Any) -> Tensor:
        return self._gradients[p] if p in self._gradients else sample(p.grad).cpu()

    def is_cleared(self, p: nn.Parameter) -> bool:
        if p.grad is None:
            return True
        return not (sample(stored_values(p.grad)) if p.grad.is_sparse else self.gradient(p)).any()


def _cosine(a: Vector, b: Vector) -> float:
    return a.dot(b) / length if (length := a.norm * b.norm) else 0.0


class Pass(NamedTuple):
    """A backward pass, by its batch.

    Attributes:
        is_for_the_input: That needs a gradient of its own, as in an adversarial attack.
    """

    batch: int | None
    is_for_the_input: bool

    @classmethod
    def of(cls, call: Call | None) -> "Pass":
        nodes = walk(filter(None, call.edges)) if call else []
        has_weights = any(isinstance(leaf_of(node), nn.Parameter) for node in nodes)
        return cls(batch_print(call), bool(nodes) and not has_weights)

    def prepares(self, later: "Pass") -> bool:
        """Whether its gradient may have served to make the later one, and so be cleared."""
        return self.is_for_the_input or (
            self.batch is not None and later.batch in (None, self.batch)
        )


class GradientTrail:
    """Follows the backward passes from an inspection until the weights move.

    A few tensors serve as witnesses of the gradient, so that a further pass costs little.

    Args:
        carried: The `survivors` of the step before.

    Attributes:
        survivors: The witnesses whose gradient was applied, and then not cleared.
    """

    def __init__(
        self, step: int, tensors: Tensors, sees_optimizer: bool, carried: Collection[Any] = ()
    ) -> None:
        self.step, self.tensors, self._sees_optimizer = step, tensors, sees_optimizer
        self.weights = _Samples({p: p for p in tensors.parameters})
        self.gradients, self._versions = _Samples({}), list[Any]()
        # Samples of the gradient that have yet to be sorted into `_witnesses`, the oldest first.
        self._unread: list[_Samples] = []
        self._known: dict[nn.Parameter, Tensor] = {}
        self._now = _Present()
        self._passes = self._discarded = self._optimizer_steps = 0
        self._stepped_without_gradient = self._survived = self._is_reapplied = False
        self._clears_midway = False  # between two of its passes
        self.survivors: set[nn.Parameter] = set()
        self._carried, self._stepped = set(carried), set[int]()
        self._pass, self._scale = Pass(None, False), 1.0
        self._terms: list[tuple[str, int, float]] | None = []
        self._clipping: dict[str, Any] | None = None
        self._applied: dict[str, float] | None = None

    @property
    def _witnesses(self) -> dict[nn.Parameter, Tensor]:
        """With the last gradient of each that was not zero."""
        while self._unread:
            self._known |= {p: g for p, g in self._unread.pop(0).items() if g.any()}
        return self._known

    def _candidates(self) -> set[nn.Parameter]:
        return set(self._known).union(*self._unread)

    def look(self, may_end: bool) -> None:
        """Right before `has_ended` if it `may_end`, or else before `before_optimizer_step`."""
        self._now = _Present()
        witnesses, is_likely = self._candidates(), self._optimizer_steps or not self._sees_optimizer
        weights = (self.weights if is_likely else witnesses) if may_end else ()
        self._now = _Present(weights, witnesses)

    def before_backward(self, new: Pass, terms: list[Criterion] | None, scale: float) -> None:
        """`terms` are those of its loss, if they were read."""
        self._pass, self._scale = new, scale
        if self._terms is not None and terms and len(terms) == 1 and terms[0].is_known:
            self._terms.append((terms[0].kind, terms[0].rows, terms[0].weight / scale))
        else:
            self._terms = None

    def after_backward(self, touched: Collection[Any]) -> None:
        if not self._passes:
            self._carried.intersection_update(touched)
        self._passes, self._stepped = self._passes + 1, set()
        having = [p for p in self.weights if p.grad is not None and not p.grad.is_sparse]
        own = [p for p in having if p in self.tensors.optimized]
        others = [p for p in having if p not in self.tensors.optimized]
        self._known, self._unread = {}, [_Samples.of_gradients(_spread(own) + _spread(others))]

    def expect_gradient(self) -> None:
        """Ahead of `complete_gradient`, which then need not wait unless the gradient changes."""
        dense = {p: p.grad for p in self.weights if p.grad is not None and not p.grad.is_sparse}
        versions = [(id(gradient), gradient._version) for gradient in dense.values()]
        if versions != self._versions:
            self.gradients, self._versions = _Samples(dense), versions

    def clips(self, max_norm: float) -> None:
        if self._clipping is None or not self._stepped:
            self._clipping = {"max_norm": max_norm, "in_time": not self._stepped}

    def before_optimizer_step(self, optimizer: Any) -> None:
        own = [p for p in self._witnesses if p in self.tensors.optimized]
        is_cleared = all(map(self._now.is_cleared, own))
        if own and not self._optimizer_steps:
            self._stepped_without_gradient |= is_cleared
            self._discarded += is_cleared
            self._applied = None if is_cleared else self._compared(own, optimizer)
        self._is_reapplied |= id(optimizer) in self._stepped and not is_cleared
        self._stepped.add(id(optimizer))
        self._carried = {p for p in self._carried & self._witnesses.keys() if self._is_the_same(p)}

    def _compared(self, witnesses: list[nn.Parameter], optimizer: Any) -> dict[str, float]:
        """The gradient that is about to be applied, with the computed one free of its scale."""
        present = self._now
        now = Vector(
            0 * present.weight(p) if p.grad is None else present.gradient(p) for p in witnesses
        )
        then = Vector(self._witnesses[p] for p in witnesses)
        # A fused optimizer unscales by itself.
        inner = getattr(optimizer, "grad_scale", None)
        factor = now.norm / then.norm * self._scale / (1 if inner is None else float(inner))
        return {"factor": factor, "cosine": _cosine(now, then)}

    def after_optimizer_step(self) -> None:
        self._optimizer_steps += 1
        # Clipping and some optimizers change the gradient in place.
        self._unread.append(_Samples.of_gradients(self._witnesses))

    def has_ended(self, in_a_new_step: bool, new: Pass) -> bool:
        """Asked as the next backward pass begins."""
        cleared = [p for p in self._witnesses if self._now.is_cleared(p)]
        moved = [p for p in self._witnesses if self._has_moved(p)]
        self._carried.difference_update(cleared)
        if moved and in_a_new_step:
            self.survivors = {p for p in moved if self._is_the_same(p)}
            # Where two models take turns, each is cleared only before its own pass.
            is_whole = not (cleared or self._clears_midway) and len(self.survivors) == len(moved)
            self._survived = is_whole or bool(self.survivors & self._carried)
        if moved or self._optimizer_steps or not self._witnesses:
            return True
        if len(cleared) == len(self._witnesses):
            self._now = _Present(self.weights)
            if any(map(self._has_moved, self.weights)):
                return True
            self._discarded += in_a_new_step or not self._pass.prepares(new)
            self._terms, self._clears_midway = None, True
        return self._passes >= _MOST_PASSES

    def result(self) -> dict[str, Any]:
        if not self._now.has_all(self.weights):
            self._now = _Present(self.weights)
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
            }
            | ({"reapplied": True} if self._is_reapplied else {}),
            "applied": self._applied,
            "clipping": self._clipping,
            "micro_batches": self._micro_batches(),
            "update_ratios": [
                size / length if size is not None and length else None
                for size, length in zip(sizes, lengths, strict=True)
            ],
            "unchanged_shares": [shares.get(p) for p in self.weights],
        }

    def _micro_batches(self) -> dict[str, Any] | None:
        if not self._terms or len(self._terms) < 2 or len({term[0] for term in self._terms}) > 1:
            return None
        kinds, rows, weights = zip(*self._terms, strict=True)
        return {
            "kind": kinds[0],
            "rows": list(rows),
            "weights": [float(f"{w:.4g}") for w in weights],
        }

    def complete_gradient(self, earlier: "GradientTrail | None") -> dict[str, Any]:
        """Which tensors stood still since an earlier trail, and whether its gradient holds."""
        self.expect_gradient()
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
        then, now = self.weights[parameter], self._now.weight(parameter)
        return now.to(then) - then if now.shape == then.shape else torch.full_like(then, torch.nan)

    def _has_moved(self, parameter: nn.Parameter) -> bool:
        return not _equal(self._now.weight(parameter), self.weights[parameter])

    def _is_the_same(self, parameter: nn.Parameter) -> bool:
        if parameter.grad is None:
            return False
        now, then = self._now.gradient(parameter), self._witnesses[parameter]
        return _alike(now, then) and _cosine(Vector([now]), Vector([then])) > 0.999


def _alike(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and (a.shape, a.device, a.dtype) == (b.shape, b.device, b.dtype)


def _equal(a: Tensor, b: Tensor) -> bool:
    return _alike(a, b) and torch.equal(a, b)
