"""DeepOBS's augmentation, on a whole batch (B, 3, H, W) in [0, 1] with draws for each image.

torchvision draws once per call, and a call for each image would hold up a GPU.
"""

import torch
from torch import Tensor
from torch.nn import functional

_PADDING = 2
# How far the factors on brightness, contrast and saturation range around 1.
_JITTER = (63 / 255, 0.8, 0.5)
_LUMA = (0.2989, 0.587, 0.114)


def augment(images: Tensor, flip: bool) -> Tensor:
    count = len(images)
    corners = torch.randint(2 * _PADDING + 1, (count, 2))
    flipped = torch.rand(count) < (0.5 if flip else 0.0)
    factors = 1 + torch.tensor(_JITTER) * (2 * torch.rand(count, 3) - 1)
    order = torch.rand(count, 3).argsort(1)
    return jitter(crop(images, corners, flipped), factors, order)


def crop(images: Tensor, corners: Tensor, flipped: Tensor) -> Tensor:
    """Pad with zeros, cut out the old size from `corners` (B, 2), and mirror where `flipped`."""
    count, _, height, width = images.shape
    windows = functional.pad(images, [_PADDING] * 4).unfold(2, height, 1).unfold(3, width, 1)
    cropped = windows[torch.arange(count), :, corners[:, 0], corners[:, 1]]
    return torch.where(flipped.view(-1, 1, 1, 1), cropped.flip(-1), cropped)


def jitter(images: Tensor, factors: Tensor, order: Tensor) -> Tensor:
    """Scale brightness (0), contrast (1) and saturation (2) by `factors` (B, 3), in `order`.

    Each moves an image away from a reference: black, its mean grey, or its grey version.
    """
    for turn in order.unbind(1):
        kind, factor = turn.view(-1, 1, 1, 1), factors.gather(1, turn[:, None]).view(-1, 1, 1, 1)
        grey = (images * torch.tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        reference = (kind == 1) * grey.mean((2, 3), keepdim=True) + (kind == 2) * grey
        images = torch.lerp(reference, images, factor).clamp_(0, 1)
    return images
