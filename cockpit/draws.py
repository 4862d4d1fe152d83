"""Give PyTorch's random operators generators of their own, on one thread."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cockpit import limits
from cockpit.errors import Skip
from cockpit.internals import TorchDispatchMode
from cockpit.randomness import RandomState
from cockpit.threads import other_threads, patched, replaced

_CPU = torch.device("cpu")
_DEFAULT: Any = torch.default_generator


def _tensors(args: Sequence[Any]) -> list[Tensor]:
    return list(filter(torch.is_tensor, args))


def _argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


@cache
def _with_generator(operator: Any) -> Any:
    """The overload that differs only in taking a generator, or None."""
    wanted, packet = {*_argument_names(operator), "generator"}, operator.overloadpacket
    overloads = (operator, *(getattr(packet, name) for name in packet.overloads()))
    return next((o for o in overloads if set(_argument_names(o)) == wanted), None)


class Draws(TorchDispatchMode):
    """Inside `active()`, the global generators stay as they are.

    Args:
        start: The state of those that take their place.

    Attributes:
        drew: Whether a random number was drawn.
    """

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import it, and nothing is compiled in a sandbox

    def __init__(self, start: RandomState) -> None:
        super().__init__()
        self.drew, self._in_a_kernel = False, False
        self._generator = torch.Generator().set_state(start.cpu)
        self._states = {device.index or 0: state for device, state in start.accelerators.items()}

    @contextmanager
    def active(self) -> Iterator[None]:
        own = self._generator
        with ExitStack() as seeding:
            for module in (torch, torch.random):
                for name, method in (
                    ("manual_seed", own.manual_seed),
                    ("get_rng_state", own.get_state),
                    ("set_rng_state", own.set_state),
                ):
                    seeding.enter_context(patched(module, name, partial(self._instead, method)))
            with self:
                yield

    def state_of(self, device: torch.device) -> Tensor | None:
        """Of the generator that stands for an accelerator's."""
        return self._states.get(device.index or 0)

    def _instead(self, own: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A device whose kernels are written in Python means the real generator."""
        return original(*args, **kwargs) if self._in_a_kernel else own(*args, *kwargs.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        limits.check()
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if args and type(args[0]) in (int, float) and _argument_names(func)[0] == "self":
            # A number that a node has saved as a tensor arrives as a number again.
            is_alone = not _tensors(args) and str(func._schema.arguments[0].type) == "Tensor"
            args = (torch.from_numpy(np.array(args[0])), *args[1:]) if is_alone else args
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        with replaced(self, "_in_a_kernel", True):
            return self._draw(func, args, kwargs)

    def _draw(self, func: Any, args: Any, kwargs: Any) -> Any:
        given = dict(zip(_argument_names(func), args, strict=False)) | kwargs
        device = given.get("device") or next((t.device for t in _tensors(args)), _CPU)
        is_off = "dropout_p" in _argument_names(func) and not given.get("dropout_p")
        own = given.get("generator")
        is_global = own is None or own._cdata == _DEFAULT._cdata
        if is_off or not is_global or device.type == "meta":
            return func(*args, **kwargs)
        if device.type == "cpu" and (overload := _with_generator(func)) is not None:
            before = self._generator.get_state()
            result = overload(
                *args[: _argument_names(overload).index("generator")],
                **{**kwargs, "generator": self._generator},
            )
            self.drew |= not torch.equal(before, self._generator.get_state())
            return result
        if device.type == "cpu" and other_threads():
            raise Skip(f"{func} draws from the global generator, which another thread may be using")
        with self._borrowed(device):
            return func(*args, **kwargs)

    @contextmanager
    def _borrowed(self, device: torch.device) -> Iterator[None]:
        """For one operator that takes no generator, the device's own is put in our state."""
        if device.type == "cpu":
            get, put = _DEFAULT.get_state, _DEFAULT.set_state
            ours = self._generator.get_state()
        elif (default := _swappable_generator(device)) is not None:
            with self._swapped(default, device):
                yield
            return
        else:
            module = torch.get_device_module(device)
            get, put = (
                partial(f, device=device) for f in (module.get_rng_state, module.set_rng_state)
            )
            ours = self._states.get(device.index or 0, get())
        theirs = get()
        put(ours)
        try:
            yield
        finally:
            after = get()
            put(theirs)
            self.drew |= not torch.equal(ours, after)
            if device.type == "cpu":
                self._generator.set_state(after)
            else:
                self._states[device.index or 0] = after

    @contextmanager
    def _swapped(self, default: Any, device: torch.device) -> Iterator[None]:
        """To set its state, even to what it was, would make cuDNN's RNNs draw a new seed."""
        theirs = default.graphsafe_get_state()
        before = self._states.get(device.index or 0, theirs.get_state())
        ours = torch.Generator(device)
        ours.set_state(before)
        default.graphsafe_set_state(ours)
        try:
            yield
        finally:
            default.graphsafe_set_state(theirs)
            self._states[device.index or 0] = after = ours.get_state()
            self.drew |= not torch.equal(before, after)

    @contextmanager
    def rewinding(self) -> Iterator[None]:
        """What accelerators draw inside, they draw again afterwards."""
        with replaced(self, "_states", dict(self._states)):
            yield


def _swappable_generator(device: torch.device) -> Any:
    """The device's default generator, if it can take another one's state for a while."""
    module = torch.get_device_module(device)
    try:
        index = module.current_device() if device.index is None else device.index
        module.default_generators[index].graphsafe_get_state()
    except (AttributeError, IndexError, RuntimeError):
        return None
    return module.default_generators[index]


def own_generators(devices: Sequence[torch.device], seed: int) -> Draws:
    start = RandomState(devices, torch_only=True)
    start.cpu = torch.Generator().manual_seed(seed).get_state()
    start.accelerators = {
        d: torch.Generator(d).manual_seed(seed).get_state() for d in start.accelerators
    }
    return Draws(start)


def draws_apart(devices: Sequence[torch.device] = ()) -> AbstractContextManager[None]:
    """What `randomness_kept` lacks beside other threads, for code that is not Cockpit's own."""
    if not other_threads():
        return nullcontext()
    return Draws(RandomState(devices, torch_only=True)).active()
