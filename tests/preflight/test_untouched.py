"""Preflight leaves no trace: what follows it is the same, bit for bit."""

import copy
import random
from itertools import chain, cycle, islice

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

from cockpit import Cockpit, CockpitWarning, preflight
from cockpit.checks.preflight import check_scaling, check_training, lr_range_test
from tests.preflight.programs import Net, batches, loader, mlp, regressor, table

GLOBAL_GENERATOR = np.random.default_rng(0)


def seed_all():
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    GLOBAL_GENERATOR.bit_generator.state = np.random.default_rng(1).bit_generator.state


def random_draws():
    return torch.rand(1).item(), random.random(), np.random.randn(), GLOBAL_GENERATOR.random()


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


class Augmented(Dataset):
    def __init__(self):
        self.x, self.y = table(96)
        self.own, self.reads = random.Random(0), 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads += 1
        noise = sum(random_draws()) + self.own.random() + self.reads % 3
        return self.x[index] + 0.01 * noise, self.y[index]


class ShuffledInPlace:
    """Its own iterator, with a cursor, and an order that each epoch builds on."""

    def __init__(self):
        self.x, self.y = table(96)
        self.order, self.rows, self.epoch = np.arange(96), list(range(96)), 0

    def __iter__(self):
        np.random.shuffle(self.order), random.shuffle(self.rows)
        self.x, self.y, self.cursor = self.x.flip(0), self.y.flip(0), 0
        self.epoch += 1
        return self

    def __next__(self):
        if self.cursor == 96:
            raise StopIteration
        self.cursor += 32
        rows = self.order[self.rows[self.cursor - 32 : self.cursor]]
        return self.x[rows] + 0.01 * self.epoch, self.y[rows]


class Endless(IterableDataset):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __iter__(self):
        while True:
            x = torch.randn(32, 4, generator=self.generator)
            yield x, x.sum(1, keepdim=True) / 2


def noisy_collate():
    generator = np.random.RandomState(0)

    def collate(rows):
        x, y = map(torch.stack, zip(*rows, strict=True))
        return x + generator.rand(), y

    return collate


def own_generator():
    return torch.Generator().manual_seed(0)


LOADERS = {
    "augmented": lambda: DataLoader(Augmented(), 32, shuffle=True),
    "generator": lambda: loader(*table(96), generator=own_generator()),
    "sampler": lambda: loader(
        *table(96),
        shuffle=False,
        sampler=WeightedRandomSampler([1] * 96, 96, generator=own_generator()),
    ),
    "collate": lambda: loader(*table(96), collate_fn=noisy_collate()),
    "in place": ShuffledInPlace,
    "endless": Endless,
    "persistent workers": lambda: loader(*table(96), num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("epochs_before", [0, 1])
def test_a_loader_yields_what_it_would_have(name, epochs_before):
    def epochs(with_check):
        seed_all()
        data = LOADERS[name]()
        seen = [list(islice(data, 4)) for _ in range(epochs_before)]
        assert not with_check or not check_scaling(data).skipped
        return seen + [list(islice(data, 4)) for _ in range(2)], random_draws()

    assert_same(epochs(True), epochs(False))


class Counter:
    calls = 0


def awkward_program():
    """Buffers, modes, a lambda, in-place input, own state, and weights that only the loss has."""

    def forward(m, x):
        m.counter.calls += 1
        m.history.append(len(x))
        m.running.lerp_(x.mean(0), 0.1)
        m.frozen.data.mul_(0.99)
        noise = torch.randn(1, generator=m.generator) + m.counter.calls % 2 + len(m.history) % 3
        return m.last(m.body(x.sub_(0.01 * noise) - m.running)) * m.frozen

    body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2))
    state = {"counter": Counter(), "history": [], "generator": own_generator()}
    frozen = nn.Parameter(torch.ones(1), requires_grad=False)
    model = Net(forward, body=body, head=nn.Linear(8, 1), running=torch.zeros(4), frozen=frozen)
    vars(model).update(state, last=lambda x: model.head(x))
    scale, weights = torch.ones(1, requires_grad=True), list(body.parameters())

    def lossfunc(output, y):
        return F.mse_loss(output * scale, y) + 1e-3 * sum(w.square().sum() for w in weights)

    optimizer = Adam([{"params": model.parameters()}, {"params": [scale], "lr": 1e-3}], 1e-2)
    scheduler = lr_scheduler.OneCycleLR(optimizer, [1e-2, 1e-3], total_steps=20)
    return model, lossfunc, DataLoader(Augmented(), 32, shuffle=True), optimizer, scheduler


@pytest.mark.sampled(2)
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("when", [0, 4])
def test_training_is_bit_identical(when):
    def train(with_preflight):
        seed_all()
        model, lossfunc, data, optimizer, scheduler = awkward_program()
        losses = []
        for step, (x, y) in enumerate(chain(data, data, data)):
            # Between a forward pass and its backward pass, with gradients waiting for their step.
            losses.append(lossfunc(model(x), y))
            if with_preflight and step == when:
                report = preflight(model, lossfunc, data, optimizer, data, max_seconds=None)
                assert report.range_test.lowers_loss and "training" not in report.skipped
            losses[-1].backward()
            if step % 3 != 0:
                optimizer.step(), optimizer.zero_grad(), scheduler.step()
        groups = [(g["params"], g["lr"], g["betas"]) for g in optimizer.param_groups]
        state = model.state_dict(), optimizer.state_dict()["state"], groups
        return losses, state, scheduler.last_epoch, random_draws()

    assert_same(train(True), train(False))


