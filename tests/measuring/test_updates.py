"""An update is what the optimizer made of the weights, wherever the gradient was taken."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from cockpit import CockpitWarning
from tests.measuring.loops import observed, plain_step

UPDATE = ("update_size",)
STEPS = range(4)


def sam(wrapped, is_due=lambda: True, by_hand=False):
    def take_step(model, optimizer, block, x, y):
        def differentiate(which):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            with block() if which in wrapped else nullcontext():
                loss.backward()

        if not is_due():
            return plain_step(model, optimizer, block, x, y)
        differentiate("first")
        weights = [p.data.clone() for p in model.parameters()]
        for p in model.parameters():
            p.data += 2 * p.grad
        differentiate("second")
        for p, weight in zip(model.parameters(), weights, strict=True):
            p.data = weight - 0.3 * p.grad if by_hand else weight
        return None if by_hand else optimizer.step()

    return take_step


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("wrapped", [["first"], ["first", "second"]])
def test_sam_with_the_block_around_its_first_pass(wrapped, by_hand):
    run = observed(sam(wrapped, by_hand=by_hand), steps=STEPS, quantities="economy")
    run.check(keys=("mini_batch_loss", "grad_norm", "norm_test", "alpha", *UPDATE))
    assert "norm_test" not in run.cockpit.notes.get(1, {})


@pytest.mark.parametrize("told", [True, False])
def test_sam_with_the_block_around_its_second_pass(told):
    options = {"quantities": "economy", "strict": False, "steps": STEPS}
    with pytest.warns(CockpitWarning, match="SAM's second pass"):
        run = observed(sam(["second"]), hide_optimizer=not told, **options)
    run.check(keys=UPDATE)
    assert not run.cockpit.history.series("alpha").steps
    assert "estimate" in run.cockpit.notes[2]["d2init"]["method"]


def test_sam_on_every_other_step():
    calls = []
    loop = sam(["second"], is_due=lambda: calls.append(None) or len(calls) % 2 == 0)
    with pytest.warns(CockpitWarning, match="SAM's second pass"):
        run = observed(loop, steps=STEPS, quantities="economy", strict=False)
    run.check(keys=UPDATE)
    assert not run.cockpit.history.series("alpha").steps


def test_sam_without_an_optimizer_gives_no_wrong_update():
    with pytest.warns(CockpitWarning, match="where the update starts"):
        run = observed(sam(["second"], by_hand=True), quantities="economy", strict=False)
    assert not run.cockpit.history.series("update_size").steps


def test_weight_noise_is_no_part_of_the_update():
    def take_step(model, optimizer, block, x, y):
        weight = model[0].weight.data.clone()
        model[0].weight.data += torch.randn_like(weight)
        optimizer.zero_grad()
        with block():
            F.cross_entropy(model(x), y).backward()
        model[0].weight.data = weight
        optimizer.step()

    with pytest.warns(CockpitWarning, match="other weights"):
        observed(take_step, steps=STEPS, quantities="economy", strict=False).check(keys=UPDATE)


def test_decay_and_clamping_by_hand_are_parts_of_it():
    def take_step(model, optimizer, block, x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        with block():
            loss.backward()
        model[0].weight.data.mul_(0.9)
        optimizer.step()

    def clamping(model, *others):
        plain_step(model, *others)
        model[0].weight.data.clamp_(-0.2, 0.2)

    for loop in (take_step, clamping):
        observed(loop, steps=STEPS, quantities="economy").check(keys=("alpha", *UPDATE))
