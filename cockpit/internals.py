"""The private names of PyTorch that Cockpit uses, and the feature that goes with each."""

import warnings
from enum import Enum
from functools import cache, reduce
from pkgutil import resolve_name
from typing import Any

import torch

from cockpit.errors import CockpitWarning, Skip


class Feature(Enum):
    """By what is lost without it."""

    STEPS = "sees no step, and logs only what it is given"
    REPLAYS = "has no per-sample quantities and no curvature, and runs no experiment"
    SAVED_TENSORS = "has no per-sample quantities and no curvature, and diagnoses less"
    LAYER_KINDS = "does not tell convolutions, normalisation and dropout from other layers"
    CLIPPING = "does not see gradients being clipped by their norm"
    LOSSES = "slices no large cross-entropy, and reads no loss of an evaluation"
    LOSS_SCALE = "waits for the device to learn a GradScaler's scale"
    COMPILED_BACKWARD = "may make a compiled function that calls `backward` compile again"
    SCRIPTING = "has to be closed before `torch.jit.script` is called on the model"
    RANKS = "measures each rank alone"


# Those that begin with `Node` are attributes of a graph's nodes, and likewise for `GradScaler`.
NAMES = {
    Feature.STEPS: (
        "torch.autograd._engine_run_backward",
        "torch._C._current_graph_task_id",
        "torch._C._has_storage",
        "torch._C._autograd._get_sequence_nr",
        "torch.Tensor._backward_hooks",
        "torch.Tensor._post_accumulate_grad_hooks",
        "torch.Tensor._base",
        "torch.Tensor._version",
        "torch._foreach_norm",
        "torch._foreach_mul",
        "Node._input_metadata",
        "Node._sequence_nr",
    ),
    Feature.REPLAYS: (
        "torch.utils._python_dispatch.TorchDispatchMode",
        "torch.utils._python_dispatch._disable_current_modes",
        "torch.utils._pytree.tree_map_only",
        "torch.utils.data.dataloader._BaseDataLoaderIter",
        "torch._library.custom_ops.OPDEFS",
        "torch._ops.OpOverload",
        "torch._C._disabled_torch_function_impl",
        "torch._safe_softmax",
        "torch._foreach_mul_",
        "torch._foreach_div_",
        "torch._foreach_addcmul_",
        "torch.nn.Module._call_impl",
        "torch.nn.modules.module._global_forward_hooks",
        "torch.nn.modules.module._global_forward_pre_hooks",
        "torch.nn.modules.module._global_backward_hooks",
        "torch.nn.modules.module._global_backward_pre_hooks",
    ),
    Feature.SAVED_TENSORS: ("torch._C._autograd.SavedTensor.unpack_hook",),
    Feature.LAYER_KINDS: (
        "torch.nn.modules.batchnorm._BatchNorm",
        "torch.nn.modules.batchnorm._NormBase",
        "torch.nn.modules.conv._ConvNd",
        "torch.nn.modules.dropout._DropoutNd",
    ),
    Feature.CLIPPING: ("torch.nn.utils.clip_grad._clip_grads_with_norm_",),
    Feature.LOSSES: ("torch._C._nn.cross_entropy_loss", "torch._C._nn.nll_loss_nd"),
    Feature.LOSS_SCALE: ("GradScaler._scale",),
    Feature.COMPILED_BACKWARD: ("torch._disable_dynamo",),
    Feature.SCRIPTING: ("torch.jit._recursive.create_script_module",),
    Feature.RANKS: ("torch.distributed.distributed_c10d._get_default_store",),
}
_RESTS_ON = {Feature.REPLAYS: (Feature.STEPS, Feature.SAVED_TENSORS)}
_warned: set[Feature] = set()


class Absent:
    """Stands for a name that is gone. Nothing is an instance of it, and it may be subclassed."""


@cache
def _a_node() -> Any:
    with torch.inference_mode(False), torch.enable_grad():
        return torch.zeros((), device="cpu", requires_grad=True).neg().grad_fn


@cache
def internal(name: str) -> Any:
    """What one of the `NAMES` stands for, or `Absent`."""
    root, *path = name.split(".")
    owners: dict[str, Any] = {"Node": _a_node, "GradScaler": lambda: torch.amp.GradScaler("cpu")}
    try:
        return reduce(getattr, path, owners[root]()) if root in owners else resolve_name(name)
    except (AttributeError, ImportError):
        return Absent


def _missing(feature: Feature) -> list[str]:
    if feature is Feature.RANKS and not torch.distributed.is_available():
        return []  # There is only one.
    return [name for name in NAMES[feature] if internal(name) is Absent]


@cache
def has(feature: Feature) -> bool:
    return not _missing(feature) and all(map(has, _RESTS_ON.get(feature, ())))


def _reason(feature: Feature) -> str:
    cause = next(f for f in (feature, *_RESTS_ON.get(feature, ())) if _missing(f))
    return f"torch {torch.__version__} has no {_missing(cause)[0]}, so Cockpit {cause.value}"


def lack_of(feature: Feature) -> Skip | None:
    """Why what needs the feature is left out. It brings no warning beside that of `warn_once`."""
    return None if has(feature) else Skip(_reason(feature), expected=True)


def warn_once() -> None:
    for feature in Feature:
        if feature not in _warned and _missing(feature):
            _warned.add(feature)
            advice = "Upgrade Cockpit, or use a release of torch that it was tested with."
            warnings.warn(f"{_reason(feature)}. {advice}", CockpitWarning, stacklevel=2)


TorchDispatchMode: Any = internal("torch.utils._python_dispatch.TorchDispatchMode")
DataLoaderIterator: Any = internal("torch.utils.data.dataloader._BaseDataLoaderIter")
BatchNorm: Any = internal("torch.nn.modules.batchnorm._BatchNorm")
NormBase: Any = internal("torch.nn.modules.batchnorm._NormBase")
Convolution: Any = internal("torch.nn.modules.conv._ConvNd")
Dropout: Any = internal("torch.nn.modules.dropout._DropoutNd")
