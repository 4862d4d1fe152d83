"""Small programs in the shapes that people train. Each returns its modules and, by log, its losses.

They know nothing of Cockpit.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = 8
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def named(name, *layers):
    return type(name, (nn.Sequential,), {})(*layers)


def net(name="Net", inputs=4, outputs=3):
    return named(name, nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs))


def batch(size=10):
    x = torch.randn(size, 4)
    return x, x[:, :3].argmax(1)


def loss_of(model):
    x, y = batch()
    return F.cross_entropy(model(x), y)


def train(model, *optimizers, steps=STEPS):
    losses = []
    for _ in range(steps):
        for optimizer in optimizers:
            optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        for optimizer in optimizers:
            optimizer.step()
        losses.append(loss.item())
    return losses


def sgd(*modules):
    return torch.optim.SGD([p for module in modules for p in module.parameters()], 0.1)


@program
def plain():
    model = net()
    return [model], {"Net": train(model, sgd(model))}


@program
def accumulation_with_a_short_and_a_long_window():
    model, losses = net(), []
    optimizer = sgd(model)
    for count in 3, 3, 2, 3, 4, 4, 1, 4:
        losses.append(0)
        for _ in range(count):
            (loss := loss_of(model) / count).backward()
            losses[-1] += loss.item()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return [model], {"Net": losses}


@program
def updates_by_hand():
    model, losses = net(), []
    for _ in range(STEPS):
        model.zero_grad()
        (loss := loss_of(model)).backward()
        for weight in model.parameters():
            weight.data.add_(weight.grad, alpha=-0.1)
        losses.append(loss.item())
    return [model], {"Net": losses}


@program
def a_scaler_that_skips_steps():
    model, losses, scaler = net().float(), [], torch.amp.GradScaler("cpu", init_scale=2.0**19)
    optimizer = sgd(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(lambda x: model(x.float()))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert scaler.get_scale() < 2.0**19
    return [model], {"Net": losses}


@program
def adam_and_then_lbfgs():
    model = net()
    adam, lbfgs = (
        torch.optim.Adam(model.parameters()),
        torch.optim.LBFGS(model.parameters(), 0.1, 3),
    )
    losses, (x, y) = train(model, adam, steps=4), batch()

    def closure():
        lbfgs.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        return loss

    return [model], {"Net": losses + [lbfgs.step(closure).item() for _ in range(4)]}


@program
def muon_with_adamw():
    model = net()
    muon = torch.optim.Muon([model[0].weight, model[2].weight], 0.02)
    return [model], {"Net": train(model, muon, torch.optim.AdamW([model[0].bias, model[2].bias]))}


@program
def one_optimizer_for_two_modules():
    first, second = net("Encoder", 4, 5), net("Decoder", 5)
    losses = train(lambda x: second(first(x)), sgd(first, second))
    return [first, second], {"Encoder+Decoder": losses}


@program
def an_optimizer_each_on_one_loss():
    first, second = net("Encoder", 4, 4), net("Decoder")
    optimizers = sgd(first), sgd(second)
    return [first, second], {"Encoder+Decoder": train(lambda x: second(first(x)), *optimizers)}


@program
def a_frozen_backbone_and_an_average():
    model = named("Whole", net(outputs=4).requires_grad_(False), net())
    average = copy.deepcopy(model)
    return [model, average], {"Whole": train(model, sgd(model[1]))}


@program
def reentrant_checkpoints_that_hide_every_weight():
    class Hidden(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)

    model = Hidden(*net())
    return [model], {"Hidden": train(model, sgd(model))}


@program
def an_attack_before_each_step():
    model, losses = net(), []
    optimizer = sgd(model)
    for _ in range(STEPS):
        x, y = batch()
        for _ in range(2):
            model.zero_grad()
            F.cross_entropy(model(x.requires_grad_()), y).backward()
            x = (x + 0.01 * x.grad.sign()).detach()
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        losses.append(loss.item())
    return [model], {"Net": losses}


def gan(generator_first, detaches, critic_steps=1):
    generator, critic = net("Generator", 2, 4), net("Critic", 4, 1)
    for_generator, for_critic = sgd(generator), sgd(critic)
    losses = {"Generator": [], "Critic": []}

    def train_critic():
        for _ in range(critic_steps):
            for_critic.zero_grad()
            (real := F.softplus(-critic(batch()[0])).mean()).backward()
            made = generator(torch.randn(10, 2))
            (fake := F.softplus(critic(made.detach() if detaches else made)).mean()).backward()
            for_critic.step()
            losses["Critic"].append(real.item() + fake.item())

    def train_generator():
        for_generator.zero_grad()
        (loss := F.softplus(-critic(generator(torch.randn(10, 2)))).mean()).backward()
        for_generator.step()
        losses["Generator"].append(loss.item())

    for _ in range(STEPS):
        for turn in (train_critic, train_generator)[:: -1 if generator_first else 1]:
            turn()
    return [generator, critic], losses


@program
def a_gan():
    return gan(generator_first=False, detaches=True, critic_steps=2)


@program
def a_gan_whose_generator_begins():
    return gan(generator_first=True, detaches=True)


@program
def a_gan_that_does_not_detach():
    return gan(generator_first=False, detaches=False)


@program
def agents_in_one_module_and_one_loop():
    agents = nn.ModuleDict({"actor": net(), "critic": net()})
    optimizers, losses = {name: sgd(agents[name]) for name in agents}, {"actor": [], "critic": []}
    for _ in range(STEPS):
        for name, agent in agents.items():
            losses[name] += train(agent, optimizers[name], steps=1)
    return [agents], losses


@program
def folds():
    models = [net(), net(), net()]
    names = "Net", "Net_2", "Net_3"
    return models, {name: train(m, sgd(m)) for name, m in zip(names, models, strict=True)}


@program
def a_new_optimizer_in_each_epoch():
    model = net()
    return [model], {"Net": [x for _ in range(3) for x in train(model, sgd(model), steps=3)]}
