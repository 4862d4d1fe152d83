"""Parameters of which each rank holds a part, as under FSDP2."""

import math
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from cockpit.errors import Skip


def _is_a(value: object, module: str, kind: str) -> bool:
    """Without importing the module: if nobody has, there is no such value."""
    found = getattr(sys.modules.get(module), kind, None)
    return found is not None and isinstance(value, found)


def is_spread(tensor: object) -> bool:
    return _is_a(tensor, "torch.distributed.tensor", "DTensor")


def local_part(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_spread(tensor) else tensor.detach()


def part_count(tensor: Any) -> int:
    """Into how many different parts a tensor is cut."""
    if not is_spread(tensor):
        return 1
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())


def _groups(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if _is_a(module, "torch.distributed.fsdp", "FSDPModule"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            groups = getattr(state, "_fsdp_param_groups", None)
            yield from filter(None, [state._fsdp_param_group] if groups is None else groups)


def lasting_parameters(model: nn.Module, every_name: bool = False) -> dict[str, nn.Parameter]:
    """`named_parameters`, with the shard wherever FSDP2 shows the whole for the time of a pass."""
    shards = {
        id(getattr(held, "_unsharded_param", None)): held.sharded_param
        for group in _groups(model)
        for held in group.fsdp_params
    }
    named = model.named_parameters(remove_duplicate=not every_name)
    return {name: shards.get(id(parameter), parameter) for name, parameter in named}


def is_flattened(model: nn.Module) -> bool:
    """Whether FSDP1 holds some of the parameters."""
    fsdp1 = "torch.distributed.fsdp", "FullyShardedDataParallel"
    return any(_is_a(module, *fsdp1) for module in model.modules())


def require_reduced_gradients(model: nn.Module) -> None:
    if not all(group.reduce_grads and group.all_reduce_grads for group in _groups(model)):
        raise Skip("FSDP2 has not reduced the gradients; pass last=False while their sync is off")
