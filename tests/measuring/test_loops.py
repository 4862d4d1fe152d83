import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from cockpit import Cockpit, CockpitWarning
from cockpit import quantities as q
from tests.harness import assert_close, cross_entropies
from tests.measuring.cases.parts import Net
from tests.measuring.loops import SIZE, Run, network, observed, plain_step

FIRST_ORDER = ("mini_batch_loss", "grad_norm", "norm_test", "inner_product_test", "alpha")
pytestmark = pytest.mark.filterwarnings("error::cockpit.CockpitWarning")


def accumulating(sizes, loss_of=lambda out, y: F.cross_entropy(out, y), closes=True):
    def take_step(model, optimizer, block, x, y):
        optimizer.zero_grad()
        for i, (inputs, labels) in enumerate(zip(x.split(sizes), y.split(sizes), strict=True)):
            loss = loss_of(model(inputs), labels) * len(inputs) / SIZE
            with block(last=closes and i == len(sizes) - 1):
                loss.backward()
        optimizer.step()

    return take_step


@pytest.mark.sampled(3)
@pytest.mark.parametrize("engine", ["auto", "backpack", "autograd"])
@pytest.mark.parametrize("sizes", [[4, 4, 4], [7, 1, 4], [1] * 12])
def test_accumulation(sizes, engine):
    observed(accumulating(sizes), engine=engine).check()


def test_accumulation_weighs_samples_as_the_user_does():
    def take_step(model, optimizer, block, x, y):
        optimizer.zero_grad()
        for rows in (slice(0, 9), slice(9, 12)):
            with block(last=rows.start > 0):
                (F.cross_entropy(model(x[rows]), y[rows]) / 2).backward()
        optimizer.step()

    weights = torch.tensor([12 / 18] * 9 + [12 / 6] * 3)
    observed(take_step).check(losses=lambda *batch: cross_entropies(*batch) * weights)


def test_accumulation_with_a_hand_written_loss_has_curvature():
    def by_hand(out, y):
        return (out.logsumexp(1) - out[range(len(y)), y]).mean()

    keys = ("norm_test", "mean_gsnr", "max_ev", "batch_sharpness")
    observed(accumulating([5, 7], by_hand), quantities=without_tic()).check(keys=keys)


def without_tic():
    return [*q.configuration("full"), q.BatchSharpness]


def test_a_window_that_never_says_last_is_finished_by_the_next_step():
    observed(accumulating([6, 6], closes=False)).check()


def test_a_step_entered_twice_is_partial_and_names_last():
    def take_step(model, optimizer, block, x, y):
        for rows in (slice(0, 6), slice(6, 12)):
            with block():
                F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()

    with pytest.warns(CockpitWarning, match="last=False") as caught:
        run = observed(take_step)
    assert len(caught) == 1
    for key in ("mini_batch_loss", "norm_test", "alpha", "trace"):
        assert "partial" in run.cockpit.notes[1][key]["method"]
    assert "d2init" not in run.cockpit.notes[1]


def test_two_backward_passes_on_one_forward_pass_are_the_same_samples():
    def take_step(model, optimizer, block, x, y):
        optimizer.zero_grad()
        out = model(x)
        with block():
            F.cross_entropy(out, y).backward(retain_graph=True)
            F.mse_loss(out, x[:, :3]).backward()
        optimizer.step()

    def losses(model, x, y):
        return cross_entropies(model, x, y) + (model(x) - x[:, :3]).square().mean(1)

    observed(take_step, quantities=without_tic()).check(
        losses=losses, keys=(*FIRST_ORDER, "max_ev")
    )


def test_a_penalty_with_a_backward_pass_of_its_own():
    def penalty(model):
        return 0.1 * model[0].weight.square().sum()

    def take_step(model, optimizer, block, x, y):
        optimizer.zero_grad()
        with block():
            F.cross_entropy(model(x), y).backward()
            penalty(model).backward()
        optimizer.step()

    run = observed(take_step, quantities=without_tic())
    run.check(losses=lambda m, x, y: cross_entropies(m, x, y) + penalty(m), keys=FIRST_ORDER)


def test_backward_of_a_vector_with_a_seed():
    def take_step(model, optimizer, block, x, y):
        optimizer.zero_grad()
        losses = cross_entropies(model, x, y)
        with block():
            torch.autograd.backward([losses], [torch.full_like(losses, 1 / SIZE)])
        optimizer.step()

    observed(take_step, quantities="economy").check(keys=FIRST_ORDER)


def test_clipping_and_stepping_inside_the_block():
    def take_step(model, optimizer, block, x, y):
        with block():
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()

    observed(take_step).check()


