"""Find the job that a model trains in."""

import gc
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from cockpit.ranks.link import Link
from cockpit.ranks.team import Ranks

# How long the first step waits for the other ranks, in seconds.
PATIENCE = 60.0


def without_ddp(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, DistributedDataParallel) else model


def _wrapper_of(model: nn.Module) -> Any:
    """The model itself does not know that it is wrapped."""
    if isinstance(model, DistributedDataParallel):
        return model
    own = set(model.modules())
    for found in gc.get_referrers(DistributedDataParallel):
        inner = vars(found).get("_modules", {}) if type(found) is DistributedDataParallel else {}
        if "module" in inner and (found in own or model in inner["module"].modules()):
            return found
    return None


def join_job(model: nn.Module, distributed: Any) -> Ranks:
    """The ranks that share the model's batches. Nothing is sent before the first step."""
    running = dist.is_available() and dist.is_initialized()
    is_group = running and isinstance(distributed, dist.ProcessGroup)
    if not (is_group or distributed is None or isinstance(distributed, bool)):
        raise TypeError(f"distributed must be True, False or a process group, got {distributed!r}")
    if distributed and not running:
        raise ValueError("distributed=True needs torch.distributed.init_process_group() first")
    if distributed is False or not running:
        return Ranks()
    group = distributed if is_group else getattr(_wrapper_of(model), "process_group", None)
    group = group or dist.group.WORLD
    return Ranks(Link(group)) if dist.get_world_size(group) > 1 else Ranks()


def connect(ranks: Ranks, model: nn.Module) -> str | None:
    """Open the link, or go on alone and say why."""
    if ranks.link is None or ranks.link.is_open:
        return None
    join = getattr(_wrapper_of(model), "_join_config", None)
    if join is not None and join.enable:
        obstacle = "under `Join` the ranks take different numbers of steps"
    elif not ranks.link.meet("first step", PATIENCE):
        obstacle = f"not every rank entered `with cockpit(step):` within {PATIENCE:g} s"
    else:
        try:
            ranks.link.open()
        except RuntimeError as error:
            obstacle = f"gloo cannot connect the ranks ({str(error).splitlines()[0]})"
        else:
            return None
    ranks.go_alone()
    return obstacle
