"""Stand in for code that cannot be run again, such as a hand-written loss.

Cockpit asks only for first and second derivatives at the current weights, so the second-order
Taylor expansion of that code is as good as the code. It is taken from the user's graph before
their backward pass frees it: differentiating with a placeholder as the seed leaves a new graph,
linear in the placeholder, that no longer needs the old nodes.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.graph import Edge, edge_of, has_second_derivative, pull, walk
from cockpit.errors import Skip, raise_if_exhausted, reason_of


def _transpose(
    outputs: Sequence[Tensor | None],
    placeholders: Sequence[Tensor],
    seeds: Sequence[Tensor],
    *,
    keep_graph: bool = False,
) -> list[Tensor]:
    """Apply the transpose of the linear map from placeholders to outputs."""
    pairs = [
        (o, s) for o, s in zip(outputs, seeds, strict=True) if o is not None and o.requires_grad
    ]
    if not pairs:
        return [torch.zeros_like(placeholder) for placeholder in placeholders]
    with torch.enable_grad():
        found = torch.autograd.grad(
            [output for output, _ in pairs],
            placeholders,
            [seed for _, seed in pairs],
            retain_graph=True,
            create_graph=keep_graph,
            materialize_grads=True,
        )
    return list(found)


def _placeholder(edge: Edge) -> Tensor:
    return edge.filled(1).requires_grad_()


def _own_copies() -> Any:
    """Saved weights must outlive the optimizer's step, which changes them in place."""
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)


class Expansion:
    """The derivatives of a weighted sum of scalars, or of one tensor, by its sources.

    Args:
        targets: Edges of the user's graph, each with its weight.
        sources: Where the code starts. Those that it does not depend on are dropped.
        second_order: Whether second derivatives will be asked for.
        scale: The loss scale. Derivatives in float16 are kept times that, or they would vanish.
    """

    def __init__(
        self,
        targets: Sequence[tuple[Edge, float]],
        sources: Collection[Edge],
        second_order: bool,
        scale: float = 1.0,
    ) -> None:
        self._like = targets[0][0].filled(0)
        self._scalar = all(edge.is_scalar for edge, _ in targets)
        is_half = self._scalar and any(edge.dtype == torch.float16 for edge in sources)
        self._scale = scale if is_half and self._like.dtype != torch.float16 else 1.0
        self.no_curvature: str | None = "second derivatives were not recorded for this step"
        with torch.set_grad_enabled(second_order or not self._scalar):
            if self._scalar:
                self._like = self._like.sum()
                seeds = [(edge, edge.filled(weight * self._scale)) for edge, weight in targets]
                found = pull(seeds, sources)
            else:
                self._seed = _placeholder(targets[0][0])
                with _own_copies():
                    found = pull([(targets[0][0], self._seed)], sources)
        self.sources = list(found)
        self._shapes = [edge.shape for edge in found]
        self._gradients = list(found.values())
        code = walk([edge for edge, _ in targets], sources.__contains__) if second_order else []
        if cut := next(filterfalse(has_second_derivative, code), None):
            self.no_curvature = (
                f"the loss code has no second derivative in PyTorch ({cut.name()} cuts the graph "
                "of its gradient); apply that Function in the model's `forward`, where Cockpit can "
                "estimate one"
            )
        elif second_order:
            self._record_curvature()
        if self._scalar:
            self._gradients = [gradient.detach() for gradient in self._gradients]

    def _record_curvature(self) -> None:
        self._directions = [_placeholder(edge) for edge in self.sources]
        pairs = zip(self._gradients, self._directions, strict=True)
        try:
            with torch.enable_grad():
                found = pull([(edge_of(g), v) for g, v in pairs if g.requires_grad], self.sources)
        except Exception as error:
            raise_if_exhausted(error)
            self.no_curvature = (
                f"the loss code has no second derivative in PyTorch ({reason_of(error)}); "
                "write that operation in terms of ones that have"
            )
        else:
            self._products = [found.get(edge) for edge in self.sources]
            self.no_curvature = None

    def __call__(self, sources: Iterable[Tensor]) -> Tensor:
        """Zeros that have the recorded code's derivatives by these replayed sources."""
        shaped = [source.reshape(s) for source, s in zip(sources, self._shapes, strict=True)]
        return _Displace.apply(self, *shaped)

    def zeros(self) -> Tensor:
        return self._like.clone()

    def pull_back(self, seed: Tensor) -> list[Tensor]:
        """Jᵀ seed."""
        if self._scalar:
            return [seed / self._scale * gradient for gradient in self._gradients]
        return self._with_seed(self._gradients, seed)

    def push_forward(self, directions: Sequence[Tensor]) -> Tensor:
        """J directions."""
        if self._scalar:
            pairs = zip(self._gradients, directions, strict=True)
            return sum(((g * v).sum() for g, v in pairs), self.zeros()) / self._scale
        return _transpose(self._gradients, [self._seed], directions)[0]

    def bend(self, seed: Tensor, directions: Sequence[Tensor]) -> list[Tensor]:
        """The Hessian of seed · target, times the directions."""
        if self.no_curvature:
            raise Skip(self.no_curvature)
        products = _transpose(
            self._products, self._directions, directions, keep_graph=not self._scalar
        )
        if self._scalar:
            return [seed / self._scale * product for product in products]
        return self._with_seed(products, seed)

    def _with_seed(self, linear_in_seed: Sequence[Tensor], seed: Tensor) -> list[Tensor]:
        """What these tensors would be, had the placeholder been `seed`: transpose twice."""
        probes = [torch.ones_like(tensor, requires_grad=True) for tensor in linear_in_seed]
        transposed = _transpose(linear_in_seed, [self._seed], probes, keep_graph=True)
        return _transpose(transposed, probes, [seed])


class _Displace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, expansion: Expansion, *sources: Tensor) -> Tensor:
        ctx.expansion = expansion
        ctx.save_for_backward(*sources)
        return expansion.zeros()

    @staticmethod
    def backward(ctx: Any, *seed: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_PullBack.apply(ctx.expansion, *seed, *ctx.saved_tensors)


class _PullBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, expansion: Expansion, seed: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.expansion = expansion
        ctx.save_for_backward(seed)
        return tuple(gradient.detach().clone() for gradient in expansion.pull_back(seed.detach()))

    @staticmethod
    def backward(ctx: Any, *directions: Tensor) -> tuple[Tensor | None, ...]:
        expansion, (seed,) = ctx.expansion, ctx.saved_tensors
        by_seed = expansion.push_forward(directions) if ctx.needs_input_grad[1] else None
        return None, by_seed, *expansion.bend(seed, directions)
