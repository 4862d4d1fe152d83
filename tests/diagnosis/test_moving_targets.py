"""In reinforcement learning a sound loss may rise, and a rate that is too high still shows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cockpit import Cockpit

STEPS = 120


def growing_returns(model, step):
    returns = (8 + step / 6) * (1 + 0.1 * torch.randn(64))
    return F.mse_loss(model(torch.randn(64, 4))[:, 0], returns)


def longer_episodes(model, step):
    values = [model(state) for state in torch.randn(2 + step // 4, 4)]
    return sum((value - torch.randn(1)).abs().sum() for value in values)


def a_policy_gradient(model, step):
    logits = model(torch.randn(16, 4))[:, 0]
    return (F.logsigmoid(logits) * (torch.randn(16) - 0.5) * (1 + 2 * step)).mean()


def an_actor_whose_critic_drifts(model, step):
    return model(torch.randn(64, 4)).square().mean() + 0.1 + step


def findings(loss_of, optimizer, rate):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = optimizer(model.parameters(), rate)
    cockpit = Cockpit(model, quantities=[], optimizer=optimizer, strict=True)
    for step in range(STEPS):
        optimizer.zero_grad()
        with cockpit(step):
            loss_of(model, step).backward()
        optimizer.step()
    cockpit.close()
    return [finding.code for finding in cockpit.diagnose()]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("loss_of", "rate"),
    [
        (growing_returns, 2.5e-4),
        (longer_episodes, 3e-2),
        (a_policy_gradient, 1e-3),
        (an_actor_whose_critic_drifts, 3e-4),
    ],
)
def test_a_loss_that_rises_with_its_task_is_not_blamed_on_the_rate(loss_of, rate):
    assert "lr_too_high" not in findings(loss_of, torch.optim.Adam, rate)


@pytest.mark.parametrize(
    "loss_of", [growing_returns, longer_episodes, an_actor_whose_critic_drifts]
)
def test_such_a_loss_that_diverges_is(loss_of):
    assert findings(loss_of, torch.optim.SGD, 5.0)[0] == "lr_too_high"
