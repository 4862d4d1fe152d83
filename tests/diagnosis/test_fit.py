"""The loss and its baseline are those of the loss as the user weighs it."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from cockpit import Cockpit
from cockpit.capture.criteria import criteria
from cockpit.capture.graph import edge_of
from cockpit.checks.preflight import check_baseline
from cockpit.diagnosis.verdict import built_in_findings

ROWS = 64
CLASS_WEIGHTS = torch.tensor([1.0, 12.0, 4.0])
ROW_WEIGHTS = 0.1 + torch.arange(ROWS).mul(1.7).sin().square()
MASK = torch.arange(ROWS) % 3 > 0
ce, bce = F.cross_entropy, F.binary_cross_entropy_with_logits


def labels(scores):
    return (scores + torch.tensor([2.0, 0.0, 0.5])).argmax(1)


def soft(scores):
    return (0.3 * scores).softmax(1)


def flags(scores):
    return (scores > 1.3).float()


def values(scores):
    return scores + 0.3 * scores.abs() + 1


def per_row(o, y):
    return ce(o, y, reduction="none")


def by_position(o):
    return o.reshape(16, 4, 3).transpose(1, 2)


LOSSES = {
    "class weights": (labels, lambda o, y: ce(o, y, CLASS_WEIGHTS.to(o))),
    "ignored": (labels, lambda o, y: ce(o, y, ignore_index=2)),
    "smoothed": (labels, lambda o, y: ce(o, y, label_smoothing=0.4)),
    "all at once": (
        labels,
        lambda o, y: ce(o, y.where(MASK, -100), CLASS_WEIGHTS.to(o), label_smoothing=0.1),
    ),
    "positions": (
        labels,
        lambda o, y: ce(by_position(o), y.view(16, 4), CLASS_WEIGHTS.to(o), label_smoothing=0.1),
    ),
    "sum": (labels, lambda o, y: ce(o, y, CLASS_WEIGHTS.to(o), reduction="sum")),
    "scaled": (labels, lambda o, y: ce(o, y, CLASS_WEIGHTS.to(o)) / 4 * torch.tensor(512.0)),
    "row weights": (labels, lambda o, y: (per_row(o, y) * ROW_WEIGHTS).mean()),
    "weights by label": (labels, lambda o, y: per_row(o, y) @ CLASS_WEIGHTS.to(o)[y] / ROWS),
    "mask": (labels, lambda o, y: (per_row(o, y) * MASK).sum() / MASK.sum()),
    "selected": (labels, lambda o, y: per_row(o, y)[MASK].mean()),
    "where": (labels, lambda o, y: per_row(o, y).where(MASK, 0).view(8, 8).mean(1).sum()),
    "gathered": (labels, lambda o, y: -o.log_softmax(-1).gather(1, y[:, None]).mean()),
    "soft": (soft, lambda o, y: ce(o, y.to(o))),
    "soft and weighted": (soft, lambda o, y: ce(o, y.to(o), CLASS_WEIGHTS.to(o))),
    "pos_weight": (flags, lambda o, y: bce(o, y.to(o), pos_weight=CLASS_WEIGHTS.to(o))),
    "element weights": (flags, lambda o, y: bce(o, y.to(o), (1 + 9 * y).to(o))),
    "probabilities": (
        soft,
        lambda o, y: F.binary_cross_entropy(o.sigmoid(), y.to(o), ROW_WEIGHTS[:, None].to(o)),
    ),
    "weighted squares": (values, lambda o, y: ((y - o) ** 2 * ROW_WEIGHTS[:, None]).mean()),
    "swapped": (values, lambda o, y: F.mse_loss(y.to(o), o, reduction="sum") / ROWS),
    "root": (values, lambda o, y: 3 * F.mse_loss(o, y.to(o)).sqrt()),
    "absolute": (values, lambda o, y: F.l1_loss(o, y.to(o), reduction="none")[MASK].mean()),
    "huber": (values, lambda o, y: F.huber_loss(o, y.to(o), delta=0.2)),
    "smooth": (values, lambda o, y: F.smooth_l1_loss(o, y.to(o), beta=2.5)),
}
UNKNOWN = {
    "focal": lambda o, y: ((1 - (-per_row(o, y)).exp()) ** 2 * per_row(o, y)).mean(),
    "detached focal": lambda o, y: (
        CLASS_WEIGHTS[y] * (1 - (-per_row(o, y).detach()).exp()) ** 2 * per_row(o, y)
    ).mean(),
    "hardest": lambda o, y: per_row(o, y).topk(8).values.mean(),
    "advantages": lambda o, y: (per_row(o, y) * (ROW_WEIGHTS - 0.4)).mean(),
}


def train(target_of, lossfunc, steps, data="learnable"):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 3), torch.randn(ROWS, 4)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    cockpit = Cockpit(model, optimizer=optimizer, quantities=[], strict=True)
    for step in range(steps):
        x = x if data == "fixed" else torch.randn(ROWS, 4)
        y = target_of(torch.randn(ROWS, 3) if data == "noise" else x[:, :3])
        optimizer.zero_grad()
        loss = lossfunc(output := model(x), y)
        with cockpit(step):
            loss.backward()
        optimizer.step()
    cockpit.close()
    return cockpit, output.detach().double(), x, y


def lowest(lossfunc, y):
    def loss_of(constant):
        return lossfunc(torch.tensor(constant).expand(ROWS, 3), y).item()

    return minimize(loss_of, np.ones(3), method="Powell", tol=1e-10).fun


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_and_the_baseline_equal_the_brute_force(name):
    target_of, lossfunc = LOSSES[name]
    cockpit, output, x, y = train(target_of, lossfunc, 8, "fixed")
    fit, best = cockpit.history.observations[7]["fit"], lowest(lossfunc, y)
    assert fit["loss"] == pytest.approx(lossfunc(output, y).item(), rel=1e-5)
    # Training adds half an example of each class to those that it has seen.
    prior = 1.5 / (7 * fit["rows"]) if fit["kind"] in ("classes", "binary") else 0
    assert -1e-5 * best <= fit["baseline"] - best <= 1e-5 * best + prior * fit["weight"]
    found = check_baseline(nn.Linear(4, 3), lossfunc, [(x, y)]).values
    assert found["baseline_loss"] == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize("name", ["all at once", "soft and weighted", "probabilities"])
def test_the_floor_is_the_loss_of_a_perfect_prediction(name):
    target_of, lossfunc = LOSSES[name]
    cockpit, output, _, y = train(target_of, lossfunc, 1)

    def loss_of(flat):
        logits = torch.tensor(flat, requires_grad=True)
        loss = lossfunc(logits.view(ROWS, 3), y)
        return loss.item(), torch.autograd.grad(loss, logits)[0].numpy()

    least = minimize(loss_of, output.flatten().numpy(), jac=True, method="L-BFGS-B", tol=1e-14).fun
    assert cockpit.history.observations[0]["fit"]["floor"] == pytest.approx(least, rel=1e-5)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "name",
    ["class weights", "smoothed", "scaled", "weights by label", "soft", "pos_weight", "huber"],
)
@pytest.mark.parametrize("data", ["learnable", "noise"])
def test_only_a_run_that_cannot_learn_is_no_better_than_the_baseline(name, data):
    found = built_in_findings(train(*LOSSES[name], 400, data)[0].history)
    codes = [
        finding.code for finding in found if finding.code != "labels_unrelated" or data != "noise"
    ]
    assert codes == (["no_better_than_baseline"] if data == "noise" else [])


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_loss_that_is_not_understood_has_no_baseline(name):
    cockpit, _, x, y = train(labels, UNKNOWN[name], 3)
    assert not any("fit" in row for row in cockpit.history.observations.values())
    assert check_baseline(nn.Linear(4, 3), UNKNOWN[name], [(x, y)]).skipped


def test_an_absolute_error_under_autocast_has_a_baseline():
    x, y = torch.randn(ROWS, 4), values(torch.randn(ROWS, 3))
    with torch.autocast("cpu"):
        found = check_baseline(nn.Linear(4, 3), F.l1_loss, [(x, y)]).values
    assert found["baseline_loss"] == pytest.approx(lowest(F.l1_loss, y.double()), rel=1e-5)


def test_a_focal_loss_still_shows_its_labels():
    def focal(o, y):
        losses = per_row(o, y)
        return ((1 - (-losses).exp()) ** 2 * losses).mean()

    cockpit, _, _, y = train(labels, focal, 1)
    counts = cockpit.history.observations[0]["labels"]["commonest"]
    assert counts == {str(label): int(n) for label, n in enumerate(y.bincount())}


def test_reading_runs_none_of_the_users_code():
    calls = []

    class Halved(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x / 2

        @staticmethod
        def backward(ctx, gradient):
            calls.append("backward")
            return gradient / 2

    def weighed(losses):
        calls.append("forward")
        return (losses * ROW_WEIGHTS)[MASK].mean()

    o, y = nn.Linear(4, 3)(torch.randn(ROWS, 4)), torch.arange(ROWS) % 3
    losses = [
        Halved.apply(per_row(o, y)).mean(),
        checkpoint(weighed, per_row(o, y), use_reentrant=False),
        checkpoint(lambda o: weighed(per_row(o, y)), o, use_reentrant=False),
        checkpoint(weighed, per_row(o, y), use_reentrant=True),
    ]
    calls.clear()
    found = [term for loss in losses for term in criteria([edge_of(loss)], {}.get)]
    assert calls == [] and not any(term.is_known for term in found)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_hard_labels_need_no_second_tensor_like_the_logits(smoothing):
    sizes, logits = [], nn.Linear(4, 4096)(torch.randn(512, 4))
    loss = ce(logits, torch.arange(512), torch.rand(4096), label_smoothing=smoothing)

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not func.is_view:
                sizes.append(result.numel())
            return result

    with Allocations():
        (term,) = criteria([edge_of(loss)], {}.get)
    assert term.value == pytest.approx(loss.item(), rel=1e-5)
    assert max(sizes) <= logits.numel() / 16
