from contextlib import ExitStack

import numpy as np
import pytest
import torch

from cockpit.integrations.patches import wrap
from cockpit.integrations.session import curves, numbers


@pytest.mark.parametrize(
    ("name", "phase", "key"),
    [
        ("val_loss", "validation", "valid_loss"),
        ("Loss/Val", "validation", "valid_loss"),
        ("loss", "validation", "valid_loss"),
        ("val_acc_epoch", "validation", "valid_accuracy"),
        ("val_loss/dataloader_idx_0", "validation", "valid_loss"),
        ("val_loss/dataloader_idx_1", "validation", "val_loss/dataloader_idx_1"),
        ("val_loss", "test", "test_loss"),
        ("train_loss", "validation", "train_loss"),
        ("loss_epoch", "train", "train_loss"),
        ("val_kl_loss", "validation", "val_kl_loss"),
        ("f1", "test", "test_f1"),
        ("f1", "train", "f1"),
    ],
)
def test_names(name, phase, key):
    assert curves({name: 1.5, "step": 7, "epoch": 2}, phase) == {key: 1.5}


def test_one_batch_is_not_a_split_and_two_names_do_not_merge():
    assert curves({"train_loss": 1.0}, "train", per_batch=True) == {"train_loss_step": 1.0}
    both = curves({"val_loss": 1.0, "val/loss": 2.0}, "validation")
    assert both == {"valid_loss": 1.0, "val/loss": 2.0}


def test_only_single_numbers_count():
    given = {"a": torch.ones(1), "b": np.float32(2), "c": torch.ones(2), "d": "text", "e": None}
    assert numbers(given) == {"a": 1.0, "b": 2.0}


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_wrappers_come_off_in_any_order(order):
    class Owner:
        def method(self):
            return ""

    owner, stacks = Owner(), [ExitStack(), ExitStack()]
    wrap(owner, "method", lambda method: method() + "0", stacks[0])
    wrap(owner, "method", lambda method: method() + "1", stacks[1])
    assert owner.method() == "01"
    stacks[order[0]].close()
    assert owner.method() == str(order[1])
    stacks[order[1]].close()
    assert vars(owner) == {}
