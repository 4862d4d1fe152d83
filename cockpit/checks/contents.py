"""The values in a tensor of any kind."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

Shape = tuple[int | None, ...]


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


def is_plain(tensor: Tensor) -> bool:
    """Whether it holds real numbers in the usual layout."""
    unusual = tensor.is_nested or tensor.is_complex() or tensor.is_meta or tensor.is_quantized
    return tensor.layout == torch.strided and tensor.numel() > 0 and not unusual
