"""Watch the forward passes, which run before Cockpit's `with` block."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.calls import (
    Call,
    Deferral,
    Label,
    LossCall,
    Output,
    autocast_dtypes,
    output_edge,
)
from cockpit.capture.graph import (
    CHECKPOINT,
    DDP_SINK,
    RESHAPES,
    Edge,
    Node,
    anchor,
    in_backward_pass,
    inputs_of,
    walk,
)
from cockpit.capture.hooks import Hook, Unseen
from cockpit.capture.snapshot import CALLERS, Snapshot
from cockpit.capture.trees import tensors_in
from cockpit.capture.wrappers import WatchedCompiledCall, compiled_wrappers, unwrap
from cockpit.errors import Skip
from cockpit.meter import FIXED, SAMPLES, Meter

Handle = Unseen | WatchedCompiledCall
_MOST_KINDS = 4096
# A record takes as long as a small policy's call, and an episode may have hundreds.
_MOST_SINGLES = 32
_alive = weakref.ReferenceType.__call__


def _remove(handles: list[Handle]) -> None:
    while handles:
        handles.pop().remove()


def _kind(module: nn.Module, args: Any, kwargs: Any) -> Any:
    first = args[0] if args else next(iter(kwargs.values()), None)
    shape = first.shape if type(first) is Tensor and not first.is_nested else None
    return module, module.training, shape


def _is_single(kind: Any) -> bool:
    """Whether a call of this kind seems to be on one state, with or without a batch axis."""
    shape = kind[-1]
    return shape is not None and (len(shape) == 1 or (len(shape) == 2 and shape[0] == 1))


def _is_pytorchs(lossfunc: nn.Module) -> bool:
    return type(lossfunc).__module__ == nn.modules.loss.__name__


class Recorder:
    """Labels the outputs of every outermost call in the user's graph.

    The graph then says which calls a loss depends on, however many others ran in between.

    Attributes:
        armed: The coming step may be replayed, so each call takes a snapshot.
        room: The bytes that a snapshot may plan with.
        keeps_outputs: The labels hold the outputs themselves too, and every call is recorded.
        lends_outputs: Only the first of these.
        evaluating: Calls are not for training, whatever the gradient mode.
        calls: How many there were of the model as a whole.
        calls_in_eval_mode: By module, those without a gradient, for a reader to clear.
        saw_model: The model as a whole was called with a gradient in the present step.
        is_late: It was made after the present step's forward pass.
        tell: Gets the name of an event, the call, and whether that is for training.
    """

    def __init__(self, model: nn.Module, lossfunc: object, meter: Meter) -> None:
        self.model, self.meter = model, meter
        self.armed, self.keeps_outputs, self.evaluating, self.calls = True, False, False, 0
        self.calls_in_eval_mode, self.is_late = Counter[nn.Module](), False
        self.lends_outputs = False
        self.tell: Callable[[str, Call, bool], None] = lambda *_: None
        self.devices, self.room = self.find_devices(), math.inf
        self._key, self.deferral = object(), Deferral()
        self._labels: set[weakref.ref[Label]] = set()
        self._open: dict[int, tuple[nn.Module, Call | None, Any]] = {}  # by thread
        self._callers = CALLERS.setdefault(id(unwrap(model)), set())
        self._loss_state: Snapshot | None = None
        self.saw_model, self._singles = False, 0
        # Calls by their `_kind`: since the last backward pass, and what became of earlier ones.
        self._recent: dict[Any, list[weakref.ref[Label]]] = {}
        self._is_followed: dict[Any, bool] = {}
        self._last_without_graph: dict[nn.Module, Any] = {}
        self._wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._handles: list[Handle] = []
        self._part_handles: list[Handle] = []
        self._called_parts, self._outer_parts = set[nn.Module](), set[nn.Module]()
        weakref.finalize(self, _remove, self._handles)
        weakref.finalize(self, _remove, self._part_handles)

        self._lazy = self._has_lazy_modules()
        # TorchScript keeps its weights where no stand-in can take their place.
        self._replayable = not any(isinstance(m, torch.jit.ScriptModule) for m in model.modules())
        if not isinstance(model, torch.jit.ScriptModule):
            self._handles += self._watch(model)
            if not self.watch_compiled():
                self._watch_parts()
        if isinstance(lossfunc, nn.Module) and not isinstance(lossfunc, torch.jit.ScriptModule):
            before, after = Hook(lossfunc, self._before_loss), Hook(lossfunc, self._after_loss)
            if not _is_pytorchs(lossfunc):
                self._handles.append(Unseen(lossfunc.register_forward_pre_hook(before)))
            self._handles.append(Unseen(lossfunc.register_forward_hook(after, with_kwargs=True)))

    @property
    def has_gaps(self) -> bool:
        """Whether calls of the present step were passed over, as nothing was foreseen for it."""
        return self._singles > _MOST_SINGLES

    def find_devices(self) -> list[torch.device]:
        return list({parameter.device for parameter in self.model.parameters()})

    def watch_compiled(self) -> bool:
        """Look for compiled forms of the model, and return whether there was a new one."""
        wrappers = [
            wrapper for wrapper in compiled_wrappers(self.model) if wrapper not in self._wrappers
        ]
        for wrapper in wrappers:
            self._wrappers.add(wrapper)
            self._handles += self._watch(wrapper)
        if in_place := WatchedCompiledCall.is_needed(self.model):
            hooks = Hook(self.model, self._before_compiled), Hook(self.model, self._after)
            self._handles.append(WatchedCompiledCall(self.model, *hooks))
        return bool(wrappers) or in_place

    def label_of(self, node: Node) -> Label | None:
        return node.metadata.get(self._key)

    def output_at(self, edge: Edge) -> Output | None:
        if not self._replayable:
            return None
        label = self.label_of(edge.node)
        if label is None and edge.node.name() == DDP_SINK:
            return self._output_behind_sink(edge)
        if label is None and edge.node.name() == CHECKPOINT:
            call = Call.from_checkpoint(edge.node, self.model, self.devices)
            label = self._label(edge.node)
            for slot in range(len(edge.node._input_metadata)):
                label.outputs[slot] = Output(call, slot, Edge(edge.node, slot).shape)
        return None if label is None else label.outputs.get(edge.slot)

    def loss_at(self, edge: Edge) -> LossCall | None:
        label = self.label_of(edge.node)
        return None if label is None else label.loss

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        """A call whose graph is gone by now was not for training, and so later ones like it."""
        recent, self._recent, self._last_without_graph = self._recent, {}, {}
        followed = {kind: any(map(_alive, labels)) for kind, labels in recent.items()}
        if not any(followed.values()) or len(self._is_followed) > _MOST_KINDS:
            self._is_followed.clear()
            return
        if new := [k for k in recent if followed[k] and not self._is_followed.get(k)]:
            # A variable keeps the last of a loop's calls alive, whether or not it is in a loss.
            tops = (Edge(root.grad_fn, 0) for root in roots if root.grad_fn is not None)
            reached = set(filter(None, map(self.label_of, walk(tops))))
            for kind in new if reached else ():
                if not any(label() in reached for label in recent[kind]):
                    followed[kind], self._recent[kind] = False, recent[kind]  # for a further pass
        for kind, is_followed in followed.items():
            self._is_followed[kind] = is_followed or self._is_followed.get(kind, False)

    def drop_outputs(self, of_losses_too: bool = False) -> None:
        """Before the backward pass, in which the job has its peak."""
        for label in filter(None, [reference() for reference in self._labels]):
            label.values, label.loss = {}, None if of_losses_too else label.loss

    def end_step(self) -> None:
        """Let go of the step's batches, even if the user keeps its graph."""
        self.deferral.end_step()
        self._recent, self._singles = {}, 0
        while self._labels:
            if (label := self._labels.pop()()) is not None:
                label.outputs, label.values, label.loss = {}, {}, None
        self._open.pop(get_ident(), None)
        if not self.saw_model and not self._part_handles:
            self._watch_parts()
        elif self._called_parts and self._part_handles:
            self._watch_outer_parts()
        self.saw_model = False

    def close(self) -> None:
        self.end_step()
        _remove(self._handles)
        _remove(self._part_handles)

    def _output_behind_sink(self, edge: Edge) -> Output | None:
        """DistributedDataParallel may pass the outputs through a node that must run only once."""
        wanted = edge.node.needs_input_grad[1:]
        inner = inputs_of(edge.node)[sum(wanted[: edge.slot])]
        while (output := self.output_at(inner)) is None and inner.node.name() in RESHAPES:
            (inner,) = inputs_of(inner.node)
        return output._replace(copied=True) if output and output.shape == edge.shape else None

    def _watch(self, module: nn.Module) -> list[Handle]:
        # Innermost on both sides: what the user's own hooks do is not part of the call.
        before, after = Hook(module, self._before), Hook(module, self._after)
        return [
            Unseen(module.register_forward_pre_hook(before, with_kwargs=True)),
            Unseen(module.register_forward_hook(after, prepend=True, always_call=True)),
        ]

    def _watch_parts(self) -> None:
        """For code such as `model.encode(x)`, until the model is called as a whole."""
        if unwrap(self.model) is self.model:
            inner = {m for part in self._outer_parts for m in part.modules()} - self._outer_parts
            for part in list(self.model.modules())[1:]:
                if not (part in inner or isinstance(part, torch.jit.ScriptModule)):
                    self._part_handles += self._watch(part)

    def _watch_outer_parts(self) -> None:
        """A hook inside a part that is called as a whole would only cost time, and turn off the
        fused path of a transformer's layers."""
        called, self._called_parts = self._called_parts, set()
        if not called <= self._outer_parts:
            self._outer_parts |= called
            _remove(self._part_handles)
            self._watch_parts()

    def _has_lazy_modules(self) -> bool:
        return any(map(nn.parameter.is_lazy, (*self.model.parameters(), *self.model.buffers())))

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.meter.hooked_calls += 1
        if self._part_handles and module is self.model and torch.is_grad_enabled():
            _remove(self._part_handles)
        if module is self.model or module in self._wrappers:
            self._before_compiled(module, args, kwargs)
        elif (thread := get_ident()) not in self._open:
            if (has_graph := torch.is_grad_enabled()) and not in_backward_pass():
                self._called_parts.add(module)
            self._open_call(module, args, kwargs, thread, has_graph)

    def _before_compiled(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        # The hooks on the parts stay: taking them away would make the model compile again.
        thread, has_graph = get_ident(), torch.is_grad_enabled()
        self.saw_model |= has_graph
        outer = self._open.get(thread)
        self.calls += outer is None and not in_backward_pass()
        # A KeyboardInterrupt skips the hook that closes a call, so the same module reopens it.
        if outer is None or outer[0] is module or unwrap(outer[0]) is not unwrap(module):
            self._open_call(module, args, kwargs, thread, has_graph)

    def _open_call(
        self, module: nn.Module, args: Any, kwargs: Any, thread: int, has_graph: bool
    ) -> None:
        self._callers.add(thread)
        call, trains, foreseen = None, has_graph and not self.evaluating, has_graph and self.armed
        kind = _kind(module, args, kwargs) if trains else None
        if trains and not self._is_followed.get(kind, True):
            # As in acting or sampling. Should it be in the loss after all, a label will do.
            is_wanted, foreseen = self.armed or self.keeps_outputs, False
        elif trains and not (self.armed or self.keeps_outputs) and _is_single(kind):
            self._singles += 1
            is_wanted = not self.has_gaps
        elif has_graph or self.evaluating:
            is_wanted = True
        else:  # One speaks for all that are like it, until the next step.
            if not (module.training or self._open.get(thread)):
                self.calls_in_eval_mode[module] += 1
            present = _kind(module, args, kwargs)
            is_wanted = self._last_without_graph.get(module) != present
            self._last_without_graph[module] = present
        if is_wanted and not in_backward_pass():
            with self.meter(SAMPLES if foreseen else FIXED):
                if (call := self._start_call(module, (args, kwargs), foreseen)) is not None:
                    self.tell("before_call", call, trains)
        self._open[thread] = module, call, kind

    def _start_call(self, module: nn.Module, arguments: Any, foreseen: bool) -> Call | None:
        try:
            if foreseen or self.keeps_outputs:
                self.devices = self.find_devices()
            self._lazy = self._lazy and self._has_lazy_modules()
            eager, foreseen = unwrap(module), foreseen and self._replayable and not self._lazy
            call = Call(
                eager,
                eager,
                arguments,
                self.devices,
                foreseen=foreseen,
                room=self.room,
                deferral=self.deferral,
            )
        except Exception:
            # Say, inputs under vmap. Without a label the call counts as part of the loss code.
            return None
        call.draws_differently = self._lazy
        return call

    def _after(self, module: nn.Module, _args: Any, result: Any) -> None:
        if self._open.get(thread := get_ident(), (None,))[0] is not module:
            return
        _, call, kind = self._open.pop(thread)
        if call is None:
            return
        with self.meter(FIXED):
            if call.state is not None:
                call.state.note_changes()
            labels = self._label_outputs(call, result)
            if kind is not None and len(self._recent) < _MOST_KINDS:
                self._recent[kind] = [*filter(_alive, self._recent.get(kind, ())[-8:]), *labels]
            self.tell("after_call", call, kind is not None)

    def _label_outputs(self, call: Call, result: Any) -> list[weakref.ref[Label]]:
        labels = []
        passed_through = {edge.node for edge in call.edges if edge} if any(call.edges) else ()
        for index, tensor in enumerate(tensors_in(result)):
            if tensor.grad_fn is None or tensor.is_nested:
                continue
            edge = output_edge(base := anchor(tensor))
            if edge.node not in passed_through:
                label = self._label(edge.node)
                label.outputs.setdefault(edge.slot, Output(call, index, tuple(tensor.shape)))
                is_wanted = self.keeps_outputs or self.lends_outputs
                if is_wanted and 8 * base.numel() * base.element_size() <= self.room:
                    label.values[edge.slot] = base.detach()
                labels.append(weakref.ref(label))
        return labels

    def _before_loss(self, module: nn.Module, _args: Any) -> None:
        if self.armed and torch.is_grad_enabled():
            with self.meter(SAMPLES), suppress(Skip):
                self._loss_state = Snapshot([module])

    def _after_loss(self, module: nn.Module, args: Any, kwargs: Any, value: Any) -> None:
        if not self.armed and _is_pytorchs(module):
            return  # should the step be wanted after all, such a loss shows in the graph
        state, self._loss_state = self._loss_state, None
        if isinstance(value, Tensor) and value.grad_fn is not None and not in_backward_pass():
            if state is not None:
                state.note_changes()
            dtypes = autocast_dtypes(self.devices)
            loss = LossCall(module, (args, kwargs), value.detach().clone(), dtypes, state)
            self._label(value.grad_fn).loss = loss

    def _label(self, node: Node) -> Label:
        label = node.metadata.setdefault(self._key, Label())
        self._labels.add(weakref.ref(label, self._labels.discard))
        return label
