"""The scale and shift of normalisation layers: Σ d·x̂ and Σ d within each sample."""

from torch import Tensor

from cockpit.engines.layers.elementwise import sum_to_weight
from cockpit.engines.layers.registry import Site, register_rule
from cockpit.vectors import wide

_SCALE, _SHIFT = 1, 2


def _per_channel(site: Site, values: Tensor) -> Tensor:
    """(N, C, ...) to (B, C)."""
    if site.layout.axis == 1:
        # InstanceNorm: every sample has channels of its own, and the weight was repeated.
        raise NotImplementedError
    per_sample = site.split(wide(values)).movedim(2, 1)
    return per_sample.flatten(2).sum(2)


def _require_affine_operand(site: Site) -> None:
    if site.operand not in (_SCALE, _SHIFT):
        raise NotImplementedError


@register_rule("NativeLayerNormBackward0")
def layer_norm(site: Site) -> Tensor:
    _require_affine_operand(site)
    if site.operand == _SHIFT:
        return sum_to_weight(site, site.gradient)
    normalised = (wide(site.saved("input")) - site.saved("result1")) * site.saved("result2")
    return sum_to_weight(site, normalised * site.gradient)


@register_rule("NativeGroupNormBackward0")
def group_norm(site: Site) -> Tensor:
    _require_affine_operand(site)
    if site.operand == _SHIFT:
        return _per_channel(site, site.gradient)
    inputs, mean, inverse_std = wide(site.saved("input")), *map(site.saved, ("result1", "result2"))
    grouped = (inputs.reshape(*mean.shape, -1) - mean[..., None]) * inverse_std[..., None]
    return _per_channel(site, grouped.view(inputs.shape) * site.gradient)


@register_rule("NativeBatchNormBackward0", "CudnnBatchNormBackward0", "MiopenBatchNormBackward0")
def batch_norm(site: Site) -> Tensor:
    _require_affine_operand(site)
    if site.operand == _SHIFT:
        return _per_channel(site, site.gradient)
    if site.saved("training"):
        mean, inverse_std = site.saved("result1"), site.saved("result2")
    else:
        epsilon = site.saved("eps" if hasattr(site.node, "_saved_eps") else "epsilon")
        mean, inverse_std = (
            site.saved("running_mean"),
            (site.saved("running_var") + epsilon).rsqrt(),
        )
    channels = (-1, *[1] * (site.gradient.ndim - 2))
    normalised = (wide(site.saved("input")) - mean.view(channels)) * inverse_std.view(channels)
    return _per_channel(site, normalised * site.gradient)
