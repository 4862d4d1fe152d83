"""Forecast the memory that a measurement needs, and admit only what fits beside the job."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cockpit import meter
from cockpit.capture.calls import Call
from cockpit.capture.graph import CHECKPOINT, LEAF, Edge, unpack_hooks, walk
from cockpit.capture.parameters import TrackedParameters, local_part
from cockpit.capture.snapshot import OF_MODULES
from cockpit.capture.step import CaptureNeeds
from cockpit.engines.lanczos import SHORTEST_BASIS
from cockpit.errors import OutOfMemory
from cockpit.limits import Limits
from cockpit.memory import HOST, Headroom, trim
from cockpit.quantities.base import Quantity
from cockpit.text import size

_VIEWS = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias", "Expand", "T"}
    | {"Transpose", "Permute", "Slice", "Select", "Split", "SplitWithSizes", "Unbind"}
)
# A replay unfolds a fused recurrent layer into this many operations for each time step.
_UNFOLDED, _RECURRENT = 16, ("MkldnnRnn", "CudnnRnn", "MiopenRnn")
# Of the chunks of per-sample gradients and a histogram's draws, and of all small things.
_SCRATCH, _SMALL_THINGS = 2**26, 2**22
# With this many times the need to spare, a verdict holds for a second.
_ROOMY = 16


def weight_bytes(parameters: Collection[Tensor]) -> int:
    """In at least float32, as sums and directions are."""
    return sum(local_part(p).numel() * max(p.element_size(), 4) for p in parameters)


def _frozen_bytes(model: nn.Module) -> int:
    """As far as a snapshot copies them."""
    tensors = (t for t in (*model.parameters(), *model.buffers()) if not is_lazy(t))
    return min(weight_bytes([t for t in tensors if not t.requires_grad]), 4 * OF_MODULES)


class Graph(NamedTuple):
    """The bytes of a forward pass's results, all and the largest, and a replay's operations."""

    total: int = 0
    largest: int = 0
    is_checkpointed: bool = False
    operations: int = 0

    @classmethod
    def below(cls, roots: Sequence[Tensor]) -> "Graph":
        sizes, is_checkpointed, operations = [0], False, 0
        for node in walk(Edge(root.grad_fn, 0) for root in roots if root.grad_fn is not None):
            name = node.name()
            operations += _UNFOLDED * Edge(node, 0).shape[0] if name.startswith(_RECURRENT) else 1
            if name != LEAF and name.partition("Backward")[0] not in _VIEWS:
                results = (m for m in node._input_metadata if not m.is_nested_tensor)
                each = sum(math.prod(m.shape) * m.dtype.itemsize for m in results)
                sizes.append(
                    each * (_UNFOLDED if name.startswith((*_RECURRENT, CHECKPOINT)) else 1)
                )
                is_checkpointed = is_checkpointed or name == CHECKPOINT or bool(unpack_hooks(node))
        return cls(sum(sizes), max(sizes), is_checkpointed, operations)


class Footprint:
    """Cockpit's memory beside one job.

    Attributes:
        share: The bytes that Cockpit may take, as of the last measurement.
        needs: By key, the last forecast.
    """

    def __init__(self, model: nn.Module, parameters: TrackedParameters) -> None:
        self._model, self._frozen, self._largest_input = model, 0, 0
        self._parameters, self._headrooms = parameters, {HOST: Headroom(HOST)}
        self.headroom = self._find_headroom()
        self.share, self.needs = math.inf, dict[str, float]()
        self.graph, self._need, self._holds_until = Graph(), 0.0, -math.inf
        self._failed: dict[str, float] = {}
        self._is_at_work = self._waits_for_the_peak = self.has_changed = False

    def _find_headroom(self) -> Headroom:
        weights = self._parameters.trainable
        device = max(weights, key=Tensor.numel).device if weights else HOST
        if device not in self._headrooms:
            self._headrooms[device] = Headroom(device)
        return self._headrooms[device]

    def outgrows(self, call: Call, trains: bool) -> bool:
        """Whether this call may take the job to a new peak, with no memory to spare for that.

        Cockpit then does no work until the job has taken a step by itself.
        """
        size, before = call.first_size, self._largest_input
        if size <= 1.2 * before:
            return False
        self._largest_input, headroom = size, self.headroom
        need = self.graph.total if trains else min(self.graph.total, 4 * self.graph.largest)
        if not (before and self.needs) or headroom.share() >= need * size / before:
            return False
        self._waits_for_the_peak, headroom.is_known, self._holds_until = True, False, -math.inf
        return True

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        """The first shows how large the job is, as does the first after the parameters change."""
        if not self.has_changed:
            return
        self.has_changed = False
        self.headroom, self.graph = self._find_headroom(), Graph.below(roots)
        # Their gradient, an optimizer's state and its temporaries are yet to come.
        ahead = 6 * weight_bytes(self._parameters.trainable) + 2 * self.graph.largest
        for headroom in self._headrooms.values():
            headroom.forecast_the_job(ahead if headroom is self.headroom else 0)

    def _fits_on_the_host(self, need: int) -> bool:
        host = self._headrooms[HOST]
        return need <= _SMALL_THINGS or host.grants(need, host.share())

    def may_stay_on_the_host(self, need: int) -> bool:
        host = self._headrooms[HOST]
        return need <= host.lasting(host.share()) and self._fits_on_the_host(need)

    def require_room_for_a_rerun(self) -> None:
        """With a backward pass, and copies of the weights on the host."""
        weights = weight_bytes(self._parameters.trainable) + _frozen_bytes(self._model)
        need = 2 * weights + 2 * self.graph.total
        fits = need <= _SMALL_THINGS or self.headroom.grants(need, self.headroom.share())
        if not (fits and self._fits_on_the_host(2 * weights)):
            raise OutOfMemory(f"running it again needs about {size(2 * need)} of memory to spare")

    def room_for_a_call(self) -> float:
        """For its snapshot, which is taken before the step's graph is known."""
        if meter.now() >= self._holds_until:
            self.share, self._frozen = self.headroom.share(), _frozen_bytes(self._model)
            ahead = 0 if self.headroom.job_peak else 3 * weight_bytes(self._parameters.trainable)
            is_large = self._frozen > _SMALL_THINGS
            if is_large and not self.headroom.grants(4 * self._frozen + ahead, self.share):
                self._frozen = 0
                return min(self.share, 16 * _SMALL_THINGS)
        return self.share

    def refusals(
        self, quantities: Sequence[Quantity], roots: Sequence[Tensor], accumulates: bool
    ) -> dict[str, OutOfMemory]:
        """Those of the quantities that do not fit, asked before the backward pass."""
        is_fresh = meter.now() < self._holds_until and all(q.key in self.needs for q in quantities)
        if not is_fresh:
            if any(quantity.wants.replay for quantity in quantities):
                self.graph = Graph.below(roots)
            self.share, tracked = self.headroom.share(), self._parameters.by_name.values()
            forecast = partial(self._forecast, weight_bytes(tracked), accumulates)
            self.needs |= {quantity.key: forecast(quantity.wants) for quantity in quantities}
        needs = {quantity.key: self.needs[quantity.key] for quantity in quantities}
        failed = [
            key for key, need in needs.items() if need > 0.75 * self._failed.get(key, math.inf)
        ]
        sizes = sorted({need for key, need in needs.items() if key not in failed}, reverse=True)
        fitting = (n for n in sizes if n <= _SMALL_THINGS or self.headroom.grants(n, self.share))
        self._need = next(fitting, 0.0)
        if not is_fresh and _ROOMY * max(needs.values()) < self.share:
            self._holds_until = meter.now() + 1
        left_out = [key for key, need in needs.items() if need > self._need and key not in failed]
        self._waits_for_the_peak |= bool(left_out)
        if self._waits_for_the_peak and not self.headroom.is_known:
            reason = "memory may be short, so the job first takes a step by itself"
            return dict.fromkeys(needs, OutOfMemory(reason, expected=True))
        self._is_at_work |= bool(self._need)
        before = OutOfMemory("its allocation has failed, and is not tried again at this size")
        return dict.fromkeys(failed, before) | {key: self._lack(needs[key]) for key in left_out}

    def _lack(self, need: float) -> OutOfMemory:
        return OutOfMemory(
            f"it needs about {size(2 * need)} of memory free at the job's own peak, where there is "
            f"{size(2 * min(self.share, self.headroom.refused / 2))}; free that, or track a part "
            "of the model with `parameters=`",
            need,
        )

    def _forecast(self, weights: int, accumulates: bool, wants: CaptureNeeds) -> float:
        """Beyond the job's peak. The factors cover the jobs of `benchmarks.unlike`."""
        need: float = 3.5 * weights  # the weights, the gradient and the update
        if not wants.replay:
            return need
        total, largest, is_checkpointed, _ = self.graph
        # A replay keeps the other weights too.
        need += (
            weight_bytes(self._parameters.trainable) - weights + 3 * self._frozen + _SMALL_THINGS
        )
        if self._parameters.sharded:  # A few whole tensors pass through at a time.
            need += 8 * max((4 * p.numel() for p in self._model.parameters()), default=0)
        need += min(8 * total, 2 * _SCRATCH) if accumulates else 0
        first_order = 3 * weights + 2 * total + 2 * largest + min(_SCRATCH, 512 * weights)
        graph = (1 if is_checkpointed else 4) * total + min(_SCRATCH, 16 * total)
        second_order = (SHORTEST_BASIS + 6) * weights + graph
        if not wants.curvature:
            return need + first_order
        return need + max(second_order, first_order * wants.sample_gradients)

    def restrict(self, limits: Limits) -> Limits:
        self._is_at_work = True
        limits.room = max(self.share - self._need, 0) + min(self._need / 2, _SCRATCH)
        limits.lasting = self.headroom.lasting(self.share)
        limits.watch = partial(self.headroom.guard, max(self.share, _SMALL_THINGS))
        return limits

    def note_failures(self, *errors: Mapping[str, Exception]) -> bool:
        """Returns whether memory ran out for any of these keys."""
        failed = [key for some in errors for key, e in some.items() if isinstance(e, OutOfMemory)]
        self._failed |= {key: self.needs.get(key, 1.0) for key in failed}
        return bool(failed)

    def end_step(self, is_whole: bool, will_work: bool) -> None:
        """`is_whole` says that a whole step of the job's, with its update, has passed since."""
        if self._is_at_work or will_work or not self.headroom.is_known:
            self.headroom.note_peak(not self._is_at_work, is_whole)
        if self._is_at_work and self._need > self.headroom.lasting(self.share):
            trim()
        self._is_at_work = False
