"""The loss, the rate and the gradient norm of every step, against float64."""

import gc
import math
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cockpit import Cockpit, CockpitWarning, diagnose, read_log
from cockpit import quantities as q
from cockpit.diagnosis.sizes import tensor_sizes
from tests.harness import assert_close
from tests.measuring.loops import SIZE, Run, network, observed, plain_step
from tests.measuring.test_loops import accumulating

UNTRACKED = {"quantities": [q.Time], "track_interval": 10**6, "steps": range(1, 14)}


def check(run, tolerance=1e-9):
    vitals, steps = run.cockpit.history.vitals, list(run.moments)
    truth = [run.truth(step) for step in steps]
    assert vitals["loss"].steps == vitals["grad_norm"].steps == steps
    assert_close(vitals["loss"].values, [each.mean() for each, *_ in truth], tolerance, "loss")
    norms = [np.linalg.norm(gn.mean(0)) for _, gn, _ in truth]
    assert_close(vitals["grad_norm"].values, norms, tolerance, "grad_norm")


def clipping_in_the_block(model, optimizer, block, x, y):
    with block():
        optimizer.zero_grad(set_to_none=False)
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()


def clipping_in_a_hook(model, optimizer, block, x, y):
    with model[0].weight.register_hook(lambda g: g.clamp(-0.01, 0.01)):
        plain_step(model, optimizer, block, x, y)


def stepping_in_the_backward_pass(model, _optimizer, block, x, y):
    def apply(parameter):
        parameter.data -= 0.1 * parameter.grad
        parameter.grad = None

    handles = [p.register_post_accumulate_grad_hook(apply) for p in model.parameters()]
    with block():
        F.cross_entropy(model(x), y).backward()
    for handle in handles:
        handle.remove()


def seeded_vector(model, optimizer, block, x, y):
    optimizer.zero_grad()
    with block():
        F.cross_entropy(model(x), y, reduction="none").backward(torch.full((SIZE,), 1 / SIZE))
    optimizer.step()


def accumulating_without_saying_so(model, optimizer, block, x, y):
    accumulating([5, 7])(model, optimizer, lambda last: block(), x, y)


def line_search(model, optimizer, block, x, y):
    def closure():
        optimizer.zero_grad()
        with block():
            (loss := F.cross_entropy(model(x), y)).backward()
        return loss

    optimizer.step(closure)


def cut_in_two(model, optimizer, block, x, y):
    optimizer.zero_grad()
    hidden = model[:2](x)
    cut = hidden.detach().requires_grad_()
    with block():
        F.cross_entropy(model[2](cut), y).backward()
        hidden.backward(cut.grad)
    optimizer.step()


def after_an_attack(model, optimizer, block, x, y):
    with block():
        model(x).square().sum().backward()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
    optimizer.step()


def after_a_gradient_of_the_input(model, optimizer, block, x, y):
    optimizer.zero_grad()
    with block():
        model(x.requires_grad_()).sum().backward(inputs=[x])
        F.cross_entropy(model(x), y).backward()
    optimizer.step()


