"""Which parameters are tracked, where they started, and which part of them this rank holds."""

import math
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from cockpit.capture.fsdp import is_flattened, is_spread, shards_by_form
from cockpit.capture.wrappers import Modules, unwrap
from cockpit.vectors import Vector, local, sample, sample_size


def local_part(tensor: Any) -> Tensor:
    return local(tensor).detach()


def part_count(tensor: Any) -> int:
    """Into how many different parts a tensor is cut."""
    if not is_spread(tensor):
        return 1
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())


def lasting_parameters(model: nn.Module, every_name: bool = False) -> dict[str, nn.Parameter]:
    """`named_parameters`, with the shard wherever FSDP2 shows the whole for the time of a pass."""
    shards = shards_by_form(model)
    named = model.named_parameters(remove_duplicate=not every_name)
    return {name: shards.get(parameter, parameter) for name, parameter in named}


Selector = str | nn.Module | Tensor
_KEPT_ON_THE_DEVICE = 2**22


def _is_start_of(parameter: Tensor, start: Tensor) -> bool:
    values = local_part(parameter)
    return start.shape in (values.shape, (sample_size(values.numel()),))


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


class TrackedParameters:
    """The selected parameters that are trainable. Unfreezing or replacing one changes the set."""

    def __init__(
        self, model: nn.Module, selection: Selector | Iterable[Selector] | None, keep_initial: bool
    ) -> None:
        self._model = unwrap(model)
        single = isinstance(selection, (str, nn.Module, Tensor))
        self._selectors: list[Any] | None = (
            None if selection is None else [selection] if single else list(selection)  # type: ignore[arg-type]
        )
        self._keep_initial = keep_initial
        self._initial: dict[str, tuple[Tensor | None, Tensor]] = {}
        self.has_changed = True
        # False after resuming a log without the state that goes with it.
        self.from_the_start = True
        self.by_name: dict[str, nn.Parameter] = {}
        # Those of the whole model, selected or not.
        self.trainable: dict[nn.Parameter, str] = {}
        self.covers_model, self.sharded = True, False
        self._check_selectors()
        self._select()
        self._weight_slots: list[dict[str, Any]] = []
        self._part_slots: list[dict[str, Any]] = []
        self._seen: object = None

    def refresh(self) -> bool:
        """Follow the model. Returns whether the set may have changed since the last call."""
        if self._seen == self._contents():
            return False
        self._select()
        self.has_changed = True
        modules = list(self._model.modules())
        self._weight_slots = [module._parameters for module in modules]
        self._part_slots = [module._modules for module in modules]
        self._seen = self._contents()
        return True

    def _contents(self) -> object:
        """It runs at every step, so it does without the names."""
        weights = [weight for slot in self._weight_slots for weight in slot.values()]
        parts = [part for slot in self._part_slots for part in slot.values()]
        trainable = [weight is not None and weight.requires_grad for weight in weights]
        return [*map(id, weights), *map(type, weights), *map(id, parts), *trainable]

    def _select(self) -> None:
        named = lasting_parameters(self._model)
        self.sharded = any(map(is_spread, named.values())) or is_flattened(self._model)
        trainable = {name: p for name, p in named.items() if p.requires_grad}
        self.trainable = {p: name for name, p in trainable.items() if not nn.parameter.is_lazy(p)}
        self.by_name = {name: p for p, name in self.trainable.items()}
        if self._selectors is not None:
            chosen = {i for selector in self._selectors for i in self._ids(selector)}
            self.by_name = {name: p for name, p in self.by_name.items() if id(p) in chosen}
        self.covers_model = len(self.by_name) == len(trainable)

    def remember_initial(self, fits: Callable[[int], bool]) -> None:
        """Copy each parameter that is met for the first time, to the host if they are large.

        Unless so many bytes `fits` there, a fixed `sample` of each one's elements is kept.
        """
        self.has_changed = False
        tracked = self.by_name if self._keep_initial else {}
        total = sum(local_part(parameter).nbytes for parameter in tracked.values())
        is_whole = fits(total)
        for name, parameter in tracked.items():
            owner, start = self._initial.get(name, (None, None))
            is_another = owner is not None and owner is not parameter
            if is_new := start is None or is_another or not _is_start_of(parameter, start):
                start = local_part(parameter)
            assert start is not None
            if not is_whole and start.numel() > sample_size(start.numel()):
                start = sample(start)
            home = parameter.device if total <= _KEPT_ON_THE_DEVICE else "cpu"
            self._initial[name] = parameter, start.to(home, copy=is_new)

    def initial_weights(self) -> tuple[Vector, bool]:
        names = self.by_name if self._keep_initial else ()
        return Vector(self._initial[name][1] for name in names), self.from_the_start

    def describe(self) -> list[dict[str, Any]]:
        """As the log's header lists them."""
        return [{"name": name, "shape": list(p.shape)} for name, p in self.by_name.items()]

    def state_dict(self) -> dict[str, Tensor]:
        return {name: start for name, (_, start) in self._initial.items()}

    def load_state_dict(self, initial: Mapping[str, Tensor]) -> None:
        known = lasting_parameters(self._model)
        # Version 1 of the state has the names that DataParallel gives, and of `Modules` the first.
        first = f"{next(iter(self._model._modules))}." if isinstance(self._model, Modules) else ""
        initial = {
            name if name in known else first + name.removeprefix("module."): start
            for name, start in initial.items()
        }
        for name, start in initial.items():
            if name not in known or not (
                nn.parameter.is_lazy(known[name]) or _is_start_of(known[name], start)
            ):
                raise ValueError(
                    f"this state is of another model: it has {name} of shape {list(start.shape)}"
                )
        self._initial, self._seen = {name: (None, start) for name, start in initial.items()}, None
        self.has_changed = True

    def _ids(self, selector: Any) -> set[int]:
        if isinstance(selector, str):
            named = lasting_parameters(self._model, every_name=True).items()
            return {id(parameter) for name, parameter in named if _matches(name, selector)}
        if isinstance(selector, nn.Module):
            shown = dict(self._model.named_parameters())
            lasting = {id(shown[name]): p for name, p in lasting_parameters(self._model).items()}
            return {id(lasting.get(id(p), p)) for p in selector.parameters()}
        if isinstance(selector, Tensor):
            return {id(selector)}
        raise TypeError(f"parameters= takes name patterns and submodules, got {selector!r}")

    def _check_selectors(self) -> None:
        named = lasting_parameters(self._model)
        if not named:
            raise ValueError("the model has no parameters")
        if self._selectors == []:
            raise ValueError("parameters= is empty; leave it out to track the whole model")
        for selector in self._selectors or ():
            if self._ids(selector).isdisjoint(map(id, named.values())):
                what = repr(selector) if isinstance(selector, str) else type(selector).__name__
                names = ", ".join([*named][:8]) + (", ..." if len(named) > 8 else "")
                raise ValueError(f"parameters={what} matches none of the model's: {names}")
