"""Which model and which optimizers a backward pass is about."""

import gc
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from cockpit.capture.fsdp import is_spread
from cockpit.capture.graph import CHECKPOINT, LEAF
from cockpit.capture.parameters import lasting_parameters
from cockpit.capture.wrappers import Modules, optimizers_in, parameters_of, unwrap

_WIDEST = 4
HIDDEN = object()
"""Among the weights of a graph, it stands for those inside a reentrant checkpoint."""


def weights_below(roots: Sequence[Any], widest: int | None = None) -> Iterator[Any]:
    """The parameters that get a gradient, those nearest to the loss first.

    Args:
        widest: Follow only so many operands of an operation.
    """
    tops = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
    pending = deque[Any](filter(None, tops))
    seen = set(pending)
    while pending:
        node = pending.popleft()
        if (name := node.name()) == LEAF and isinstance(node.variable, nn.Parameter):
            yield node.variable
        elif name == CHECKPOINT:
            yield HIDDEN
        for operand, _ in node.next_functions[:widest]:
            if operand is not None and operand not in seen:
                seen.add(operand)
                pending.append(operand)


def a_last_weight(roots: Sequence[Any]) -> Any:
    """One of the last layer, or None. A loss may join the hundreds of calls of an episode."""
    return next(chain(weights_below(roots, _WIDEST), weights_below(roots)), None)


def _instances_of(*kinds: type) -> list[Any]:
    """There are millions of objects, so no line of Python runs for each."""
    objects = gc.get_objects()
    return list(compress(objects, map(issubclass, map(type, objects), repeat(kinds))))


class Trainee(NamedTuple):
    """A model with a loss of its own.

    Attributes:
        selection: Its parameters, where it cannot be told apart from another model by modules.
    """

    name: str
    model: nn.Module
    optimizers: list[Optimizer]
    selection: list[Tensor] | None


class Census:
    """The modules and optimizers of the process. No hook is needed to find them, so none slows a
    module's call or shows to the compiler."""

    def __init__(self) -> None:
        gc.collect()  # What the program has dropped must not pass for a part of it.
        found = _instances_of(nn.Module, Optimizer)
        # Another thread may be in the middle of making one.
        modules = [m for m in found if isinstance(m, nn.Module) and "_modules" in vars(m)]
        made = [o for o in found if isinstance(o, Optimizer) and hasattr(o, "param_groups")]
        self._held = {o: set(parameters_of([o])) for o in optimizers_in(made)}
        self._parents: dict[nn.Module, list[tuple[nn.Module, str]]] = defaultdict(list)
        self._owners: dict[Tensor, list[nn.Module]] = defaultdict(list)
        for module in modules:
            for name, child in module._modules.items():
                if child is not None and not isinstance(module, Modules):
                    self._parents[child].append((module, name))
            is_sharded = hasattr(type(module), "_get_fsdp_state")
            for _, parameter in (
                lasting_parameters(module) if is_sharded else module._parameters
            ).items():
                if parameter is not None:
                    self._owners[parameter].append(module)

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._held)

    def optimizers_for(
        self, reached: Collection[Any], taken: Collection[Tensor]
    ) -> list[Optimizer]:
        """Those that hold some of these weights and none that is `taken`, the largest first.

        Of several for the same weights, it shows only at their steps which one is in use.
        """
        holders = [o for o, held in self._held.items() if not held.isdisjoint(reached)]
        if not holders:  # FSDP2 computes with whole copies of the shards that they hold.
            is_hidden = HIDDEN in reached
            holders = [
                o for o, held in self._held.items() if is_hidden or any(map(is_spread, held))
            ]
        chosen, held = [], set(taken)
        for optimizer in sorted(holders, key=lambda o: -sum(p.numel() for p in self._held[o])):
            if held.isdisjoint(self._held[optimizer]):
                chosen.append(optimizer)
                held |= self._held[optimizer]
        return chosen

    def trainee(self, optimizers: list[Optimizer], reached: Collection[Any]) -> Trainee | None:
        """Without optimizers, it is whatever was reached. None if no module has those weights."""
        own = set(parameters_of(optimizers)) or {p for p in reached if p is not HIDDEN}
        foreign = set[Tensor]().union(*self._held.values()) - own
        weights = cache(lambda module: set(lasting_parameters(module).values()))
        # In the order of the optimizers' groups, which is the same on every rank.
        ordered = list(parameters_of(optimizers)) or [p for p in reached if p in own]
        candidates = self._with_ancestors(m for p in ordered for m in self._owners.get(p, ()))
        apart = [module for module in candidates if foreign.isdisjoint(weights(module))]
        left, parts = own.copy(), list[nn.Module]()

        def merit(module: nn.Module) -> tuple[int, ...]:
            """The outermost that has no layers which this loss has nothing to do with."""
            strays = (p for p in weights(module) - own if p.requires_grad and p not in reached)
            is_called = type(module).forward is not nn.Module.forward
            size = len(list(module.modules()))
            return len(left & weights(module)), -len(list(strays)), is_called, size

        for choices in (apart, candidates):
            while choices := [module for module in choices if left & weights(module)]:
                best = max(choices, key=merit)
                parts = [part for part in parts if part not in set(best.modules())] + [best]
                left -= weights(best)
        if not parts:
            return None
        parts.sort(key=lambda part: next(i for i, p in enumerate(ordered) if p in weights(part)))
        names = list(map(self._name, parts))
        model = parts[0] if len(parts) == 1 else Modules(zip(names, parts, strict=True))
        is_shared = not foreign.isdisjoint(weights(model))
        selection = [p for p in ordered if p in weights(model)] if is_shared else None
        return Trainee("+".join(names[:3]), model, optimizers, selection)

    def _with_ancestors(self, modules: Iterable[nn.Module]) -> list[nn.Module]:
        found = dict.fromkeys(modules)
        for module in (pending := list(found)):
            new = [parent for parent, _ in self._parents.get(module, ()) if parent not in found]
            found |= dict.fromkeys(new)
            pending += new
        return list(found)

    def _name(self, module: nn.Module) -> str:
        """The script's own, if it has one."""
        variables = vars(sys.modules["__main__"]).items()
        names = [name for name, value in variables if value is module or value is unwrap(module)]
        for parent, name in self._parents.get(module, ()):
            names.append(f"{self._name(parent)}_{name}" if name.isdecimal() else name)
        usable = (name for name in names if name.isidentifier() and not name.startswith("_"))
        return next(usable, type(unwrap(module)).__name__)