LOOPS = {
    "plain": plain_step,
    "accumulation": accumulating([5, 4, 3]),
    "never last": accumulating([6, 6], closes=False),
    **{
        loop.__name__: loop
        for loop in (
            *(clipping_in_the_block, clipping_in_a_hook, stepping_in_the_backward_pass),
            *(seeded_vector, accumulating_without_saying_so, cut_in_two),
            *(after_an_attack, after_a_gradient_of_the_input),
        )
    },
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("diagnosis", [True, False])
@pytest.mark.parametrize("loop", LOOPS)
def test_every_step_has_its_whole_loss_and_gradient(loop, diagnosis):
    check(observed(LOOPS[loop], diagnosis=diagnosis, **UNTRACKED))


def line_search_in_one_block(model, optimizer, block, x, y):
    with block():
        line_search(model, optimizer, nullcontext, x, y)


@pytest.mark.parametrize("loop", [line_search, line_search_in_one_block])
def test_a_line_search_counts_its_first_evaluation(loop):
    check(observed(loop, optimizer=partial(torch.optim.LBFGS, lr=0.1), **UNTRACKED))


def test_a_pass_that_begins_at_activations_has_no_loss():
    def take_step(model, optimizer, block, x, y):
        optimizer.zero_grad()
        cut = (logits := model(x)).detach().requires_grad_()
        F.cross_entropy(cut, y).backward()
        with block():
            logits.backward(cut.grad)

    run = Run(take_step, quantities=[q.Loss, q.GradNorm])
    assert not run.cockpit.history.vitals["loss"].steps
    assert "activations" in run.cockpit.notes[1]["mini_batch_loss"]["skipped"]
    run.check(keys=["grad_norm"])


def test_they_cover_the_model_whatever_is_tracked():
    check(observed(parameters="2", **UNTRACKED))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("told", [True, False])
def test_they_are_free_of_the_loss_scale(told, reduction):
    scaler = torch.amp.GradScaler("cpu", 512.0, growth_interval=3)

    def take_step(model, optimizer, block, x, y):
        optimizer.zero_grad()
        with block():
            scaler.scale(F.cross_entropy(model(x), y, reduction=reduction)).mean().backward()
        scaler.step(optimizer)
        scaler.update()

    check(Run(take_step, scaler=scaler if told else None, **UNTRACKED))


def test_a_step_that_the_scaler_skips_has_a_loss_and_no_norm():
    model, scaler = nn.Linear(4, 3).float(), torch.amp.GradScaler("cpu", 2.0**30)
    cockpit = Cockpit(model, quantities=[q.Time])
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.ones(2, 4).float()).float().sum()
    with cockpit(0):
        scaler.scale(loss).backward()
    assert cockpit.history.vitals["loss"].values == [loss.item()]
    assert cockpit.history.vitals["grad_norm"].steps == []
    assert cockpit.diagnose() == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_norm_of_a_large_gradient_under_autocast(dtype):
    model = nn.Linear(2000, 1000, bias=False).to(dtype)
    cockpit = Cockpit(model, quantities=[q.Time], diagnosis=False)
    with torch.autocast("cpu"), cockpit(0):
        model(torch.randn(8, 2000).to(dtype)).float().square().mean().backward()
    expected = model.weight.grad.double().norm().item()
    assert cockpit.history.vitals["grad_norm"].values == [pytest.approx(expected, rel=1e-5)]


def test_each_groups_rate_is_the_one_that_the_update_used():
    def groups(parameters):
        first, *others = parameters
        return torch.optim.SGD([{"params": [first], "lr": 1e-5}, {"params": others}], 1e-2)

    def take_step(model, optimizer, block, x, y):
        with block():
            F.cross_entropy(model(x), y).backward()
        optimizer.param_groups[1]["lr"] /= 2
        optimizer.step()
        optimizer.zero_grad()

    vitals = Run(take_step, optimizer=groups, **UNTRACKED).cockpit.history.vitals
    assert vitals["learning_rate"].values == [1e-5] * 13
    assert vitals["learning_rate_1"].values == [1e-2 / 2**step for step in range(1, 14)]


def test_the_norms_by_tensor_are_those_of_the_whole_step():
    run = observed(accumulating([1, 11]), **UNTRACKED)
    sizes = tensor_sizes(run.cockpit.history)["gradient_norms"]
    assert_close([by_step[2] for by_step in sizes.values()], run.expected(2)["grad_norm"], 1e-9, "")


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_second_loss_in_a_step_is_counted_and_its_absence_elsewhere_noted(by_hand):
    gan = nn.ModuleDict({"G": nn.Linear(4, 8), "D": nn.Linear(8, 1)})
    cockpit = Cockpit(gan, track_interval=1, quantities=[q.GradNorm])
    with pytest.warns(CockpitWarning, match="a loss of its own"):
        for step in range(2):
            losses, squares = [], []
            for part in (gan.D, gan.G):
                part.zero_grad()
                fake = gan.G(torch.randn(32, 4))
                losses.append(
                    F.softplus(gan.D(fake.detach()) if part is gan.D else -gan.D(fake)).mean()
                )
                with cockpit(step):
                    losses[-1].backward()
                squares += [p.grad.square().sum().item() for p in part.parameters()]
                if by_hand:
                    part.weight.data -= 0.1 * part.weight.grad
                else:
                    torch.optim.SGD(part.parameters(), 0.1).step()
    assert cockpit.notes[1]["grad_norm"] == {"method": ["partial"]}
    vitals = cockpit.history.vitals
    assert vitals["loss"].values[1] == pytest.approx(sum(losses).item())
    assert vitals["grad_norm"].values[1] == pytest.approx(math.sqrt(sum(squares)))


