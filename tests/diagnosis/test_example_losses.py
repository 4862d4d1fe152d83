"""Each example's loss and margin, from the user's own pass, against brute force."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cockpit import Cockpit, CockpitWarning

B, T, C = 6, 4, 5


def picked(z, y):
    """The brute force of a cross-entropy, with the classes last."""
    z = z.double()
    return z.exp().sum(-1).log() - (z * (y[..., None] == torch.arange(C))).sum(-1)


def masked_mean(values, mask):
    return (values * mask).sum(1) / mask.sum(1)


def binary(z, t):
    return -(t * z.sigmoid().log() + (1 - t) * (-z).sigmoid().log())


Y = torch.arange(B * T).view(B, T) * 7 % C
MASK = torch.arange(T) <= torch.arange(B)[:, None] % T
PADDED, FIRST = Y.where(MASK, -100), Y[:, 0]
SOFT = torch.linspace(-3, 3, B * C).view(B, C).sin().mul(3).softmax(1)
REAL, ONES = torch.linspace(-1, 2, B * T * C).view(B, T, C), (FIRST % 2).float()

# From the output, of shape [B, T, C], to the user's loss and to each example's.
CLASSES = {
    "mean": lambda z: F.cross_entropy(z[:, 0], FIRST),
    "sum": lambda z: F.cross_entropy(z[:, 0], FIRST, reduction="sum") / 3,
    "none": lambda z: F.cross_entropy(z[:, 0], FIRST, reduction="none").mean(),
    "smoothed": lambda z: F.cross_entropy(z[:, 0], FIRST, label_smoothing=0.1),
    "with a penalty": lambda z: z.square().mean() + F.nll_loss(z[:, 0].log_softmax(1), FIRST),
    "gathered": lambda z: -z[:, 0].log_softmax(-1).gather(1, FIRST[:, None]).mean(),
    "indexed": lambda z: -z[:, 0].log_softmax(1)[range(B), FIRST].mean(),
    "one-hot": lambda z: F.cross_entropy(z[:, 0], F.one_hot(FIRST, C).float()),
}
OTHERS = {
    "soft": (
        lambda z: F.cross_entropy(z[:, 0], SOFT),
        lambda z: -(SOFT * z[:, 0].log_softmax(1)).sum(1),
    ),
    "tokens": (
        lambda z: F.cross_entropy(z.view(-1, C), PADDED.view(-1)),
        lambda z: masked_mean(picked(z, Y), MASK),
    ),
    "shifted": (
        lambda z: F.cross_entropy(z[:, :-1].reshape(-1, C), Y[:, 1:].reshape(-1)),
        lambda z: picked(z[:, :-1], Y[:, 1:]).mean(1),
    ),
    "classes in the middle": (
        lambda z: F.cross_entropy(z.mT, PADDED),
        lambda z: masked_mean(picked(z, Y), MASK),
    ),
    "time first": (
        lambda z: F.cross_entropy(z.transpose(0, 1).reshape(-1, C), PADDED.T.reshape(-1)),
        lambda z: masked_mean(picked(z, Y), MASK),
    ),
    "masked afterwards": (
        lambda z: (
            F.cross_entropy(z.view(-1, C), Y.view(-1), reduction="none") * MASK.view(-1)
        ).sum(),
        lambda z: masked_mean(picked(z, Y), MASK),
    ),
    "squared": (lambda z: F.mse_loss(z, REAL), lambda z: (z - REAL).square().mean((1, 2))),
    "target first": (lambda z: F.mse_loss(REAL, z), lambda z: (z - REAL).square().mean((1, 2))),
    "absolute": (lambda z: F.l1_loss(z, REAL), lambda z: (z - REAL).abs().mean((1, 2))),
    "by hand": (
        lambda z: ((REAL - z) ** 2 * MASK[..., None]).mean(),
        lambda z: masked_mean((z - REAL).square().mean(2), MASK),
    ),
    "binary": (
        lambda z: F.binary_cross_entropy_with_logits(z[:, 0, 0], ONES),
        lambda z: binary(z[:, 0, 0], ONES),
    ),
    "of probabilities": (
        lambda z: F.binary_cross_entropy(z[:, 0, :1].sigmoid(), ONES[:, None]),
        lambda z: binary(z[:, 0, 0], ONES),
    ),
}


def one_step(lossfunc, **info):
    torch.manual_seed(0)
    model = nn.Linear(3, C)
    cockpit = Cockpit(model, quantities=[], strict=True)
    loss = lossfunc(z := model(torch.randn(B, T, 3)))
    with cockpit(0, {"sample_ids": range(B), **info}):
        loss.backward()
    cockpit.close()
    return z.detach().double(), sorted(cockpit.history.suspects(), key=lambda row: row["id"])


def column(rows, name):
    return pytest.approx([row[name] for row in rows], rel=1e-4)


@pytest.mark.parametrize("name", CLASSES)
def test_one_class_for_each_example(name):
    z, rows = one_step(CLASSES[name])
    z = z[:, 0]
    rivals = [max((c for c in range(C) if c != FIRST[n]), key=lambda c: z[n, c]) for n in range(B)]
    assert picked(z, FIRST).tolist() == column(rows, "loss")
    assert (z[range(B), FIRST] - z[range(B), rivals]).tolist() == column(rows, "margin")
    assert [row["label"] for row in rows] == FIRST.tolist()
    assert [row["predicted"] for row in rows] == z.argmax(1).tolist()


@pytest.mark.parametrize("name", OTHERS)
def test_other_losses(name):
    z, rows = one_step(OTHERS[name][0])
    assert OTHERS[name][1](z).tolist() == column(rows, "loss")
    if name in ("binary", "of probabilities"):
        assert (z[:, 0, 0] * (2 * ONES - 1)).tolist() == column(rows, "margin")


def test_margins_in_slices(monkeypatch):
    whole = one_step(CLASSES["mean"])[1]
    monkeypatch.setattr("cockpit.capture.example_losses._MOST_COPIED", 2 * C)
    assert one_step(CLASSES["mean"])[1] == whole


def test_an_ignored_example_is_not_listed():
    _, rows = one_step(lambda z: F.cross_entropy(z[:, 0], FIRST.where(torch.arange(B) != 2, -100)))
    assert [row["id"] for row in rows] == [0, 1, 3, 4, 5]


@pytest.mark.parametrize(
    "lossfunc",
    [
        lambda z: z.cos().mean(),
        # As many tokens as two for each example, but not two of each.
        lambda z: F.cross_entropy(
            z[(few := MASK.flatten().cumsum(0).view(B, T).le(12) & MASK)], Y[few]
        ),
    ],
    ids=["unknown", "selected tokens"],
)
def test_what_cannot_be_told_apart_says_so_and_takes_the_users_losses(lossfunc):
    with pytest.warns(CockpitWarning, match="individual_losses"):
        assert one_step(lossfunc)[1] == []
    _, rows = one_step(lossfunc, individual_losses=torch.arange(1.0, B + 1))
    assert [row["loss"] for row in rows] == [1, 2, 3, 4, 5, 6]