def test_the_same_objects_are_in_place_with_their_modes_hooks_and_gradients():
    model = mlp(4, 8, 1).insert(1, nn.BatchNorm1d(8).eval())
    _, lossfunc, data, optimizer = regressor(model)
    scheduler, calls = lr_scheduler.StepLR(optimizer, 1), []
    optimizer.register_step_post_hook(lambda *_: pytest.fail("the user's step hook ran"))
    model[0].weight.register_hook(calls.append)
    lossfunc(model(data[0][0]), data[0][1]).backward()

    def picture():
        tensors = [*model.parameters(), *model.buffers(), *data[0]]
        return (
            [(id(t), t.data_ptr(), t._version, id(t.grad), t.tolist()) for t in tensors],
            [t.grad.tolist() for t in model.parameters()],
            [(id(vars(m)), m.training, len(m._forward_hooks), *vars(m)) for m in model.modules()],
            (dict(vars(optimizer)), copy.deepcopy(optimizer.state_dict()), scheduler.state_dict()),
            len(calls),
        )

    before = picture()
    preflight(model, lossfunc, data, optimizer)
    assert picture() == before


def test_an_interrupt_leaves_everything_in_place():
    model, _, data, optimizer = regressor()
    before, state, calls = copy.deepcopy(model.state_dict()), torch.get_rng_state(), iter(range(99))

    def lossfunc(output, y):
        if next(calls) > 70:
            raise KeyboardInterrupt
        return F.mse_loss(output, y + torch.rand(1))

    with pytest.raises(KeyboardInterrupt):
        preflight(model, lossfunc, data, optimizer)
    assert_same((model.state_dict(), torch.get_rng_state()), (before, state))


def test_lazy_layers_stay_lazy():
    arguments = regressor(nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.Linear(8, 1)))
    assert lr_range_test(*arguments, rates=[0.01]).lowers_loss
    assert type(arguments[0][0]) is nn.LazyLinear and arguments[0][0].has_uninitialized_params()
    assert arguments[0](torch.ones(2, 4)).shape == (2, 1)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [torch.jit.script, nn.DataParallel, torch.compile])
def test_a_wrapped_model_is_trained_as_a_copy(wrap):
    arguments = regressor(wrap(mlp(4, 8, 1).insert(1, nn.BatchNorm1d(8))))
    before = copy.deepcopy(arguments[0].state_dict())
    assert lr_range_test(*arguments, rates=[0.01]).lowers_loss
    assert_same(arguments[0].state_dict(), before)
    assert all(weight.grad is None for weight in arguments[0].parameters())


def test_an_optimizer_inside_another_is_copied_too():
    class Outer(torch.optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})
            self.inner = SGD(self.param_groups, lr, momentum=0.9)
            self.param_groups = self.inner.param_groups

        def step(self):
            self.inner.step()

    arguments = regressor(optimizer=Outer)
    test = lr_range_test(*arguments, rates=[1e-7, 0.03])
    assert test.losses[0] == pytest.approx(test.untrained, rel=1e-3) and test.lowers_loss
    assert not arguments[3].inner.state


def test_a_live_cockpit_sees_nothing_of_it():
    def run(with_preflight):
        torch.manual_seed(0)
        model, lossfunc, data, optimizer = regressor()
        cockpit = Cockpit([model, lossfunc], None, 2, quantities="economy", optimizer=optimizer)
        for step, (x, y) in enumerate(data[:5]):
            if with_preflight and step in (0, 3):
                assert check_training(model, lossfunc, data, optimizer).ok
            optimizer.zero_grad()
            loss = lossfunc(model(x), y)
            with cockpit(step):
                loss.backward()
            optimizer.step()
        cockpit.close()
        keys = ("grad_norm", "norm_test", "alpha", "distance_2init")
        values = [[cockpit.output[step].get(key) for key in keys] for step in (0, 2)]
        return values, cockpit.notes, cockpit.diagnose()

    assert run(True) == run(False)


def test_a_generator_gives_up_few_batches_says_so_and_hands_them_back():
    data = batches(*table(4096))
    stream = (batch for batch in data)
    with pytest.warns(CockpitWarning, match="train_loader is an iterator, and has lost 64 batches"):
        report = preflight(*regressor(data=stream))
    assert report.ok and "has lost 64 batches" in str(report)
    assert list(map(id, chain(report.taken["train_loader"], stream))) == list(map(id, data))


def test_an_iterator_inside_a_loader_is_mentioned():
    class Wrapper:
        source = None

        def __iter__(self):
            yield from self.source

    data = Wrapper()
    data.source = cycle(batches(*table()))
    with pytest.warns(CockpitWarning, match="cannot be rewound"):
        assert check_scaling(data).ok
