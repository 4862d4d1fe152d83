"""The diagonal of the Hessian or the GGN from BackPACK, a few samples at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from backpack import backpack, extensions
from torch import Tensor, nn

from cockpit import limits
from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.precision import differing_sketches, sketch
from cockpit.capture.replay import replay
from cockpit.capture.step import CapturedStep
from cockpit.draws import draws_apart, own_generators
from cockpit.engines.backpack.extensions import taught
from cockpit.engines.backpack.loss import TwinLoss, terms_of, twin_loss
from cockpit.engines.backpack.penalty import has_samples, penalty
from cockpit.engines.backpack.trace import Trace
from cockpit.engines.backpack.twin import (
    Twin,
    Unsupported,
    UnsupportedBatch,
    extended,
    quietly,
    reshaping,
)
from cockpit.engines.blocks import chunks
from cockpit.internals import Convolution
from cockpit.text import duration

_CHUNK = 2**24
_LARGEST_SAMPLE = 2**27
# BackPACK holds several tensors of a chunk's size at once.
_BYTES_PER_VALUE = 48
# Beyond this, probes are the cheaper route: in backward passes under a budget, and in seconds.
_MOST_PASSES, _LONGEST = 16, 30.0
_SECONDS_PER_VALUE, _SECONDS_PER_ROW = 1e-9, 1e-5
# DiagHessian makes its vectors anew for each slice, and has two for each smooth activation. Even on
# a small convolutional network, it takes as long as hundreds of probes.
_HESSIAN_SECONDS_PER_VALUE, _HESSIAN_LONGEST = 1e-8, 4.0


class BatchDiagonal(NamedTuple):
    values: dict[int, Tensor]
    extension: str | None  # None for a loss without samples
    has_penalty: bool
    is_hessian: bool
    resampled: bool


def diagonal(
    step: CapturedStep, batch: MicroBatch, batch_size: int, kind: str, seed: int, is_a_choice: bool
) -> BatchDiagonal:
    """For one micro-batch. `kind` is "diag_h", "diag_ggn_exact" or "diag_ggn_mc".

    Args:
        is_a_choice: Probes would do too, so it is refused where it would take long.

    Raises:
        Unsupported: Where BackPACK would fail, or be wrong without a warning.
    """
    trace, weights = Trace(), step.whole_weights()
    again = replay(step, batch, forward_only=True, during_forward=trace.following)
    terms = terms_of(again.loss, trace.operations)
    of_samples = [term for term in terms if has_samples(term[0], again)]
    if batch.focus or len(of_samples) != bool(batch_size):
        raise Unsupported("it knows one loss function, and beside that only penalties on weights")
    work = None
    if of_samples:
        loss = twin_loss(*of_samples[0], trace.operations, batch_size)
        work = _Work(Twin(trace.operations, loss.prediction, weights, batch_size), loss, kind)
        if is_a_choice:
            work.require_speed()
    values, found = penalty([term for term in terms if term not in of_samples], again, seed)
    sketches = (
        {i: sketch(g) for i, g in again.gradient.items()} if again.resampled else batch.sketches
    )
    expected = {position: value / step.scale for position, value in sketches.items()}
    has_penalty, tolerance, resampled = bool(found), again.tolerance, again.resampled
    found = {position: found.get(position, 0 * value) for position, value in expected.items()}
    del trace, again, terms, of_samples

    same_loss = True
    if work is not None:
        # DiagGGNMC takes no generator, and the formula for average pooling initialises a layer.
        drawing: Callable[[], Any] = partial(draws_apart, step.devices)
        if kind == "diag_ggn_mc":
            drawing = own_generators(step.devices, seed).active
        value = work.add_to(values, found, drawing)
        same_loss = math.isclose(value, loss.value, rel_tol=tolerance, abs_tol=1e-3 * tolerance)
    if not same_loss or differing_sketches(found, expected, tolerance):
        raise UnsupportedBatch("its copy of the model does not give the step's loss and gradient")
    if work is None:
        return BatchDiagonal(values, None, has_penalty, True, resampled)
    is_hessian = kind == "diag_h" or not work.twin.smooth_layers
    return BatchDiagonal(values, work.extension.__name__, has_penalty, is_hessian, resampled)


class _Work:
    """Which extension runs on a twin, and on which slices of the batch."""

    def __init__(self, twin: Twin, loss: TwinLoss, kind: str) -> None:
        self.twin, self._loss = twin, loss
        self._outputs = math.prod(loss.prediction.shape[1:])
        # BackPACK backpropagates this many vectors per sample.
        self.extension, self._vectors = extensions.DiagGGNExact, self._outputs
        if kind == "diag_ggn_mc":
            self.extension, self._vectors = extensions.DiagGGNMC, 1
        elif kind == "diag_h" and twin.smooth_layers:
            if not twin.knows_hessian:
                raise Unsupported(
                    "DiagHessian knows no branches, normalisation layers or Embedding, "
                    "so this network has only the diagonal of curvature='diag_ggn_exact'"
                )
            self.extension = extensions.DiagHessian
            self._vectors += 2 * sum(layer.size for layer in twin.smooth_layers)
        per_sample, room = _held(twin, self._vectors), limits.current().room / _BYTES_PER_VALUE
        if per_sample > min(_LARGEST_SAMPLE, room):
            name = self.extension.__name__
            raise Unsupported(f"{name} would hold {per_sample:.1e} values for one sample")
        self._values = len(loss.target) * per_sample
        self._slices = list(chunks(len(loss.target), per_sample, int(min(_CHUNK, room))))

    def require_speed(self) -> None:
        within, name = limits.current(), self.extension.__name__
        if self._vectors > max(_MOST_PASSES, within.passes):
            raise Unsupported(f"{name} would take {self._vectors:,} backward passes")
        # BackPACK loops over the rows of an embedding in Python.
        rows = sum(getattr(x.module, "num_embeddings", 0) for x in self.twin.layers.values())
        per_value, longest = _SECONDS_PER_VALUE, _LONGEST
        if self.extension is extensions.DiagHessian:
            per_value, longest = _HESSIAN_SECONDS_PER_VALUE, _HESSIAN_LONGEST
        seconds = per_value * self._values + _SECONDS_PER_ROW * rows * len(self._slices)
        if seconds > min(4 * within.ample, longest):
            raise Unsupported(f"{name} would take {duration(seconds)} or so")

    def add_to(
        self, values: dict[int, Tensor], sketches: dict[int, Tensor], drawing: Callable[[], Any]
    ) -> float:
        """Add the diagonal and the sketches of the gradient. Returns the twin's loss."""
        twin, loss, total = self.twin, self._loss, 0.0
        as_matrix, criterion = extended(reshaping([self._outputs])), extended(loss.module)
        for position, weight in twin.weights.items():
            # A copy, since autograd may have given the penalty one tensor for several.
            values[position] = torch.zeros_like(weight).add_(values.get(position, 0))
        for rows in limits.paced(self._slices, len(self._slices)):
            active = taught(self.extension)
            with quietly(), drawing(), torch.enable_grad(), backpack(active):
                prediction, target = as_matrix(twin(rows)), loss.target[rows]
                value = criterion(prediction, target.to(prediction) if target.ndim > 1 else target)
                gradients = torch.autograd.grad(value, list(twin.weights.values()))
            total += loss.factor * float(value.detach())
            for (position, weight), gradient in zip(twin.weights.items(), gradients, strict=True):
                values[position].add_(vars(weight).pop(active.savefield), alpha=loss.factor)
                sketches[position] = sketches[position].add(sketch(gradient), alpha=loss.factor)
        return total


def _held(twin: Twin, vectors: int) -> int:
    """The most values that BackPACK holds in one tensor for one sample."""
    sizes = [vectors * layer.size for layer in twin.layers.values()]
    for layer in twin.layers.values():
        module = layer.module
        if isinstance(module, nn.Linear) and len(layer.inputs[0].shape) > 2:
            # Its formula for sequences keeps the positions apart.
            sizes.append(max(vectors, layer.size // module.out_features) * module.weight.numel())
        elif isinstance(module, (Convolution, nn.Embedding)):
            sizes.append(vectors * module.weight.numel())
    return max(sizes)
