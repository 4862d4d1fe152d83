"""Losses and accuracies of the built-in problems."""

import torch
from torch import Tensor
from torch.nn import functional


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The batch mean, from logits with the classes last. Cockpit knows its samples' losses."""
    return functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


def sequence_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """For each sequence, the mean over time."""
    losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(targets).mean(1)


def output_as_loss(losses: Tensor, _targets: Tensor) -> Tensor:
    return losses


def negative_elbo(outputs: tuple[Tensor, Tensor, Tensor], images: Tensor) -> Tensor:
    """The squared error summed over the pixels, plus KL(N(μ, σ²) ‖ N(0, I))."""
    reconstruction, mean, log_std = outputs
    error = (reconstruction - images).square().flatten(1).sum(1)
    divergence = 0.5 * (mean.square() + torch.exp(2 * log_std) - 2 * log_std - 1).sum(1)
    return error + divergence


def top1_accuracy(logits: Tensor, targets: Tensor) -> Tensor:
    return (logits.argmax(-1) == targets).float().mean()
