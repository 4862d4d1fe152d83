"""Layers that differ by mode, and the passes that are not for training."""

from collections import Counter
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from cockpit.capture.calls import Call
from cockpit.capture.wrappers import module_names
from cockpit.checks.monitor.guard import Guard
from cockpit.checks.monitor.rows import Rows
from cockpit.checks.monitor.step_graph import TrainingCalls
from cockpit.checks.rerun import ModuleStack, rerun
from cockpit.errors import Skip
from cockpit.internals import NormBase
from cockpit.randomness import RandomState

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
_MOST_RERUNS = 6

# By name, "dropout" or "batch_norm".
Layers = dict[str, str]


def _kind(module: nn.Module) -> str | None:
    if isinstance(module, NormBase):
        return "batch_norm" if module.track_running_stats else None
    rate, name = None, type(module).__name__
    if isinstance(module, nn.MultiheadAttention):
        rate = module.dropout
    elif isinstance(module, nn.RNNBase):
        rate = module.dropout if module.num_layers > 1 else 0
    elif "Drop" in name or name == "StochasticDepth":
        rate = getattr(module, "p", getattr(module, "drop_prob", None))
    return "dropout" if isinstance(rate, (int, float)) and rate > 0 else None


class _SeeDropout(TorchFunctionMode):
    def __init__(self, stack: list[str]) -> None:
        super().__init__()
        self._stack = stack
        self.training: dict[str, bool] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS and kwargs.get("p") and self._stack:
            self.training[self._stack[-1]] = bool(kwargs.get("training"))
        # It has no flag, so a rate above zero is all that turns it on.
        is_attention = func is F.scaled_dot_product_attention and self._stack
        if is_attention and kwargs.get("dropout_p", args[4] if len(args) > 4 else 0):
            self.training[self._stack[-1]] = True
        return func(*args, **kwargs)


class Modes:
    """Flags are read at inspections. A rerun says which layers run, and finds `F.dropout`."""

    def __init__(self, model: nn.Module, guard: Guard, may_rerun: bool) -> None:
        self._model, self._guard = model, guard
        self._reruns = _MOST_RERUNS if may_rerun else 0
        self._below: dict[nn.Module, list[tuple[nn.Module, str, str]]] = {}
        # The calls of an inspected step that ran with layers in eval mode.
        self.in_eval: dict[Call, Layers] = WeakKeyDictionary()  # type: ignore[assignment]
        self._confirmed: dict[Any, Layers] = {}

    def refresh(self) -> None:
        self._below = {}

    def read(self, root: nn.Module, training: bool) -> Layers:
        """The layers of a module that are in the given mode."""
        if root not in self._below:
            names = module_names(self._model, type(self._model).__name__)
            kinds = ((module, _kind(module)) for module in root.modules())
            self._below[root] = [(m, names.get(m, ""), kind) for m, kind in kinds if kind]
        return {name: kind for m, name, kind in self._below[root] if m.training == training}

    def note_training_call(self, call: Call) -> None:
        layers = self.read(call.module, training=False)
        trainable = {p for p in self._model.parameters() if p.requires_grad} if layers else set()
        if not call.module.training or (layers and self.not_frozen(layers, trainable)):
            self.in_eval[call] = layers
            self.prepare(call, layers, training=False)

    def prepare(self, call: Call, layers: Layers, training: bool) -> None:
        """Keep the modes for `confirm`, since the user may switch them before that."""
        if self._reruns and (call.module, training, *layers) not in self._confirmed:
            with suppress(Skip):
                call.preserve()

    def confirm(self, call: Call, layers: Layers, training: bool) -> Layers:
        key = (call.module, training, *layers)
        if key not in self._confirmed and call.state is not None and self._reruns:
            self._reruns -= 1
            self._confirmed[key] = layers  # which stands if the rerun fails
            if (in_use := self._guard("rerun", self._in_use, call, layers, training)) is not None:
                self._confirmed[key] = in_use
        return self._confirmed.get(key, layers)

    def _in_use(self, call: Call, layers: Layers, training: bool) -> Layers:
        stack = ModuleStack()
        with rerun(self._model, call) as again, _SeeDropout(stack.running) as seen:
            again.call(stack)
        root = type(self._model).__name__
        ran = {name or root for name in stack.ran}
        functional = {
            name or root: "dropout" for name, on in seen.training.items() if on == training
        }
        return {name: kind for name, kind in layers.items() if name in ran} | functional

    def not_frozen(self, layers: Layers, trained: set[Any]) -> Layers:
        """Without those in a part that is not trained, where eval mode is meant."""
        names = module_names(self._model, type(self._model).__name__)
        modules = {name: module for module, name in names.items()}
        # A layer without weights goes with the last one before it, or else with the first.
        owners = [
            m for m in modules.values() if next(m.parameters(recurse=False), None) is not None
        ]
        owner, has_weights, kept = next(iter(owners), None), set(owners), {}
        for name, module in modules.items():
            if module in has_weights:
                owner = module
            if name in layers:
                judged = list(module.parameters())
                if not judged and owner is not None:
                    parent = modules.get(name.rpartition(".")[0], self._model)
                    siblings = list(parent.parameters())
                    parent_is_frozen = siblings and trained.isdisjoint(siblings)
                    judged = [] if parent_is_frozen else list(owner.parameters(recurse=False))
                if not trained.isdisjoint(judged):
                    kept[name] = layers[name]
        return kept


