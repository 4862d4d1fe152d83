"""The sequential image classifiers."""

from collections import OrderedDict

from torch import nn
from torch.nn.init import xavier_normal_, xavier_uniform_, zeros_

from cockpit.runners.problems.networks.parts import (
    dense_stack,
    initialise,
    numbered,
    same_conv,
    truncated_normal,
    valid_conv,
)

_VGG_WIDTHS = (64, 128, 256, 512, 512)
_VGG_REPEATS = {16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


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
