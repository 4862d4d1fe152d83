"""A variational autoencoder for images of 28 x 28 pixels."""

import torch
from torch import Tensor, nn

from cockpit.runners.problems.networks.parts import initialise, numbered, same_conv

_LATENTS, _SLOPE, _DROPOUT = 8, 0.3, 0.2


def _transposed_conv(inputs: int, stride: int) -> nn.Sequential:
    layers: list[nn.Module] = [nn.ConvTranspose2d(inputs, 64, 4, stride, padding=1)]
    if stride == 1:
        layers.append(nn.ZeroPad2d((-1, 0, -1, 0)))  # "same" crops two pixels there, not one
    return nn.Sequential(*layers)


class VAE(nn.Module):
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
