"""Two tiny environments, and loaders that gather their batches by acting in one."""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F

from benchmarks.corpus.datasets import Data
from benchmarks.corpus.models import mlp
from benchmarks.corpus.program import Batch
from benchmarks.corpus.run import ProgramRun

_DISCOUNT, _TRACE = 0.95, 0.9
_COPIES, _HORIZON = 16, 32
_FORCES = torch.tensor([-1.0, 0.0, 1.0])


class Transition(NamedTuple):
    state: Tensor
    reward: Tensor
    ended: Tensor


Environment = Callable[[Tensor, Tensor], Transition]  # of positions and speeds, and of forces


def balance(state: Tensor, force: Tensor) -> Transition:
    """A pole that earns 1 for each step until it falls."""
    speed = state[:, 1] + 0.15 * (state[:, 0].sin() + 2 * force)
    angle = state[:, 0] + 0.15 * speed
    fallen = angle.abs() > 1
    return Transition(torch.stack([angle, speed], 1), (~fallen).float(), fallen)


def park(state: Tensor, force: Tensor) -> Transition:
    """A cart that earns the more, the nearer it is to the origin."""
    speed = 0.9 * state[:, 1] + 0.3 * force
    place = state[:, 0] + 0.3 * speed
    return Transition(torch.stack([place, speed], 1), (-4 * place**2).exp(), place.abs() > 2.5)


def _starts(count: int) -> Tensor:
    return 1.4 * torch.rand(count, 2) - 0.7


def no_data() -> Data:
    nothing = torch.empty(0, 2), torch.empty(0)
    return Data(nothing, nothing)


class ActorCritic(nn.Module):
    """It returns the policy's logits, or its mean and log deviation, and the value."""

    def __init__(self, gaussian: bool = False) -> None:
        super().__init__()
        self.actor = mlp(2, 32, 1 if gaussian else len(_FORCES), activation=nn.Tanh)
        self.critic = mlp(2, 32, 1, activation=nn.Tanh)
        self.log_std = nn.Parameter(torch.full((1,), -0.5)) if gaussian else None

    def forward(self, state: Tensor) -> tuple[Tensor, Tensor]:
        policy = self.actor(state)
        if self.log_std is not None:
            policy = torch.cat([policy, self.log_std.expand_as(policy)], 1)
        return policy, self.critic(state).squeeze(1)


def _distribution(policy: Tensor) -> Categorical | Normal:
    if policy.shape[1] == len(_FORCES):
        return Categorical(logits=policy)
    return Normal(policy[:, 0], policy[:, 1].exp())


def _force(action: Tensor) -> Tensor:
    return action.clamp(-1, 1) if action.is_floating_point() else _FORCES[action]


def ppo_loss(output: tuple[Tensor, Tensor], rollout: Tensor) -> Tensor:
    action, old_log_probability, advantage, target = rollout.unbind(1)
    policy = _distribution(output[0])
    ratio = (policy.log_prob(action) - old_log_probability).exp()
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    return -gain + 0.5 * F.mse_loss(output[1], target) - 0.01 * policy.entropy().mean()


def q_loss(values: Tensor, replay: Tensor) -> Tensor:
    return F.smooth_l1_loss(values.gather(1, replay[:, :1].long()).squeeze(1), replay[:, 1])


class Agent:
    def __init__(self, run: ProgramRun, environment: Environment) -> None:
        self.model, self.batch_size = run.model, run.program.batch_size
        self.environment, self.state = environment, _starts(_COPIES)

    def action(self, state: Tensor) -> Tensor:
        raise NotImplementedError

    def _act(self, action: Tensor) -> Transition:
        after = self.environment(self.state, _force(action))
        self.state = torch.where(after.ended.unsqueeze(1), _starts(_COPIES), after.state)
        return after

    @torch.no_grad()
    def mean_return(self) -> float:
        state, alive, total = _starts(256), torch.ones(256), 0.0
        for _ in range(100):
            state, reward, ended = self.environment(state, _force(self.action(state)))
            total += (alive * reward).mean().item()
            alive *= ~ended
        return total


class Rollouts(Agent):
    """Each pass gathers one rollout with the present policy, and goes over it several times."""

    def __init__(self, run: ProgramRun, environment: Environment, epochs: int) -> None:
        super().__init__(run, environment)
        self.epochs = epochs

    def action(self, state: Tensor) -> Tensor:
        return _distribution(self.model(state)[0]).sample()

    @torch.no_grad()
    def _gather(self) -> Batch:
        trail = []
        for _ in range(_HORIZON):
            state, (output, value) = self.state, self.model(self.state)
            policy = _distribution(output)
            action = policy.sample()
            trail.append((state, action, policy.log_prob(action), value, self._act(action)))
        rows, advantage, following = [], torch.zeros(_COPIES), self.model(self.state)[1]
        for state, action, log_probability, value, after in reversed(trail):
            carried = _DISCOUNT * ~after.ended
            advantage = after.reward + carried * (following + _TRACE * advantage) - value
            columns = [action.float(), log_probability, advantage, advantage + value]
            rows.append((state, torch.stack(columns, 1)))
            following = value
        return tuple(map(torch.cat, zip(*rows, strict=True)))

    def __len__(self) -> int:
        return self.epochs * _COPIES * _HORIZON // self.batch_size

    def __iter__(self) -> Iterator[Batch]:
        states, rollout = self._gather()
        for _ in range(self.epochs):
            if self.batch_size == len(states):
                yield states, rollout
                continue
            for rows in torch.randperm(len(states)).split(self.batch_size):
                yield states[rows], rollout[rows]


class Replay(Agent):
    """Q-learning from a buffer. The target network catches up by `share` every `period` batches."""

    def __init__(
        self, run: ProgramRun, environment: Environment, period: int, share: float
    ) -> None:
        super().__init__(run, environment)
        self.period, self.share, self.target = period, share, copy.deepcopy(run.model)
        self.buffer: list[Tensor] = []

    def action(self, state: Tensor) -> Tensor:
        greedy = self.model(state).argmax(1)
        exploring = torch.rand(len(state)) < 0.2
        return torch.where(exploring, torch.randint_like(greedy, len(_FORCES)), greedy)

    @torch.no_grad()
    def _sample(self, index: int) -> Batch:
        for _ in range(1 if self.buffer else _HORIZON):
            state, action = self.state, self.action(self.state)
            fresh = [state, action, *self._act(action)]
            self.buffer = list(map(torch.cat, zip(self.buffer, fresh, strict=False))) or fresh
        if index % self.period == 0:
            for slow, fast in zip(self.target.parameters(), self.model.parameters(), strict=True):
                slow.lerp_(fast, self.share)
        rows = torch.randint(len(self.buffer[0]), (self.batch_size,))
        state, action, following, reward, ended = (column[rows] for column in self.buffer)
        target = reward + _DISCOUNT * ~ended * self.target(following).amax(1)
        return state, torch.stack([action.float(), target], 1)

    def __len__(self) -> int:
        return 100

    def __iter__(self) -> Iterator[Batch]:
        return map(self._sample, range(len(self)))