# Of one kind. More of the same would tell nothing new.
_MOST_RECORDS = 8


class Evaluations:
    """Gathers the passes between two training steps.

    Those under `no_grad` that the user did not name may be part of training, as for pseudo-labels,
    so their record says how they are spaced.
    """

    def __init__(self, calls: TrainingCalls, modes: Modes, rows: Rows) -> None:
        self.named: tuple[int, str] | None = None
        self._calls, self._modes, self._rows = calls, modes, rows
        self.pending: dict[tuple[int, str] | None, tuple[Call, Layers] | None] = {}
        self._last_unnamed = -1
        self._written: Counter[Any] = Counter()

    def before(self, call: Call) -> None:
        if self.named is None and call.module is not self._calls.model:
            return  # a frozen part of a training pass
        if self.named is not None and self._calls.takes_batches(call):
            self._rows.held_out(*self.named, call)
        layers = self._modes.read(call.module, training=True)
        if self.named is None and not layers:
            self.pending[None] = None  # one sound pass speaks for the stretch
        elif self.named not in self.pending or (
            layers and self.named and not self.pending[self.named]
        ):
            self.pending[self.named] = (call, layers) if layers else None
            if layers and self.named is not None:
                self._modes.prepare(call, layers, training=True)

    def after(self, call: Call) -> None:
        """Random numbers drawn without a live layer may be `F.dropout` with its default."""
        if self.named is None or self.pending.get(self.named, ()) is not None:
            return
        if not call.random.matches(RandomState(call.random.accelerators, torch_only=True)):
            self._modes.prepare(call, {}, training=True)
            self.pending[self.named] = call, {}

    def take(self, step: int, scored: bool) -> list[tuple[int, dict[str, Any]]]:
        """`scored` says that a held-out metric was logged after them."""
        live, self.pending, records = self.pending, {}, []
        for named, found in live.items():
            at, phase = named or (step, "unnamed")
            gap = None
            if named is None:
                gap, self._last_unnamed = step - self._last_unnamed, step
                if gap <= 1 and not scored:
                    continue
            layers = {} if found is None else self._modes.confirm(*found, training=True)
            kind = phase, scored, *layers
            self._written[kind] += 1
            if self._written[kind] <= _MOST_RECORDS:
                record = {"live": layers, "scored": scored, "gap": gap}
                records.append((at, {f"evaluation_{phase}": record}))
        return records