def test_clipping_after_the_block():
    def take_step(model, optimizer, block, x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        with block():
            loss.backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        optimizer.step()

    observed(take_step).check()


def test_clipping_in_a_hook_on_the_parameters():
    def take_step(model, optimizer, block, x, y):
        with model[0].weight.register_hook(lambda g: g.clamp(-0.01, 0.01)):
            plain_step(model, optimizer, block, x, y)

    observed(take_step).check()


def test_gradients_left_from_earlier_steps_are_not_counted():
    def take_step(model, optimizer, block, x, y):
        with block():
            F.cross_entropy(model(x), y).backward()
        optimizer.step()

    observed(take_step).check()


def test_a_batch_buffer_that_is_refilled():
    inputs, labels = torch.zeros(SIZE, 4), torch.zeros(SIZE, dtype=torch.long)
    observed(
        lambda *user: plain_step(*user[:3], inputs.copy_(user[3]), labels.copy_(user[4]))
    ).check()


def test_the_users_hooks_fire_as_often_as_without_cockpit():
    def count(quantities):
        fired = []

        def take_step(model, optimizer, block, x, y):
            handles = [
                model[0].register_forward_hook(lambda *_: fired.append("forward")),
                model[2].register_full_backward_hook(lambda *_: fired.append("backward")),
                model[0].weight.register_hook(lambda _: fired.append("weight")),
                nn.modules.module.register_module_forward_hook(lambda *_: fired.append("any")),
            ]
            out = model(x)
            out.register_hook(lambda _: fired.append("output"))
            with block():
                out.logsumexp(1).mean().backward()
            optimizer.step()
            for handle in handles:
                handle.remove()

        Run(take_step, quantities=quantities, strict=True)
        return fired

    assert count("full") == count(None)


def test_a_hook_that_changes_the_forward_pass():
    def take_step(use_closure, model, optimizer, block, x, y):
        def closure():
            return F.cross_entropy(model(x), y)

        optimizer.zero_grad()
        with model[0].register_forward_hook(lambda _, __, out: 2 * out):
            loss = closure()
            with block({"closure": closure} if use_closure else None):
                loss.backward()
        optimizer.step()

    def losses(model, x, y):
        return F.cross_entropy(model[1:](2 * model[0](x)), y, reduction="none")

    for use_closure in (False, True):
        observed(partial(take_step, use_closure)).check(
            losses=losses, keys=(*FIRST_ORDER, "max_ev")
        )


def test_lbfgs():
    def take_step(model, optimizer, block, x, y):
        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            with block():
                loss.backward()
            return loss

        optimizer.step(closure)

    run = observed(take_step, optimizer=partial(torch.optim.LBFGS, lr=0.1, max_iter=3))
    run.check()
    assert "norm_test" not in run.cockpit.notes[0]


def test_first_step_100():
    run = observed(steps=range(100, 103))
    run.check()
    assert run.cockpit.output[100]["d2init"] == [0] * 4


def test_a_step_that_the_schedule_did_not_announce_is_replayed():
    asked = []

    def only_when_asked_again(step):
        asked.append(step)
        return asked.count(step) > 1

    run = observed(quantities=[q.NormTest(only_when_asked_again)])
    run.check(steps=[1, 2], keys=["norm_test"])


def test_two_models_with_two_cockpits():
    models = network(), nn.Sequential(nn.Linear(3, 4), *network())
    joined = nn.Sequential(*copy.deepcopy(models))
    first, second = (Cockpit(model, None, 1, strict=True) for model in models)
    wholes = [Cockpit(joined, None, 1, parameters=part, strict=True) for part in joined]
    x, y = torch.randn(SIZE, 4), torch.randint(3, (SIZE,))
    with first(0), second(0):
        F.cross_entropy(models[1](models[0](x)), y).backward()
    with wholes[0](1), wholes[1](1):
        F.cross_entropy(joined(x), y).backward()
    for separate, whole in zip((first, second), wholes, strict=True):
        for key in ("grad_norm", "norm_test", "orthogonality_test", "mean_gsnr", "hist_1d"):
            assert_close(separate.output[0][key], whole.output[1][key], 1e-9, key)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_does_not_move_batch_norm(reentrant):
    def build():
        def forward(m, x):
            return m.out(checkpoint(m.block, m.stem(x), use_reentrant=reentrant))

        block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
        return Net(forward, stem=nn.Linear(4, 4), block=block, out=nn.Linear(4, 3))

    run = observed(build=build, quantities="full")
    assert run.cockpit.notes[2]["norm_test"] == {"method": ["coupled"]}


def test_unfrozen_midway():
    def take_step(model, optimizer, block, x, y):
        plain_step(model, optimizer, block, x, y)
        model.requires_grad_(True)

    def build():
        model = network()
        model[0].requires_grad_(False)
        return model

    run = observed(take_step, build=build)
    history = run.cockpit.history
    assert [p["name"] for p in history.parameters_at(0)] == ["2.weight", "2.bias"]
    assert len(history.parameters_at(1)) == 4
    for model, _, _ in run.moments.values():
        model.requires_grad_(True)
    run.check(steps=[1, 2])
    assert_close(run.cockpit.output[0]["grad_norm"], run.expected(0)["grad_norm"][2:], 1e-9, "g")
    assert run.cockpit.output[1]["d2init"][:2] == [0, 0]
    assert min(run.cockpit.output[1]["d2init"][2:]) > 0


def test_lazy_modules():
    def losses_and_output(with_cockpit):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(6), nn.Tanh(), nn.LazyLinear(3))
        cockpit = Cockpit(model, None, 1, strict=True) if with_cockpit else None
        x, y = torch.randn(SIZE, 4), torch.randint(3, (SIZE,))
        loss = F.cross_entropy(model(x), y)
        cockpit = cockpit or Cockpit(model, None, 1, strict=True)
        with cockpit(0):
            (loss if with_cockpit else F.cross_entropy(model(x), y)).backward()
        return cockpit

    early, late = losses_and_output(True), losses_and_output(False)
    assert early.history.parameters_at(0)[0] == {"name": "0.weight", "shape": [6, 4]}
    for key in ("grad_norm", "norm_test", "trace", "hist_2d"):
        assert early.output[0][key] == late.output[0][key]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript():
    def build():
        return torch.jit.script(network())

    Run(build=build)  # its first runs are not yet optimised, and round differently
    run = observed(build=build, quantities=without_tic())
    run.check(keys=(*FIRST_ORDER, "max_ev"))
