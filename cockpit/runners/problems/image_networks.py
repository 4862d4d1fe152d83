"""The networks for images, from DeepOBS's layers and initialisations."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.init import xavier_normal_, xavier_uniform_, zeros_

Initialiser = Callable[[Tensor], object]

_NAMES = {nn.Sequential: "conv", nn.Linear: "dense", nn.MaxPool2d: "maxpool"}
_VGG_WIDTHS = (64, 128, 256, 512, 512)
_VGG_REPEATS = {16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
_LATENTS, _SLOPE, _DROPOUT = 8, 0.3, 0.2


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


def logistic_regression() -> nn.Module:
    layers = OrderedDict[str, nn.Module](flatten=nn.Flatten(), dense=nn.Linear(784, 10))
    return initialise(nn.Sequential(layers), zeros_)


def mlp() -> nn.Module:
    return initialise(numbered(*dense_stack(784, 1000, 500, 100, 10)), truncated_normal(0.03))


def small_mlp() -> nn.Module:
    return numbered(*dense_stack(64, 128, 64, 10))


def small_cnn() -> nn.Module:
    return numbered(
        *(same_conv(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(same_conv(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *dense_stack(128, 64, 10),
    )


def two_conv_two_dense() -> nn.Module:
    net = numbered(
        *(same_conv(1, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(same_conv(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *dense_stack(3136, 1024, 10),
    )
    return initialise(net, truncated_normal(0.05), bias=0.05)


def three_conv_three_dense(classes: int = 10) -> nn.Module:
    layers: list[nn.Module] = []
    for conv in valid_conv(3, 64, 5), valid_conv(64, 96, 3), same_conv(96, 128, 3):
        layers += [conv, nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True)]
    net = numbered(*layers, *dense_stack(1152, 512, 256, classes))
    return initialise(net, xavier_normal_, xavier_uniform_)


def vgg(depth: int, classes: int = 10) -> nn.Module:
    """Simonyan and Zisserman (2015), on images that are first enlarged to 224 x 224."""
    layers: list[nn.Module] = [nn.Upsample((224, 224), mode="bilinear", align_corners=True)]
    channels = 3
    for width, repeats in zip(_VGG_WIDTHS, _VGG_REPEATS[depth], strict=True):
        for _ in range(repeats):
            layers += [same_conv(channels, width, 3), nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    net = numbered(*layers, *dense_stack(25088, 4096, 4096, classes, dropout=0.5))
    return initialise(net, xavier_normal_, xavier_uniform_)


def all_cnn_c(classes: int = 100) -> nn.Module:
    """Springenberg et al. (2015). A ReLU follows every convolution, the last one too."""
    stages = (
        (0.2, [same_conv(3, 96, 3), same_conv(96, 96, 3), same_conv(96, 96, 3, 2)]),
        (0.5, [same_conv(96, 192, 3), same_conv(192, 192, 3), same_conv(192, 192, 3, 2)]),
        (0.5, [valid_conv(192, 192, 3), valid_conv(192, 192, 1), valid_conv(192, classes, 1)]),
    )
    layers: list[nn.Module] = []
    for dropout, convs in stages:
        layers.append(nn.Dropout(dropout))
        for conv in convs:
            layers += [conv, nn.ReLU()]
    return initialise(numbered(*layers, nn.AvgPool2d(6), nn.Flatten()), xavier_normal_, bias=0.1)


def _batch_norm(channels: int) -> nn.BatchNorm2d:
    # DeepOBS took TensorFlow's 0.9 over, which in PyTorch is the weight of the newest batch.
    return nn.BatchNorm2d(channels, momentum=0.9)


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, projects: bool) -> None:
        super().__init__()
        self.bn1 = _batch_norm(inputs)
        self.shortcut = valid_conv(inputs, outputs, 1, stride, bias=False) if projects else None
        self.conv1 = same_conv(inputs, outputs, 3, stride, bias=False)
        self.bn2 = _batch_norm(outputs)
        self.conv2 = same_conv(outputs, outputs, 3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.bn1(x).relu()
        residual = self.conv2(self.bn2(self.conv1(activated)).relu())
        return residual + (x if self.shortcut is None else self.shortcut(activated))


def wide_resnet(depth: int, widening: int, classes: int = 10) -> nn.Module:
    """Zagoruyko and Komodakis (2016)."""
    layers: list[nn.Module] = [same_conv(3, 16, 3, bias=False)]
    channels = 16
    for width, stride in (16 * widening, 1), (32 * widening, 2), (64 * widening, 2):
        layers.append(ResidualBlock(channels, width, stride, projects=True))
        layers += [
            ResidualBlock(width, width, 1, projects=False) for _ in range((depth - 4) // 6 - 1)
        ]
        channels = width
    layers += [_batch_norm(channels), nn.ReLU(), nn.AvgPool2d(8), nn.Flatten()]
    return initialise(numbered(*layers, nn.Linear(channels, classes)), nn.init.xavier_uniform_)


def _transposed_conv(inputs: int, stride: int) -> nn.Sequential:
    layers: list[nn.Module] = [nn.ConvTranspose2d(inputs, 64, 4, stride, padding=1)]
    if stride == 1:
        layers.append(nn.ZeroPad2d((-1, 0, -1, 0)))  # "same" crops two pixels there, not one
    return nn.Sequential(*layers)


class VAE(nn.Module):
    """A variational autoencoder for images of 28 x 28 pixels."""

    def __init__(self) -> None:
        super().__init__()
        encoder: list[nn.Module] = []
        for conv in same_conv(1, 64, 4, 2), same_conv(64, 64, 4, 2), same_conv(64, 64, 4):
            encoder += [conv, nn.LeakyReLU(_SLOPE), nn.Dropout(_DROPOUT)]
        self.encoder = numbered(*encoder, nn.Flatten())
        self.mean = nn.Linear(3136, _LATENTS)
        self.log_variance = nn.Linear(3136, _LATENTS)

        decoder: list[nn.Module] = [
            *(nn.Linear(_LATENTS, 24), nn.LeakyReLU(_SLOPE)),
            *(nn.Linear(24, 49), nn.LeakyReLU(_SLOPE), nn.Unflatten(1, (1, 7, 7))),
        ]
        for conv in _transposed_conv(1, 2), _transposed_conv(64, 1), _transposed_conv(64, 1):
            decoder += [conv, nn.ReLU(), nn.Dropout(_DROPOUT)]
        self.decoder = numbered(*decoder, nn.Flatten(), nn.Linear(12544, 784), nn.Sigmoid())
        initialise(self, nn.init.xavier_uniform_)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The reconstruction, μ and log σ. Noise is drawn in evaluation too."""
        features = self.encoder(images)
        mean, log_std = self.mean(features), 0.5 * self.log_variance(features)
        latents = mean + log_std.exp() * torch.randn_like(mean)
        return self.decoder(latents).view_as(images), mean, log_std


def negative_elbo(outputs: tuple[Tensor, Tensor, Tensor], images: Tensor) -> Tensor:
    """The squared error summed over the pixels, plus KL(N(μ, σ²) ‖ N(0, I))."""
    reconstruction, mean, log_std = outputs
    error = (reconstruction - images).square().flatten(1).sum(1)
    divergence = 0.5 * (mean.square() + torch.exp(2 * log_std) - 2 * log_std - 1).sum(1)
    return error + divergence
