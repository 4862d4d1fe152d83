"""LayerNorm, RMSNorm and GroupNorm for a twin, with their Jacobians in BackPACK's terms."""

from typing import Any

from backpack.core.derivatives.basederivatives import BaseParameterDerivatives
from torch import Tensor, nn


class Norm(nn.Module):
    """Normalises consecutive groups of `size` values within a sample, then scales and shifts.

    Args:
        layout: The shape in which weight and bias broadcast against the input.
        centres: Whether a group's mean is taken off.
    """

    weight: Tensor | None
    bias: Tensor | None

    def __init__(self, size: int, layout: tuple[int, ...], eps: float, centres: bool) -> None:
        super().__init__()
        self.size, self.layout, self.eps, self.centres = size, layout, eps, centres

    def centred(self, groups: Tensor) -> Tensor:
        return groups - groups.mean(-1, keepdim=True) if self.centres else groups

    def normalised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """By group, the values and one over their spread."""
        groups = self.centred(x.reshape(-1, self.size))
        inverse = (groups.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return groups * inverse, inverse

    def scaled(self, x: Tensor) -> Tensor:
        return x if self.weight is None else x * self.weight.reshape(self.layout)

    def forward(self, x: Tensor) -> Tensor:
        scaled = self.scaled(self.normalised(x)[0].reshape(x.shape))
        return scaled if self.bias is None else scaled + self.bias.reshape(self.layout)


class NormDerivatives(BaseParameterDerivatives):
    """`mat` holds V vectors for each of N samples, in the shape (V, N, ...)."""

    def _jac_t_mat_prod(self, module: Any, _in: Any, _out: Any, mat: Tensor, **_: Any) -> Tensor:
        unit, inverse = module.normalised(module.input0)
        groups = module.scaled(mat).reshape(len(mat), *unit.shape)
        along = (groups * unit).mean(-1, keepdim=True)
        return module.centred(groups).addcmul(unit, along, value=-1).mul_(inverse).view(mat.shape)

    def _weight_jac_t_mat_prod(
        self, module: Any, _in: Any, _out: Any, mat: Tensor, **_: Any
    ) -> Tensor:
        unit = module.normalised(module.input0)[0].reshape(module.input0.shape)
        return by_sample(mat * unit, module.layout, module.weight)

    def _bias_jac_t_mat_prod(
        self, module: Any, _in: Any, _out: Any, mat: Tensor, **_: Any
    ) -> Tensor:
        return by_sample(mat, module.layout, module.bias)


def by_sample(mat: Tensor, layout: tuple[int, ...], parameter: Tensor) -> Tensor:
    """Sum over the axes along which a parameter is broadcast, but for the first two."""
    spread = (1,) * (mat.ndim - 2 - len(layout))
    summed = mat.sum_to_size(*mat.shape[:2], *spread, *layout)
    return summed.reshape(*mat.shape[:2], *parameter.shape)
