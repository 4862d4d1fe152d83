"""Episodes and equations under default settings, and what they leave of the user's graph."""

import itertools

import pytest
import torch

from cockpit import Cockpit, meter
from cockpit import quantities as q
from cockpit.engines import planner
from tests import reference
from tests.harness import assert_close, assert_identical, check_case, train
from tests.measuring.cases import CASES


def norm_test_of(losses, model):
    gn = reference.sample_gradients(losses, list(model.parameters()))
    return reference.first_order(gn, 1.0, [gn.shape[1]])["norm_test"]


@pytest.fixture
def clock(monkeypatch):
    """Time passes only while it is read."""
    ticks = itertools.count()
    monkeypatch.setattr(meter, "now", lambda: 1e-6 * next(ticks))


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("name", ["time_steps_without_a_batch_axis", "burgers_equation"])
def test_default_settings_fill_the_panel(name):
    case = CASES[name]()
    optimizer = torch.optim.SGD(case.model.parameters(), 0.01)
    cockpit, expected = Cockpit(case.model, None, optimizer=optimizer, diagnosis=False), {}
    for step in range(6):
        batch = CASES[name]().batch()
        losses = case.losses(case.model, *batch)
        expected[step] = norm_test_of(losses, case.model)
        optimizer.zero_grad()
        with cockpit(step):
            losses.mean().backward()
        optimizer.step()
    cockpit.close()
    for key in ("alpha", "hist_1d", "trace", "max_ev", "tic_trace", "norm_test"):
        assert cockpit.history.series(key).steps, cockpit.notes
    for step in cockpit.history.series("norm_test").steps:
        assert_close(cockpit.output[step]["norm_test"], expected[step], 1e-6, "norm_test")


def test_episodes_of_any_length_need_no_replay_once_one_is_checked(monkeypatch):
    replays, replay = [], planner.replay
    for name in ("cockpit.engines.planner.replay", "cockpit.engines.samples.replay"):
        monkeypatch.setattr(name, lambda *a, **k: replays.append(a) or replay(*a, **k))
    make_case, options = CASES["one_call_for_each_time_step"], {"quantities": [q.NormTest]}
    train(make_case, 1, strict=True, **options)
    of_the_first = len(replays)
    cockpit = train(make_case, 3, strict=True, **options)[1]
    assert len(replays) == 2 * of_the_first
    assert [cockpit.notes[step]["norm_test"]["batch_size"] for step in range(3)] == [7, 5, 9]


def test_an_episode_whose_gradients_are_too_large_to_keep(monkeypatch):
    monkeypatch.setattr(planner, "_KEPT_VALUES", 0)
    check_case(CASES["time_steps_without_a_batch_axis"])


def test_calls_that_were_idle_so_far_are_samples_once_the_loss_has_them():
    case = CASES["one_call_for_each_time_step"]()
    model, cockpit = case.model, Cockpit(case.model, None, 1, quantities=[q.NormTest], strict=True)
    for step in range(3):
        model(torch.randn(1, 4))
        with cockpit(step):
            model(torch.randn(6, 4)).square().sum().backward()
    losses = case.losses(model, torch.randn(40, 1, 4), torch.rand(40))
    expected = norm_test_of(losses, model)
    with cockpit(3):
        losses.mean().backward()
    assert_close(cockpit.output[3]["norm_test"], expected, 1e-6, "norm_test")
    assert cockpit.notes[3]["norm_test"] == {"sample": "a call", "batch_size": 40}


def test_the_check_on_the_users_graph_fires_none_of_their_hooks():
    def hooked():
        case = CASES["burgers_equation"]()
        loss = case.loss

        def loss_with_hooks(*given):
            value = loss(*given)
            value.register_hook(fired.append)
            return value

        case.model[0].weight.register_hook(fired.append)
        case.loss = loss_with_hooks
        return case

    fired = []
    untouched, count = train(hooked)[3], len(fired)
    assert_identical(train(hooked, quantities="economy", strict=True)[3], untouched)
    assert len(fired) == 2 * count


def test_an_equation_in_micro_batches():
    case = CASES["burgers_equation"]()
    cockpit, losses = Cockpit(case.model, None, 1, quantities=[q.NormTest], strict=True), []
    for last in (False, True):
        batch = case.batch()
        losses.append(case.losses(case.model, *batch))
        with cockpit(0, last=last):
            (case.loss(case.model, *batch) / 2).backward()
    expected = norm_test_of(torch.cat(losses), case.model)
    assert_close(cockpit.output[0]["norm_test"], expected, 1e-6, "norm_test")
