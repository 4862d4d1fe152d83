"""Gather a tracked step: its weights, its gradient and its micro-batches."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from cockpit.capture.backward import Backward
from cockpit.capture.backward_code import functions_sandboxed
from cockpit.capture.calls import Call, autocast
from cockpit.capture.graph import (
    COMPILED,
    Edge,
    Node,
    edge_of,
    inputs_of,
    is_custom,
    unpack_hooks,
    walk,
)
from cockpit.capture.groups import Group, RowSource, find_pairing
from cockpit.capture.hooks import hook_first
from cockpit.capture.micro_batch import Info, MicroBatch
from cockpit.capture.objective import ObjectiveBuilder
from cockpit.capture.parameters import TrackedParameters, local_part
from cockpit.capture.precision import sketch
from cockpit.capture.reachable import is_trusted
from cockpit.capture.reader import GraphReader, read_loss_parts, routes_by_data
from cockpit.capture.recorder import Recorder
from cockpit.capture.sandbox import Sandbox
from cockpit.capture.snapshot import Snapshot
from cockpit.capture.terms import summands
from cockpit.errors import CockpitWarning, Skip, exhaustion, raise_if_exhausted
from cockpit.meter import SAMPLES, STEP, USER
from cockpit.randomness import randomness_kept
from cockpit.ranks import Ranks, Sum, is_in_a_job
from cockpit.transfers import wait_for
from cockpit.vectors import Vector, wide

_MANY_CALLS = 4
_FUSED_RECURRENCES = ("CudnnRnnBackward0", "MiopenRnnBackward0")


class CaptureNeeds(NamedTuple):
    """What the step's quantities will ask for. Nothing else is captured."""

    replay: bool = False
    sample_gradients: bool = False
    sample_losses: bool = False
    curvature: bool = False
    initial_weights: bool = False

    def __or__(self, other: "CaptureNeeds") -> "CaptureNeeds":
        return CaptureNeeds(*(a or b for a, b in zip(self, other, strict=True)))


class BackwardTap(Protocol):
    """An engine that takes what it needs from the user's own backward pass."""

    def knows(self, kind: tuple[Any, ...]) -> bool:
        """Whether graphs like this one have been through the self-check."""

    def observe(
        self,
        step: "CapturedStep",
        batch: MicroBatch,
        loss: Tensor,
        edges: dict[RowSource, Edge],
        last: bool,
    ) -> AbstractContextManager[None]:
        """Entered around the backward pass. `edges` are the rows' places in its graph."""


@contextmanager
def undisturbed(devices: Sequence[torch.device]) -> Iterator[None]:
    """Cockpit's own work runs without the user's autocast and gradient mode, and draws nothing."""
    kinds = {device.type for device in devices if torch.amp.is_autocast_available(device.type)}
    with (
        randomness_kept(devices),
        autocast(dict.fromkeys(kinds)),
        torch.no_grad(),
        functions_sandboxed(),
    ):
        yield


def _shape_of(nodes: list[Node], reader: GraphReader) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """A graph's operations, and its leaves."""
    leaves = (reader.position(Edge(node, 0)) for node in nodes if not node.next_functions)
    return tuple(node.name() for node in nodes), tuple(leaves)


