"""Wide residual networks (Zagoruyko and Komodakis, 2016)."""

from torch import Tensor, nn

from cockpit.runners.problems.networks.parts import initialise, numbered, same_conv, valid_conv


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
