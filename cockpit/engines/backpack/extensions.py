"""Teach one instance of a BackPACK extension the layers that it does not know."""

from typing import Any

import torch
from backpack.core.derivatives.basederivatives import BaseParameterDerivatives
from backpack.core.derivatives.elementwise import ElementwiseDerivatives
from backpack.extensions import DiagHessian
from backpack.extensions.secondorder.diag_ggn.diag_ggn_base import DiagGGNBaseModule
from backpack.extensions.secondorder.diag_hessian.diag_h_base import DiagHBaseModule
from torch import Tensor, nn

from cockpit.engines.backpack.elementwise import Elementwise
from cockpit.engines.backpack.norms import Norm, NormDerivatives, by_sample


def _derivative(module: Any, order: int) -> Tensor:
    """Of an elementwise layer, at its input. `forward` fires none of BackPACK's hooks."""
    x = module.input0.detach().requires_grad_()
    with torch.enable_grad():
        value = module.forward(x)
        for remaining in reversed(range(order)):
            if not value.requires_grad:
                return torch.zeros_like(x)
            (value,) = torch.autograd.grad(
                value.sum(), x, create_graph=bool(remaining), materialize_grads=True
            )
    return value.detach()


class _ByAutograd(ElementwiseDerivatives):
    def df(self, module: nn.Module, *_: Any, **__: Any) -> Tensor:
        return _derivative(module, 1)

    def hessian_diagonal(self, module: nn.Module, _in: Any, g_out: tuple[Tensor]) -> Tensor:
        return (_derivative(module, 2) * g_out[0]).contiguous()

    def hessian_is_zero(self, module: Elementwise) -> bool:
        return not module.is_curved


class _PReLUDerivatives(_ByAutograd, BaseParameterDerivatives):
    def hessian_is_zero(self, module: nn.Module) -> bool:
        return True

    def _weight_jac_t_mat_prod(
        self, module: Any, _in: Any, _out: Any, mat: Tensor, **_: Any
    ) -> Tensor:
        x = module.input0
        layout = (module.weight.numel(), *(1,) * (x.ndim - 2))[: x.ndim - 1]
        return by_sample(mat * x.clamp(max=0), layout, module.weight)


class _DiagH(DiagHBaseModule):
    """For a layer that is linear in each of its parameters."""

    def weight(self, _extension: Any, *arguments: Any) -> Tensor:
        return self._diagonal("weight", *arguments)

    def bias(self, _extension: Any, *arguments: Any) -> Tensor:
        return self._diagonal("bias", *arguments)

    def _diagonal(self, name: str, module: nn.Module, g_in: Any, g_out: Any, roots: Any) -> Tensor:
        total = torch.zeros_like(module.get_parameter(name))
        for root, sign in zip(roots["matrices"], roots["signs"], strict=True):
            products = self.derivatives.param_mjp(name, module, g_in, g_out, root, sum_batch=False)
            total.add_(products.square().sum((0, 1)), alpha=sign)
        return total


_LAYERS: dict[type[nn.Module], tuple[Any, list[str]]] = {
    Elementwise: (_ByAutograd(), []),
    nn.PReLU: (_PReLUDerivatives(), ["weight"]),
    Norm: (NormDerivatives(), ["weight", "bias"]),
}


def taught(kind: Any) -> Any:
    """A new DiagHessian, DiagGGNExact or DiagGGNMC. Other instances learn nothing."""
    extension = kind()
    for layer, (derivatives, names) in _LAYERS.items():
        if kind is DiagHessian:
            rule = _DiagH(derivatives, names)
        else:
            rule = DiagGGNBaseModule(derivatives, names, sum_batch=True)
        extension.set_module_extension(layer, rule)
    return extension
