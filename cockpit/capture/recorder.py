"""Watch the forward passes, which run before Cockpit's `with` block."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.calls import Call, Label, LossCall, Output, autocast_dtypes, output_edge
from cockpit.capture.compiled import WatchedCompiledCall, eager_module, wrappers_of
from cockpit.capture.graph import (
    CHECKPOINT,
    DDP_SINK,
    RESHAPES,
    Edge,
    Node,
    anchor,
    in_backward_pass,
    inputs_of,
)
from cockpit.capture.hooks import Hook, Unseen
from cockpit.capture.trees import tensors_in
from cockpit.meter import FIXED, SAMPLES, Meter

Handle = Unseen | WatchedCompiledCall


def _remove(handles: list[Handle]) -> None:
    while handles:
        handles.pop().remove()


class Recorder:
    """Labels the outputs of every outermost call in the user's graph.

    The graph then says which calls a loss depends on, however many others ran in between.
    """

    def __init__(self, model: nn.Module, lossfunc: object, meter: Meter) -> None:
        self.model, self.meter = model, meter
        self.armed = True
        self.calls = 0  # of the model as a whole
        self.devices = self.find_devices()
        self._key = object()
        self._labels: set[weakref.ref[Label]] = set()
        self._open: tuple[nn.Module, Call | None] | None = None
        self._saw_model = False
        self._wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._handles: list[Handle] = []
        self._part_handles: list[Handle] = []
        weakref.finalize(self, _remove, self._handles)
        weakref.finalize(self, _remove, self._part_handles)

        self._lazy = self._has_lazy_modules()
        # TorchScript keeps its weights where no stand-in can take their place.
        self._replayable = not any(isinstance(m, torch.jit.ScriptModule) for m in model.modules())
        if self._replayable:
            self._handles += self._watch(model)
            if not self.watch_compiled():
                self._watch_parts()
        if isinstance(lossfunc, nn.Module) and not isinstance(lossfunc, torch.jit.ScriptModule):
            hook = Hook(lossfunc, self._after_loss)
            self._handles.append(Unseen(lossfunc.register_forward_hook(hook, with_kwargs=True)))

    def find_devices(self) -> list[torch.device]:
        return list({parameter.device for parameter in self.model.parameters()})

    def watch_compiled(self) -> bool:
        """Look for compiled forms of the model, and return whether there was a new one."""
        if not self._replayable:
            return False
        wrappers = [wrapper for wrapper in wrappers_of(self.model) if wrapper not in self._wrappers]
        for wrapper in wrappers:
            self._wrappers.add(wrapper)
            self._handles += self._watch(wrapper)
        if in_place := WatchedCompiledCall.is_needed(self.model):
            hooks = Hook(self.model, self._before_compiled), Hook(self.model, self._after)
            self._handles.append(WatchedCompiledCall(self.model, *hooks))
        return bool(wrappers) or in_place

    def output_at(self, edge: Edge) -> Output | None:
        label = edge.node.metadata.get(self._key)
        if label is None and edge.node.name() == DDP_SINK:
            return self._output_behind_sink(edge)
        if label is None and edge.node.name() == CHECKPOINT and self._replayable:
            call = Call.from_checkpoint(edge.node, self.model, self.devices)
            label = self._label(edge.node)
            for slot in range(len(edge.node._input_metadata)):
                label.outputs[slot] = Output(call, slot, Edge(edge.node, slot).shape)
        return None if label is None else label.outputs.get(edge.slot)

    def loss_at(self, edge: Edge) -> LossCall | None:
        label = edge.node.metadata.get(self._key)
        return None if label is None else label.loss

    def end_step(self) -> None:
        """Let go of the step's batches, even if the user keeps its graph."""
        while self._labels:
            if (label := self._labels.pop()()) is not None:
                label.outputs, label.loss = {}, None
        self._open = None
        if not self._saw_model and self._replayable and not self._part_handles:
            self._watch_parts()
        self._saw_model = False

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
        if eager_module(self.model) is self.model:
            for part in list(self.model.modules())[1:]:
                self._part_handles += self._watch(part)

    def _has_lazy_modules(self) -> bool:
        return any(map(nn.parameter.is_lazy, (*self.model.parameters(), *self.model.buffers())))

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module is self.model and torch.is_grad_enabled():
            _remove(self._part_handles)
        if module is self.model or module in self._wrappers:
            self._before_compiled(module, args, kwargs)
        elif self._open is None:
            self._open_call(module, args, kwargs)

    def _before_compiled(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        # The hooks on the parts stay: taking them away would make the model compile again.
        self._saw_model |= torch.is_grad_enabled()
        self.calls += self._open is None and not in_backward_pass()
        self._open_call(module, args, kwargs)

    def _open_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        call = None
        if torch.is_grad_enabled() and not in_backward_pass():
            with self.meter(SAMPLES if self.armed else FIXED):
                call = self._start_call(module, (args, kwargs))
        self._open = module, call

    def _start_call(self, module: nn.Module, arguments: Any) -> Call | None:
        try:
            if self.armed:
                self.devices = self.find_devices()
            self._lazy = self._lazy and self._has_lazy_modules()
            eager = eager_module(module)
            foreseen = self.armed and not self._lazy
            call = Call(eager, eager, arguments, self.devices, foreseen=foreseen)
        except Exception:
            # Say, inputs under vmap. Without a label the call counts as part of the loss code.
            return None
        call.draws_differently = self._lazy
        return call

    def _after(self, module: nn.Module, _args: Any, result: Any) -> None:
        if self._open is None or self._open[0] is not module:
            return
        call, self._open = self._open[1], None
        if call is None:
            return
        passed_through = {edge.node for edge in call.edges if edge is not None}
        for index, tensor in enumerate(tensors_in(result)):
            if tensor.grad_fn is None or tensor.is_nested:
                continue
            edge = output_edge(anchor(tensor))
            if edge.node not in passed_through:
                output = Output(call, index, tuple(tensor.shape))
                self._label(edge.node).outputs.setdefault(edge.slot, output)

    def _after_loss(self, module: nn.Module, args: Any, kwargs: Any, value: Any) -> None:
        if not self.armed and type(module).__module__ == nn.modules.loss.__name__:
            return  # should the step be wanted after all, PyTorch's own losses show in the graph
        if isinstance(value, Tensor) and value.grad_fn is not None and not in_backward_pass():
            dtypes = autocast_dtypes(self.devices)
            loss = LossCall(module, (args, kwargs), value.detach().clone(), dtypes)
            self._label(value.grad_fn).loss = loss

    def _label(self, node: Node) -> Label:
        label = node.metadata.setdefault(self._key, Label())
        self._labels.add(weakref.ref(label, self._labels.discard))
        return label
