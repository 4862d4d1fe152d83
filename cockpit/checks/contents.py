"""The layers in a model, the tensors in a batch, and the values in a tensor of any kind."""

from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

Shape = tuple[int | None, ...]

_MAX_DEPTH = 6
_OPAQUE = (nn.Module, type, FunctionType, MethodType, ModuleType)


def named_tensors(
    tree: Any, path: str = "", depth: int = _MAX_DEPTH
) -> Iterator[tuple[str, Tensor]]:
    """From mappings, sequences and objects' fields, with paths such as `images[0].mask`."""
    if isinstance(tree, Tensor):
        yield path, tree
    elif depth == 0 or isinstance(tree, _OPAQUE):
        return
    elif isinstance(tree, (list, tuple)) and not hasattr(tree, "_fields"):
        for index, item in enumerate(tree):
            yield from named_tensors(item, f"{path}[{index}]", depth - 1)
    else:
        if isinstance(tree, tuple):
            tree = tree._asdict()  # type: ignore[attr-defined]
        fields = tree if isinstance(tree, Mapping) else getattr(tree, "__dict__", {})
        for key, item in fields.items():
            yield from named_tensors(item, f"{path}.{key}" if path else str(key), depth - 1)


def named_arguments(
    args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    yield from named_tensors(args[0] if len(args) == 1 else args, "input")
    yield from named_tensors(kwargs)


def all_modules(model: nn.Module) -> dict[nn.Module, str]:
    """With their names. Unlike `named_modules`, this finds layers in a plain list or dict too."""
    names = {module: name for name, module in model.named_modules()}
    pending = list(names)
    while pending:
        owner = pending.pop()
        for attribute, value in vars(owner).items():
            if attribute == "_modules" or not isinstance(value, (list, tuple, dict)):
                continue
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(item, nn.Module):
                    prefix = f"{names[owner]}.{attribute}[{key}]".lstrip(".")
                    new = {m: n for n, m in item.named_modules(prefix=prefix) if m not in names}
                    names.update(new)
                    pending += new
    return names


def shape_of(tensor: Tensor) -> Shape | None:
    """None for a lazy parameter, and in place of each ragged axis of a nested tensor."""
    if is_lazy(tensor):
        return None
    if not tensor.is_nested:
        return tuple(tensor.shape)
    parts = tensor.unbind()
    axes = zip(*(part.shape for part in parts), strict=True)
    return (len(parts), *(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes))


def has_values(tensor: Tensor) -> bool:
    return not (is_lazy(tensor) or tensor.is_meta)


def stored_values(tensor: Tensor) -> Tensor:
    """As a dense tensor. The zeros that a sparse tensor leaves out are not among them."""
    tensor = tensor.detach()
    if tensor.is_nested:
        parts = [part.flatten() for part in tensor.unbind()]
        return torch.cat(parts) if parts else torch.empty(0)
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    if tensor.is_sparse:
        return tensor.coalesce().values()
    return tensor if tensor.layout == torch.strided else tensor.values()


def non_finite_kind(tensor: Tensor) -> str | None:
    """The worse of "NaN" and "Inf" that the tensor holds."""
    if not (has_values(tensor) and (tensor.is_floating_point() or tensor.is_complex())):
        return None
    values = stored_values(tensor)
    if values.element_size() == 1:  # float8 has few kernels
        values = values.float()
    if values.isfinite().all():
        return None
    return "NaN" if values.isnan().any() else "Inf"