class CapturedStep:
    """Everything that engines read. It stays valid after the optimizer has moved the weights."""

    # Whether a rank can hold only a few tensors of a gradient at a time.
    is_sharded = False

    def __init__(
        self,
        number: int,
        tracked: TrackedParameters,
        recorder: Recorder,
        wanted: CaptureNeeds,
        observer: BackwardTap,
        ranks: Ranks,
    ) -> None:
        self.number, self.ranks = number, ranks
        self.names, self.parameters = list(tracked.by_name), list(tracked.by_name.values())
        # What stands for them in the user's graph.
        self.leaves: list[Tensor] = list(self.parameters)
        self.initial, self.covers_model = tracked.initial_weights, tracked.covers_model
        self.model, self.devices = recorder.model, recorder.find_devices()
        self.batches: list[MicroBatch] = []
        self.weights = Vector()
        self.untracked_weights: dict[int, Tensor] = {}
        self.scale, self.scaler_in_use = 1.0, False
        # These have had their update, and a further loss only passes through them.
        self.applied: set[Any] = set()
        self.has_its_loss = True  # Otherwise a pass began at activations, and L is a surrogate.
        # Why the loss and gradient of this step are not known.
        self.problem: Exception | None = None
        self._recorder = recorder
        self.wanted, self._observer = wanted, observer
        self._sums: dict[int, Tensor] = {}

    @contextmanager
    def working(self, account: str = STEP, reads: bool = True) -> Iterator[None]:
        """For Cockpit's own work. If that `reads` from a GPU, it would wait for what the user has
        queued, which is not for its clock."""
        if reads and any(device.type != "cpu" for device in self.devices):
            with self._recorder.meter(USER):
                wait_for(self.devices)
        with self._recorder.meter(account), undisturbed(self.devices):
            yield

    def keep_weights(self) -> None:
        if not self.weights:
            self.weights = Vector(local_part(parameter).clone() for parameter in self.parameters)
            if self.wanted.replay:
                self._keep_untracked_weights()

    def _keep_untracked_weights(self) -> None:
        """A replay after the update needs them too."""
        tracked = set(map(id, self.parameters))
        self.untracked_weights = {
            id(p): nn.Parameter(p.detach().clone())
            for p in self.model.parameters()
            if p.requires_grad and id(p) not in tracked and not nn.parameter.is_lazy(p)
        }

    def stand_ins(self, active: Collection[int]) -> tuple[list[Tensor], dict[int, Tensor]]:
        """A replay's tracked weights, and by the id of each parameter what takes its place."""
        weights: list[Tensor] = [nn.Parameter(w, i in active) for i, w in enumerate(self.weights)]
        by_id = dict(zip(map(id, self.parameters), weights, strict=True))
        return weights, self.untracked_weights | by_id

    def whole_weights(self) -> Vector:
        return self.weights

    def operands(self, vector: Vector) -> Sequence[Tensor]:
        """Its tensors, as a pass through a replay takes them."""
        return vector

    def in_turns(self, positions: list[int]) -> Iterator[list[int]]:
        """As many parameters at a time as a backward pass may give whole gradients for."""
        yield positions

    def new_sum(self, topic: str) -> Sum:
        return Sum(topic, self.weights, self.ranks)

    def release(self) -> None:
        """Let go of what other ranks have sent."""

    def forget(self) -> None:
        self.batches, self.weights, self.problem, self._sums = [], Vector(), None, {}

    def moved(self, start: Vector) -> Vector:
        """How far the parameters are from there."""
        pairs = zip(self.parameters, start, strict=True)
        return self.weights.like(
            wide(local_part(now)).to(then.device) - then for now, then in pairs
        )

    def take_gradient(self) -> Vector:
        """The gradient of L, before clipping and without whatever was in `.grad` already."""
        self.ranks.agree("gradient", lambda: None)  # before anything is used up
        sums, self._sums = self._sums, {}
        if self.scale != 1:
            for total in sums.values():
                total.div_(self.scale)
        gradient = [
            sums[i] if i in sums else wide(torch.zeros_like(weight))
            for i, weight in enumerate(self.weights)
        ]
        self.ranks.average("gradient", gradient)
        return Vector(gradient)

    @contextmanager
    def backward(self, info: Info, last: bool, backward: Backward) -> Iterator[None]:
        """Surrounds one backward pass of the user's, and never raises into it."""
        with ExitStack() as stack:
            try:
                if lack := exhaustion(self.problem):
                    raise lack
                _ = backward.reading  # so that it comes with the wait
                with self.working(SAMPLES if self.wanted.replay else STEP):
                    self._prepare(backward, info, last, stack)
            except CockpitWarning:
                raise  # the user has turned warnings into errors
            except Exception as error:
                self._fail(error)
                stack.close()
            yield

    def _fail(self, error: Exception) -> None:
        """Where memory has run out, the user's backward pass gets back all that was taken."""
        if (lack := exhaustion(error)) is not None:
            self.forget()
        self.problem = lack or error

    def _begin(self, backward: Backward) -> float:
        """Returns the loss of this pass."""
        self.keep_weights()
        self.scaler_in_use = backward.scale is not None
        loss, scale, *_ = backward.reading.numbers
        self.scale = 1.0 if scale is None else float(scale)
        if loss is None:
            raise Skip("the backward pass does not start from a real-valued tensor")
        return float(loss)

    def _prepare(self, backward: Backward, info: Info, last: bool, stack: ExitStack) -> None:
        loss = self._begin(backward)
        batch, edges = MicroBatch(info), None
        if self.wanted.replay:
            root = edge_of(scalar := backward.differentiated())
            nodes = walk([root])
            # Reading a checkpointed graph runs parts of the model again.
            hooks = [hook for node in nodes for hook in unpack_hooks(node)]
            own = [hook for hook in hooks if not is_trusted(getattr(hook, "__module__", None))]
            with Sandbox(Snapshot([self.model, *own])) if hooks else nullcontext():
                batch, edges = self._read_graph(root, nodes, info)
            if is_in_a_job():
                stack.enter_context(batch.joined_statistics.recording(nodes))
            if info.closure is not None:
                batch.closure = info.closure, Snapshot([info.closure, self.model], hooks=True)
        if batch not in self.batches:
            self.batches.append(batch)
        batch.loss += loss
        batch.observed = None
        if edges and self.wanted.sample_gradients:
            stack.enter_context(self._observer.observe(self, batch, scalar, edges, last))
        for position, leaf in enumerate(self.leaves):
            if leaf.requires_grad and self.parameters[position] not in self.applied:
                stack.enter_context(hook_first(leaf, partial(self._add, batch, position)))

    def _read_graph(
        self, root: Edge, nodes: list[Node], info: Info
    ) -> tuple[MicroBatch, dict[RowSource, Edge] | None]:
        """The batch that this loss belongs to and, if engines can watch it, its rows' edges."""
        reader = GraphReader(self._recorder, self.leaves)
        head = walk([root], reader.is_output)
        edges = [root, *(edge for node in head for edge in inputs_of(node))]
        calls = {output.call for output in map(reader.output_at, edges) if output is not None}
        batch = self._batch_of(calls) or MicroBatch(info)
        first_pass = not batch.signature
        batch.routed |= self._routes_by_data(set(nodes).difference(head))
        batch.loss_shapes |= {edge.shape for edge in edges}
        modes = batch.routed, tuple(module.training for module in self.model.modules())
        terms = summands(root, 1.0, reader.is_output)
        names, leaves = _shape_of(nodes, reader)
        graph: tuple[Any, ...] = tuple(factor == 0 for _, factor in terms), names, leaves
        batch.signature += (modes, *graph)
        batch.kind += (modes, *(graph if len(calls) <= _MANY_CALLS else map(frozenset, graph)))
        batch.pairing = batch.pairing or (find_pairing(head) if len(calls) == 1 else None)
        batch.functions |= {node._forward_cls for node in nodes if is_custom(node)}
        batch.compiled |= COMPILED in names
        for node, name in zip(nodes, names, strict=True):
            if name.startswith(_FUSED_RECURRENCES):
                batch.has_cudnn_dropout |= bool(node._saved_train and node._saved_dropout)
            elif "Attention" in name:
                batch.has_fused_dropout |= bool(getattr(node, "_saved_dropout_p", 0))

        second_order = self.wanted.curvature or not self._observer.knows(batch.kind)
        builder = ObjectiveBuilder(batch.objective, reader, second_order)
        try:
            builder.add(root, self.scale)
        except Exception as error:
            raise_if_exhausted(error)
            batch.problem = error
            if batch.compiled and self._recorder.watch_compiled():
                reason = "the model was compiled after Cockpit was made, and is seen from now on"
                batch.problem = Skip(f"{reason}; compile first to have this step too")
        if self.wanted.sample_losses and batch.loss_parts is not None:
            try:
                parts = read_loss_parts(root, 1 / self.scale, reader)
            except Exception as error:
                raise_if_exhausted(error)
                parts = None  # they only weight alpha's fit, which then says that it had none
            batch.loss_parts = None if parts is None else batch.loss_parts + parts

        def signature_of(group: Group) -> tuple[Any, ...]:
            if not first_pass:
                return *batch.signature, groups.index(group)
            own = walk(builder.edges[row] for row in group.rows)
            return modes, batch.objective.has_penalty, *_shape_of(own, reader)

        groups = []
        if not batch.problem:
            groups = batch.grouping.groups(batch.objective, nodes, builder.edges, reader)
        batch.divide(groups, signature_of)
        # A fused kernel may overwrite what an engine has kept a reference to.
        is_watchable = first_pass and not batch.problem and not batch.functions
        return batch, builder.edges if is_watchable else None

    def _routes_by_data(self, nodes: set[Node]) -> bool:
        return routes_by_data(nodes)

    def _batch_of(self, calls: set[Call]) -> MicroBatch | None:
        """A second loss on the same forward pass is about the same samples."""
        return next((b for b in self.batches if not calls.isdisjoint(b.objective.inputs)), None)

    def _add(self, batch: MicroBatch, position: int, gradient: Tensor | None) -> None:
        if gradient is None or self.problem is not None:
            return
        try:
            with self._recorder.meter(STEP):
                self._add_dense(batch, position, gradient.detach().to_dense())
        except Exception as error:
            self._fail(error)

    def _add_dense(self, batch: MicroBatch, position: int, gradient: Tensor) -> None:
        if position in self._sums:
            self._sums[position] += gradient
        else:
            dtype, layout = (
                torch.promote_types(gradient.dtype, torch.float32),
                torch.contiguous_format,
            )
            self._sums[position] = gradient.to(dtype, memory_format=layout, copy=True)
        if self.wanted.replay:
            batch.sketches[position] = batch.sketches.get(position, 0) + sketch(gradient)
