"""What Cockpit knows of FSDP2's insides. Nothing here imports it: that takes a second."""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.capture.trees import map_tensors
from cockpit.errors import Skip
from cockpit.threads import patched

FSDP2 = "torch.distributed.fsdp._fully_shard"
# The node on a sharded module's inputs. It changes no gradient, and reduces those of the weights.
FSDP_GATE = "RegisterPostBackwardFunctionBackward"
# Keys among a module's hooks. PyTorch numbers its own from zero.
_CASTS_INPUTS, _CASTS_OUTPUTS = -1, -2


def _is_a(value: object, module: str, kind: str) -> bool:
    """Without importing the module: if nobody has, there is no such value."""
    found = getattr(sys.modules.get(module), kind, None)
    return found is not None and isinstance(value, found)


def is_spread(tensor: object) -> bool:
    return _is_a(tensor, "torch.distributed.tensor", "DTensor")


def is_fsdp(module: object) -> bool:
    return _is_a(module, "torch.distributed.fsdp", "FSDPModule")


def is_fsdps(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(FSDP2)


def is_flattened(model: nn.Module) -> bool:
    """Whether FSDP1 holds some of the parameters."""
    fsdp1 = "torch.distributed.fsdp", "FullyShardedDataParallel"
    return any(_is_a(module, *fsdp1) for module in model.modules())


def is_released(tensor: Tensor) -> bool:
    """FSDP2 frees a gathered weight under all views of it. Reading one would end the process."""
    if type(tensor) not in (Tensor, nn.Parameter) or not torch._C._has_storage(tensor):
        return False
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def without_collectives() -> AbstractContextManager[None]:
    """An operation on a DTensor may gather it over the program's group, out of turn."""
    dispatch = sys.modules.get("torch.distributed.tensor._dispatch")
    if not hasattr(dispatch, "redistribute_local_tensor"):
        return nullcontext()
    return patched(dispatch, "redistribute_local_tensor", _refuse)


def _refuse(*_args: Any, **_kwargs: Any) -> None:
    raise Skip("it would take the other ranks' parts of a sharded tensor")


def _groups(model: nn.Module) -> list[Any]:
    found: dict[Any, None] = {}
    for state in (module._get_fsdp_state() for module in model.modules() if is_fsdp(module)):  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None)
        found |= dict.fromkeys([state._fsdp_param_group] if groups is None else groups)
    return list(filter(None, found))


def holders(model: nn.Module) -> dict[Tensor, Any]:
    """FSDP2's record of each parameter, by the shard, which is what the optimizer has."""
    return {held.sharded_param: held for group in _groups(model) for held in group.fsdp_params}


def shards_by_form(model: nn.Module) -> dict[Tensor, Any]:
    return {form: shard for shard, held in holders(model).items() for form in forms_of(held)}


def as_computed(held: Any, values: Tensor) -> Tensor:
    """In the dtype of the parameter's mixed precision."""
    return values.to(getattr(held, "param_dtype", None) or values.dtype)


def leaf_of_holder(held: Any) -> Tensor | None:
    """The whole weight, with which the model computes. There is none before its first call."""
    return getattr(held, "_unsharded_param", None)


def forms_of(held: Any) -> list[Tensor]:
    """What a module may show as this parameter."""
    forms = (
        held.sharded_param,
        leaf_of_holder(held),
        getattr(held, "_sharded_post_forward_param", None),
    )
    return [form for form in forms if form is not None]


def reduces_gradients(model: nn.Module) -> bool:
    return all(group.reduce_grads and group.all_reduce_grads for group in _groups(model))


def loss_weights(model: nn.Module) -> set[float]:
    """By how much the groups' gradients exceed the mean over the ranks."""
    return {
        group.mesh_info.mesh.size() / factor if (factor := group.gradient_divide_factor) else 1.0
        for group in _groups(model)
        if any(held.sharded_param.requires_grad for held in group.fsdp_params)
    }


def loss_weight(model: nn.Module) -> float:
    """After `set_gradient_divide_factor(1)`, the loss that trains is the sum of the ranks'."""
    weights = loss_weights(model)
    return weights.pop() if len(weights) == 1 else 1.0


def keep_casting(module: nn.Module) -> None:
    """In a sandbox, where FSDP2's hooks do not run, cast as its mixed precision does."""
    if not is_fsdp(module):
        return
    policy = module._get_fsdp_state()._mp_policy  # type: ignore[operator]
    if policy.cast_forward_inputs and policy.param_dtype:
        module._forward_pre_hooks[_CASTS_INPUTS] = partial(_cast_inputs, policy.param_dtype)
        module._forward_pre_hooks.move_to_end(_CASTS_INPUTS, last=False)  # type: ignore[attr-defined]
        module._forward_pre_hooks_with_kwargs[_CASTS_INPUTS] = True
    if policy.output_dtype:
        module._forward_hooks[_CASTS_OUTPUTS] = partial(_cast_outputs, policy.output_dtype)


def _cast(dtype: torch.dtype, values: Any) -> Any:
    return map_tensors(values, lambda t: t.to(dtype) if t.is_floating_point() else t)


def _cast_inputs(dtype: torch.dtype, _module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast(dtype, (args, kwargs))


def _cast_outputs(dtype: torch.dtype, _module: nn.Module, _args: Any, result: Any) -> Any:
    return _cast(dtype, result)
