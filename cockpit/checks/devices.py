"""On which devices tensors lie."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from cockpit.capture.trees import named_tensors
from cockpit.capture.wrappers import module_names


class Placed(NamedTuple):
    """`role` is "parameter", "buffer", "attribute", "unregistered", "batch" or "optimizer"."""

    role: str
    name: str
    device: torch.device


def model_tensors(model: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    """With role and name. Those that `model.to(device)` passes over are among them."""
    registered = set(model.modules())
    for module, prefix in module_names(model).items():
        plain = {k: v for k, v in vars(module).items() if k not in ("_parameters", "_buffers")}
        for role, tensors in {
            "parameter": module.named_parameters(prefix, recurse=False),
            "buffer": module.named_buffers(prefix, recurse=False),
            "attribute": named_tensors(plain, prefix, depth=2),
        }.items():
            for name, tensor in tensors:
                yield role if module in registered else "unregistered", name, tensor


def census(found: Iterable[tuple[str, str, Tensor]]) -> tuple[list[Placed], torch.device | None]:
    """Each tensor once, but for scalars on the CPU, and the device of most of the parameters."""
    placed: dict[int, Placed] = {}
    sizes: dict[torch.device, int] = {}
    for role, name, tensor in found:
        if is_lazy(tensor) or tensor.ndim or not tensor.is_cpu:
            placed.setdefault(id(tensor), Placed(role, name, tensor.device))
            weight = 0 if role != "parameter" else 1 if is_lazy(tensor) else tensor.numel()
            sizes[tensor.device] = sizes.get(tensor.device, 0) + weight
    home = max(sizes, key=sizes.__getitem__, default=None)
    return list(placed.values()), home
