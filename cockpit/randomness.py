"""The state of random generators. A global one is never written while another thread may draw."""

import copy
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cockpit.threads import other_threads, patched

if TYPE_CHECKING:  # A sink's process does without torch.
    import torch

GLOBAL_GENERATORS: dict[Any, Any] = {
    random: vars(random)["_inst"],
    np.random: np.random.mtrand._rand,
}
"""By module, the generator whose methods its functions are."""


class RandomState:
    """The generators of PyTorch on the given devices and, unless left out, of Python and NumPy."""

    def __init__(self, devices: "Iterable[torch.device]", *, torch_only: bool = False) -> None:
        import torch

        self.cpu = torch.get_rng_state()
        self.accelerators = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type not in ("cpu", "meta")
        }
        self.python: Any = None if torch_only else random.getstate()
        self.numpy: Any = None if torch_only else np.random.get_state(legacy=False)

    def matches(self, other: "RandomState") -> bool:
        """Whether PyTorch drew nothing between the two."""
        return self.cpu.equal(other.cpu) and all(
            state.equal(other.accelerators[device]) for device, state in self.accelerators.items()
        )

    def restore(self) -> None:
        import torch

        torch.set_rng_state(self.cpu)
        for device, state in self.accelerators.items():
            # Setting even the same state makes cuDNN's recurrent layers draw a new seed.
            if not state.equal(torch.get_device_module(device).get_rng_state(device)):
                torch.get_device_module(device).set_rng_state(state, device)
        self.restore_others()

    def restore_others(self) -> None:
        """Those of Python and NumPy."""
        if self.python is not None:
            random.setstate(self.python)
            np.random.set_state(self.numpy)

    def generator_like(self, module: Any) -> Any:
        """A new generator for `random` or `np.random`, in this state or else in its present one."""
        own = copy.deepcopy(GLOBAL_GENERATORS[module])
        if self.python is not None:
            own.setstate(self.python) if module is random else own.set_state(self.numpy)
        return own


def _current_accelerator() -> "list[torch.device]":
    import torch

    return (
        [torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_initialized() else []
    )


@cache
def _functions_of(module: Any) -> list[str]:
    owners = {name: getattr(value, "__self__", None) for name, value in vars(module).items()}
    names = [name for name, owner in owners.items() if owner is GLOBAL_GENERATORS[module]]
    return list({*names, "seed", *(("get_state", "set_state") if module is np.random else ())})


@contextmanager
def _redirected(generator_for: Callable[[Any], Any]) -> Iterator[None]:
    """On this thread, the functions of `random` and `np.random` use other generators."""

    def draw(module: Any, name: str, _original: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(generator_for(module), name)(*args, **kwargs)

    with ExitStack() as stack:
        for module in GLOBAL_GENERATORS:
            for name in _functions_of(module):
                stack.enter_context(patched(module, name, partial(draw, module, name)))
        yield


@contextmanager
def randomness_kept(
    devices: "Iterable[torch.device] | None" = None, start: RandomState | None = None
) -> Iterator[Callable[[Any], Any]]:
    """Whatever is drawn inside, training continues with the numbers it would have had.

    Beside other threads, that holds for PyTorch's generators only inside a sandbox or
    `draws_apart`.

    Args:
        devices: By default the present accelerator.
        start: The state that Python's and NumPy's generators have inside.

    Yields:
        A function that gives the generator behind `random` or `np.random`.
    """
    before = RandomState(devices if devices is not None else _current_accelerator())
    if other_threads():
        with _redirected(own := cache((start or before).generator_like)):
            yield own
        return
    try:
        if start is not None:
            start.restore_others()
        yield GLOBAL_GENERATORS.__getitem__
    finally:
        before.restore()
