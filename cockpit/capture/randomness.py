"""Save and restore every global source of randomness."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch


class RandomState:
    """The generators of PyTorch on the given devices and, unless left out, of Python and NumPy."""

    def __init__(self, devices: Iterable[torch.device], *, torch_only: bool = False) -> None:
        self.cpu = torch.get_rng_state()
        self.accelerators = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type not in ("cpu", "meta")
        }
        self._others = None if torch_only else (random.getstate(), np.random.get_state())

    def matches(self, other: "RandomState") -> bool:
        """Whether PyTorch drew nothing between the two."""
        return torch.equal(self.cpu, other.cpu) and all(
            torch.equal(state, other.accelerators[device])
            for device, state in self.accelerators.items()
        )

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        for device, state in self.accelerators.items():
            torch.get_device_module(device).set_rng_state(state, device)
        if self._others is not None:
            random.setstate(self._others[0])
            np.random.set_state(self._others[1])


@contextmanager
def randomness_kept(devices: Iterable[torch.device]) -> Iterator[None]:
    """Whatever is drawn inside, training continues with the numbers it would have had."""
    before = RandomState(devices)
    try:
        yield
    finally:
        before.restore()


def seed_globally(devices: Iterable[torch.device], seed: int) -> None:
    """Unlike `torch.manual_seed`, this touches only generators that `randomness_kept` restores."""
    torch.set_rng_state(torch.Generator().manual_seed(seed).get_state())
    for device in devices:
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)


_OWN_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


class OwnGenerators:
    """The states of the generator objects among some values."""

    def __init__(self, values: Iterable[Any]) -> None:
        found = {id(v): v for v in values if issubclass(type(v), _OWN_GENERATORS)}.values()
        self._accessors = [_accessors(g) for g in found if not isinstance(g, random.SystemRandom)]
        self._states = [get() for get, _ in self._accessors]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        with ExitStack() as stack:
            for (get, put), state in zip(self._accessors, self._states, strict=True):
                stack.callback(put, get())
                put(state)
            yield
