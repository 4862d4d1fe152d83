"""Second derivatives of a custom Function that has none, from central differences of its first.

Only that operation is run at nearby points. The rest of the model is differentiated exactly, so
its kinks and its discrete choices do no harm.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from cockpit.capture.graph import SANDBOXED, NoSecondDerivative
from cockpit.capture.sandbox import Sandbox
from cockpit.capture.snapshot import Snapshot
from cockpit.threads import patched
from cockpit.vectors import wide

# Of the differences, the share that may be something other than a slope.
_ROUGHNESS = 0.1


def _inner(some: Iterable[Tensor], others: Iterable[Tensor]) -> float:
    return sum(float((a * b).sum()) for a, b in zip(some, others, strict=True))


def _norm(tensors: Sequence[Tensor]) -> float:
    return math.sqrt(_inner(tensors, tensors))


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


class _Application:
    """One call of a Function, as a function of the arguments that need a gradient."""

    def __init__(self, owner: Any, apply: Callable[..., Any], args: Sequence[Any]) -> None:
        self._owner, self._apply = owner, apply
        self._args = [a.detach() if isinstance(a, Tensor) else a for a in args]
        self.places = [i for i, a in enumerate(args) if isinstance(a, Tensor) and a.requires_grad]
        # On copies, since it may overwrite them.
        self.leaves = [self._args[i].detach().requires_grad_() for i in self.places]
        self.result = self._run(self._args, [leaf.clone() for leaf in self.leaves])
        results = enumerate(_as_tuple(self.result))
        self.slots = [i for i, y in results if isinstance(y, Tensor) and y.requires_grad]
        self.outputs = [_as_tuple(self.result)[slot] for slot in self.slots]

    def _run(self, args: Sequence[Any], inputs: Sequence[Tensor]) -> Any:
        given = dict(zip(self.places, inputs, strict=True))
        return self._apply(*(given.get(i, a) for i, a in enumerate(args)))

    @cached_property
    def _state(self) -> Snapshot:
        return Snapshot([self._owner, [a for a in self._args if not isinstance(a, Tensor)]])

    def _at(self, point: Sequence[Tensor], used: list[int], seeds: Any) -> tuple[Any, Any]:
        """The outputs and the gradients, in at least float32."""
        is_real = (isinstance(a, Tensor) and a.is_floating_point() for a in self._args)
        args = [wide(a) if real else a for a, real in zip(self._args, is_real, strict=True)]
        leaves = [x.detach().requires_grad_() for x in point]
        with torch.enable_grad():
            results = _as_tuple(self._run(args, [leaf.clone() for leaf in leaves]))
        outputs = [results[self.slots[i]] for i in used]
        values = [y.detach().clone() for y in outputs]
        outputs[0].grad_fn.metadata[SANDBOXED] = True
        own = [seed.to(y, copy=True) for seed, y in zip(seeds, outputs, strict=True)]
        return values, torch.autograd.grad(outputs, leaves, own, materialize_grads=True)

    def bend(
        self, used: list[int], seeds: Sequence[Tensor], along: Sequence[Tensor]
    ) -> list[Tensor]:
        """How the gradients and the outputs change as the inputs move along a direction."""
        point, along = [wide(x.detach()) for x in self.leaves], list(map(wide, along))
        pairs = list(zip(point, along, strict=True))
        steps = [(float(x.abs().max()) or 1) / float(v.abs().max()) for x, v in pairs if v.any()]
        if not steps:
            return [torch.zeros_like(tensor) for tensor in (*point, *seeds)]
        fineness = max(torch.finfo(x.dtype).eps for x in point) ** (1 / 3)
        step = fineness * min(steps)
        with Sandbox(self._state) as sandbox:
            (low, before), (_, slopes), (high, after) = (
                self._at([x + shift * v for x, v in pairs], used, seeds)
                for shift in (-step, 0, step)
            )
        bent, moved = (
            [(b - a) / (2 * step) for a, b in zip(*ends, strict=True)]
            for ends in ((before, after), (low, high))
        )
        kinks = _norm([a + b - 2 * g for a, g, b in zip(before, slopes, after, strict=True)])
        is_smooth = kinks <= _ROUGHNESS * 2 * step * _norm(bent) + fineness**2 * _norm(slopes)
        # A straight-through estimator's backward is not the derivative of its forward.
        seeds = [seed.to(y) for seed, y in zip(seeds, moved, strict=True)]
        gap = abs(_inner(seeds, moved) - _inner(slopes, along))
        rounding = fineness**2 * _norm(seeds) * _norm(high) / step
        if sandbox.drew or not (
            is_smooth and gap <= _ROUGHNESS * _norm(seeds) * _norm(moved) + rounding
        ):
            name = self._owner.__name__
            raise NoSecondDerivative(f"{name} has none, and its gradient is not smooth")
        return [*bent, *moved]


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, application: _Application, *inputs: Tensor) -> Any:
        ctx.application = application
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        return tuple(output.detach().clone() for output in application.outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        used = [i for i, seed in enumerate(seeds) if seed is not None]
        if not used:
            return (None,) * len(ctx.needs_input_grad)
        given = *ctx.saved_tensors, *(seeds[i] for i in used)
        return None, *_Slope.apply(ctx.application, used, *given)


class _Slope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, application: _Application, used: list[int], *tensors: Tensor) -> Any:
        seeds = [seed.detach() for seed in tensors[len(application.leaves) :]]
        ctx.bend = partial(application.bend, used, seeds)
        outputs = [application.outputs[i] for i in used]
        options = {"retain_graph": True, "materialize_grads": True}
        return torch.autograd.grad(outputs, application.leaves, seeds, **options)

    @staticmethod
    def backward(ctx: Any, *directions: Tensor) -> Any:
        return None, None, *ctx.bend(directions)


def _differenced(owner: Any, apply: Callable[..., Any], *args: Any) -> Any:
    inputs = [a for a in args if isinstance(a, Tensor) and a.requires_grad]
    if not (inputs and torch.is_grad_enabled()):
        return apply(*args)
    application = _Application(owner, apply, args)
    if not application.slots:
        return application.result
    new = dict(zip(application.slots, _Value.apply(application, *inputs), strict=True))
    results = tuple(new.get(i, old) for i, old in enumerate(_as_tuple(application.result)))
    return results if isinstance(application.result, tuple) else results[0]


@contextmanager
def by_differences(functions: Iterable[Any]) -> Iterator[None]:
    """Inside, these Functions have a second derivative on this thread."""
    with ExitStack() as stack:
        for function in functions:
            stack.enter_context(patched(function, "apply", partial(_differenced, function)))
        yield
