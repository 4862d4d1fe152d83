"""Wherever `forward` keeps state, the program ends as it would without Cockpit."""

import functools
import logging
import random
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from cockpit import Cockpit, CockpitWarning
from tests import reference
from tests.harness import assert_close, assert_identical, training_state
from tests.measuring.cases.parts import Net
from tests.measuring.states import FOREIGN, RESTORED

STEPS = 3


def gained(*counters):
    def forward(m, x):
        gain = sum(count() for count in m.counters)
        return m.b(m.a(x).tanh() * (1 + 0.3 * np.sin(gain)))

    model = Net(forward, a=nn.Linear(4, 5), b=nn.Linear(5, 3))
    model.counters = counters
    return model


def train(build, loss_of=None, *, brute_force=False, micro_batches=1, steps=STEPS, **options):
    """With `options` there is a Cockpit. Returns it, the program's end, and the true norm tests."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model, truth = build(), []
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    cockpit = Cockpit(model, optimizer=optimizer, **options) if options else None
    for step in range(steps):
        optimizer.zero_grad()
        for part in range(micro_batches):
            x, y = torch.randn(6, 4), torch.randint(3, (6,))
            losses = F.cross_entropy(
                loss_of(model, x) if loss_of else model(x), y, reduction="none"
            )
            if brute_force:
                gn = reference.sample_gradients(losses, optimizer.param_groups[0]["params"])
                truth.append(reference.first_order(gn, 1.0, [gn.shape[1]])["norm_test"])
            with cockpit(step, last=part == micro_batches - 1) if cockpit else nullcontext():
                losses.mean().backward()
        optimizer.step()
    if cockpit:
        cockpit.close()
    counts = [float(count()) for count in getattr(model, "counters", ())]
    draws = [random.random(), np.random.rand()]
    return cockpit, [*training_state(model), torch.tensor(counts + draws)], truth


def assert_right_and_harmless(build, loss_of=None):
    cockpit, end, _ = train(build, loss_of, track_interval=1, strict=True)
    assert_identical(end, train(build, loss_of)[1])
    truth = train(build, loss_of, brute_force=True)[2]
    assert_close(cockpit.history.series("norm_test").values, truth, 1e-6, "norm_test")
    assert cockpit.history.series("max_ev").steps == list(range(STEPS))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", RESTORED)
def test_state_is_rewound_for_a_replay_and_put_back(name):
    assert_right_and_harmless(lambda: gained(RESTORED[name]()))


@pytest.mark.parametrize("name", FOREIGN)
def test_state_that_cannot_be_put_back_is_not_replayed(name):
    def build():
        return gained(FOREIGN[name]())

    with pytest.warns(CockpitWarning, match="cannot be put back"):
        cockpit, end, _ = train(build, track_interval=1)
    assert_identical(end, train(build)[1])
    assert "cannot be put back" in cockpit.notes[1]["norm_test"]["skipped"]
    assert "grad_norm" in cockpit.output[1]


@pytest.mark.parametrize(
    "expression",
    [
        "getattr(state, f'part{state.number}')",
        "getattr(state, state.prefix + str(state.number))",
        "vars(state)[min(vars(state), key=len)]",
    ],
)
def test_an_installed_library_that_computes_the_names_of_its_attributes(expression):
    source = f"def count(state):\n    {expression}.append(None)\n"
    library = {"__name__": "a_library"}
    exec(compile(source, "site-packages/a_library.py", "exec"), library)

    def build():
        state = type("State", (), {})()
        state.part1, state.prefix, state.number = [], "part", 1
        model = gained(lambda: library["count"](state) or 0)
        states.append(state)
        return model

    states = []
    train(build, track_interval=1, strict=True)
    train(build)
    assert states[0].part1 == states[1].part1


def test_an_iterator_that_forward_does_not_use_costs_no_value():
    def build():
        model = gained()
        model.batches, model.forward_only_in_debugging = iter(range(9)), False
        model.counters = (lambda: next(model.batches) if model.forward_only_in_debugging else 1,)
        return model

    assert_right_and_harmless(build)


@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_an_array_that_is_too_large_to_copy_is_left_as_it_was(make):
    def build():
        table = make(2**22 + 1)

        def count():
            table[:2] += 1
            return float(table[0])

        return gained(count)

    with pytest.warns(CockpitWarning, match="replay"):
        _, end, _ = train(build, track_interval=1)
    assert_identical(end, train(build)[1])


def test_a_result_that_is_first_cached_in_a_tracked_pass():
    def build():
        table = functools.lru_cache(lambda key: [0])
        return gained(lambda: table(0).append(None) or len(table(0)))

    with pytest.warns(CockpitWarning, match="replay"):
        _, end, _ = train(build, track_interval=1)
    assert_identical(end, train(build)[1])


def test_trainable_weights_that_forward_shrinks():
    def build():
        model = gained()
        model.counters = (lambda: model.a.weight.data.mul_(0.9).sum().item() * 0,)
        return model

    with pytest.warns(CockpitWarning, match="another"):
        cockpit, end, _ = train(build, track_interval=1)
    assert_identical(end, train(build)[1])
    assert cockpit.output[0]["d2init"] == [0] * 4


@dataclass
class Context:
    calls: int = 0
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(1))


def test_state_that_comes_with_the_batch():
    def build():
        def forward(m, batch):
            context = batch.pop("context")
            context.calls += 1
            gain = context.calls + torch.rand((), generator=context.generator)
            return m.net(batch["x"].mul_(gain))

        context = Context()
        model = Net(forward, net=nn.Linear(4, 3))
        model.feed, model.counters = lambda x: {"x": x, "context": context}, [lambda: context.calls]
        return model

    assert_right_and_harmless(build, lambda model, x: model(model.feed(x)))


def test_state_in_the_loss_module_and_in_a_closure():
    class Annealed(nn.Module):
        def __init__(self):
            super().__init__()
            self.count = RESTORED["plain_object"]()

        def forward(self, output, y):
            return F.cross_entropy(output / self.count(), y)

    def run(watched):
        torch.manual_seed(0)
        model, lossfunc, count = gained(), Annealed(), RESTORED["closure"]()
        cockpit = Cockpit([model, lossfunc], None, 1, strict=True) if watched else None
        for step in range(STEPS):
            x, y = torch.randn(6, 4), torch.randint(3, (6,))

            def closure(x=x, y=y):
                return lossfunc(model(x), y) + 0 * count()

            loss = closure()
            with cockpit(step, {"closure": closure}) if watched else nullcontext():
                loss.backward()
        return lossfunc.count(), count(), [p.grad.tolist() for p in model.parameters()]

    assert run(True) == run(False)


def test_a_replay_prints_logs_and_saves_nothing(capsys, caplog, tmp_path):
    def report():
        print("printed")
        logging.getLogger("model").warning("logged")
        torch.save(1, tmp_path / f"{len(list(tmp_path.iterdir()))}.pt")
        return 0

    cockpit, *_ = train(lambda: gained(report), track_interval=1, strict=True)
    calls = STEPS + 1  # `train` reads each counter once more
    assert capsys.readouterr().out == "printed\n" * calls
    assert caplog.messages == ["logged"] * calls
    assert len(list(tmp_path.iterdir())) == calls
    assert "norm_test" in cockpit.output[0]


def test_a_replay_tells_an_experiment_tracker_nothing(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        train(
            lambda: gained(lambda: bool(writer.add_scalar("x", 1)) * 0),
            track_interval=1,
            strict=True,
        )
    assert len(EventAccumulator(str(tmp_path)).Reload().Scalars("x")) == STEPS + 1


def test_a_model_that_appends_to_a_file_is_not_replayed(tmp_path):
    def report():
        with (tmp_path / "trace.txt").open("a") as file:
            return file.write("x")

    with pytest.warns(CockpitWarning, match="writes to .*trace.txt"):
        train(lambda: gained(report), track_interval=1)
    assert (tmp_path / "trace.txt").read_text() == "x" * (STEPS + 1)


def test_what_the_loop_changes_after_a_step_is_not_rewound():
    def build():
        model = gained()
        model.schedule = {"gain": 0}
        model.counters = (lambda: model.schedule["gain"],)
        return model

    def loss_of(model, x):
        model.schedule["gain"] += 1
        return model(x)

    assert_right_and_harmless(build, loss_of)


@st.composite
def programs(draw):
    """A model with state in `forward`, in gradient hooks and in a Function's backward."""
    kinds = st.lists(st.sampled_from(sorted(RESTORED | FOREIGN)), max_size=2)
    names = {part: draw(kinds) for part in ("forward", "hook", "backward")}
    layers = draw(st.lists(st.sampled_from(["dropout", "norm", "spectral"]), max_size=2))
    checkpointed = draw(st.booleans())

    def build():
        counters = {part: [(RESTORED | FOREIGN)[n]() for n in names[part]] for part in names}

        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, h):
                return h.clone()

            @staticmethod
            def backward(ctx, gradient):
                return gradient * (1 + 0.1 * np.sin(sum(c() for c in counters["backward"])))

        def note(_gradient):
            for count in counters["hook"]:
                count()

        def forward(m, x):
            h = m.a(x) * (1 + 0.3 * np.sin(sum(count() for count in counters["forward"])))
            h = checkpoint(m.body, h, use_reentrant=False) if checkpointed else m.body(h)
            if names["hook"]:
                h.register_hook(note)
            return m.b((Scaled.apply(h) if names["backward"] else h).tanh())

        made = {
            "dropout": lambda: nn.Dropout(0.3),
            "norm": lambda: nn.BatchNorm1d(5),
            "spectral": lambda: nn.utils.spectral_norm(nn.Linear(5, 5)),
        }
        body = nn.Sequential(*(made[name]() for name in layers))
        model = Net(forward, a=nn.Linear(4, 5), body=body, b=nn.Linear(5, 3))
        model.counters = [count for some in counters.values() for count in some]
        return model

    return build


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(programs(), st.sampled_from([{"budget": 0.1}, {"track_interval": 2}]), st.integers(1, 2))
def test_any_program_ends_as_it_would_without_cockpit(build, options, micro_batches):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CockpitWarning)
        _, end, _ = train(build, micro_batches=micro_batches, **options)
    assert_identical(end, train(build, micro_batches=micro_batches)[1])
