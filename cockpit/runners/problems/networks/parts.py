"""Layers and initialisations that the networks share."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

Initialiser = Callable[[Tensor], object]

_NAMES = {nn.Sequential: "conv", nn.Linear: "dense", nn.MaxPool2d: "maxpool"}


def numbered(*layers: nn.Module) -> nn.Sequential:
    """In sequence, under DeepOBS's names: conv1, relu1, dense1 and so on."""
    seen: Counter[str] = Counter()
    named = OrderedDict()
    for layer in layers:
        kind = _NAMES.get(type(layer), type(layer).__name__.lower())
        seen[kind] += 1
        named[f"{kind}{seen[kind]}"] = layer
    return nn.Sequential(named)


def valid_conv(
    inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = True
) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, bias=bias))


def same_conv(
    inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = True
) -> nn.Sequential:
    """TensorFlow's "same", for sizes that the stride divides: an odd pixel goes right and below."""
    before = (kernel - stride) // 2
    after = kernel - stride - before
    padding = nn.ZeroPad2d((before, after, before, after))
    return nn.Sequential(padding, *valid_conv(inputs, outputs, kernel, stride, bias))


def dense_stack(*widths: int, dropout: float = 0.0) -> list[nn.Module]:
    """Flatten, then dense layers with ReLU in between."""
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        layers += [nn.Dropout(dropout)] if dropout else []
    return [*layers, nn.Linear(widths[-2], widths[-1])]


def truncated_normal(std: float) -> Initialiser:
    """Cut at two standard deviations, and not rescaled."""
    return partial(nn.init.trunc_normal_, std=std, a=-2 * std, b=2 * std)


def initialise(
    net: nn.Module, conv: Initialiser, dense: Initialiser | None = None, bias: float = 0.0
) -> nn.Module:
    """Set the weights and biases of convolutions and dense layers. `dense` defaults to `conv`."""
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            (dense if dense and isinstance(layer, nn.Linear) else conv)(layer.weight)
            if layer.bias is not None:
                nn.init.constant_(layer.bias, bias)
    return net