def test_two_losses_with_an_update_between_them_give_each_tensor_its_own_gradient():
    gan = nn.ModuleDict({"G": nn.Linear(4, 8), "D": nn.Linear(8, 1)})
    cockpit, norms = Cockpit(gan, track_interval=1, quantities=[q.GradNorm], strict=True), {}
    for part in (gan.D, gan.G):
        fake = gan.G(torch.randn(32, 4))
        with cockpit(0, last=part is gan.G):
            F.softplus(gan.D(fake.detach()) if part is gan.D else -gan.D(fake)).mean().backward()
        norms |= {p: p.grad.norm().item() for p in part.parameters()}
        torch.optim.SGD(part.parameters(), 0.1).step()
    expected = [norms[p] for p in gan.parameters()]
    assert cockpit.output[0]["grad_norm"] == pytest.approx(expected)
    assert cockpit.history.vitals["grad_norm"].values == [pytest.approx(math.hypot(*expected))]


def test_a_nan_between_tracked_steps_is_diagnosed_from_the_vitals_alone():
    def take_step(model, optimizer, block, x, y):
        steps.append(None)
        plain_step(model, optimizer, block, x * (math.nan if len(steps) == 9 else 1), y)

    steps = []
    log = Run(take_step, diagnosis=False, **UNTRACKED).cockpit.history
    assert [(finding.code, finding.step) for finding in diagnose(log)] == [("non_finite", 9)]


def test_a_finding_quotes_a_loss_that_a_step_really_had():
    model = nn.Linear(1, 1)
    cockpit = Cockpit(model, quantities=[q.Time], track_interval=10**6)
    for step in range(1500):
        with cockpit(step):
            (model.bias * 0 + (1 if step < 1300 else 1.1 ** (step - 1300))).sum().backward()
    finding = next(f for f in cockpit.diagnose() if f.code == "lr_too_high")
    assert finding.evidence["highest_loss"] == pytest.approx(1.1**199, rel=1e-12)


def test_going_back_to_a_checkpoint_replaces_the_later_steps(tmp_path):
    model = nn.Linear(1, 1)
    cockpit = Cockpit(model, tmp_path / "run", quantities=[q.Time], track_interval=10**6)

    def train(steps, loss):
        for step in steps:
            with cockpit(step):
                (model.bias * 0 + loss).sum().backward()

    train(range(1, 3), 1)
    state = cockpit.state_dict()
    train(range(3, 7), 2)
    cockpit.load_state_dict(state)
    train(range(3, 5), 3)
    cockpit.close()
    assert read_log(tmp_path / "run").vitals["loss"] == ([1, 2, 3, 4], [1, 1, 3, 3])


PROGRAM = """
import sys, torch
from cockpit import Cockpit, quantities
model = torch.nn.Linear(1, 1)
cockpit = Cockpit(model, sys.argv[1], quantities=[quantities.Time], diagnosis=False)
for step in range(5):
    with cockpit(step):
        model.bias.sum().backward()
    cockpit.events.training_loss(step, 1.0)
raise KeyError
"""


@pytest.mark.slow
def test_a_run_that_is_never_closed_keeps_its_last_steps(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path / "run"], capture_output=True)
    assert read_log(tmp_path / "run").vitals["loss"].steps == list(range(5))
    assert read_log(tmp_path / "run").batches_seen() == {"training": 5}


def test_a_cockpit_that_is_dropped_keeps_them_too(tmp_path):
    cockpit = Cockpit(model := network(), tmp_path / "run", quantities=[q.Time], diagnosis=False)
    with cockpit(0):
        model(torch.ones(1, 4)).sum().backward()
    del cockpit
    gc.collect()
    assert read_log(tmp_path / "run").vitals["loss"].steps == [0]
    assert not model._forward_hooks
