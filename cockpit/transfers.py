"""Move values between an accelerator and the host, with as few waits as can be."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from cockpit.threads import replaced


class _Thread(threading.local):
    def __init__(self) -> None:
        self.unread = WeakSet["Reading"]()


_THREAD = _Thread()


def _is_away(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


class Reading:
    """Values that are wanted on the host. One wait brings all that this thread has asked for.

    Args:
        values: Tensors that nothing will write to. Whatever else is among them is passed on.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        self._values = list(values)
        self.has_arrived = not any(map(_is_away, self._values))
        if not self.has_arrived:
            _THREAD.unread.add(self)

    @property
    def values(self) -> list[Any]:
        """With each tensor on the CPU."""
        if not self.has_arrived:
            _fetch({self, *_THREAD.unread})
        return self._values

    @cached_property
    def numbers(self) -> list[Any]:
        """With each tensor as a number, or a list of them."""
        return [value.tolist() if isinstance(value, Tensor) else value for value in self.values]


def on_this_threads_behalf(hook: Callable[..., Any]) -> Callable[..., Any]:
    """For a hook that asks for readings, since autograd runs it on a thread of the device's."""
    unread = _THREAD.unread

    def run(*args: Any) -> Any:
        with replaced(_THREAD, "unread", unread):
            return hook(*args)

    return run


def _fetch(readings: Iterable[Reading]) -> set[torch.device]:
    """Returns the devices that it has waited for."""
    readings, places = list(readings), defaultdict(list)
    _THREAD.unread.clear()  # Should this fail, each is tried again by itself.
    for values in (reading._values for reading in readings):
        for index, value in enumerate(values):
            if _is_away(value):
                places[value.device].append((values, index))
    for some in places.values():
        some.sort(key=lambda place: -place[0][place[1]].itemsize)  # which keeps each aligned
        found = _in_one_copy([values[index].detach() for values, index in some])
        for (values, index), tensor in zip(some, found, strict=True):
            values[index] = tensor
    for reading in readings:
        reading.has_arrived = True
    return set(places)


def _in_one_copy(tensors: Sequence[Tensor]) -> list[Tensor]:
    by_dtype = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor.reshape(-1))
    joined = [torch.cat(parts).view(torch.uint8) for parts in by_dtype.values()]
    arrived = (joined[0] if len(joined) == 1 else torch.cat(joined)).cpu()
    # Copies, so that a small value which is kept does not keep all the others.
    runs = {
        dtype: iter(run.view(dtype).split([len(part) for part in parts]))
        for (dtype, parts), run in zip(
            by_dtype.items(), arrived.split([len(part) for part in joined]), strict=True
        )
    }
    return [next(runs[tensor.dtype]).view(tensor.shape).clone() for tensor in tensors]


def wait_for(devices: Iterable[torch.device]) -> None:
    """Until they have done what is queued. That wait brings the readings too."""
    if accelerators := [device for device in devices if device.type not in ("cpu", "meta")]:
        done = _fetch(_THREAD.unread)
        for device in accelerators:
            if device not in done:
                torch.accelerator.synchronize(device)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """On that device, without a wait if it comes from the host."""
    # MPS may read the host's memory after it has been freed.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")
