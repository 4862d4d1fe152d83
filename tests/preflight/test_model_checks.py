import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import minimize
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam

from cockpit.checks.preflight import (
    check_baseline,
    check_devices,
    check_memorising,
    check_sample_mixing,
    check_training,
    lr_range_test,
)
from tests.preflight.programs import (
    Apply,
    Net,
    alarms,
    batches,
    classifier,
    digits,
    loader,
    mlp,
    regressor,
    table,
)

WEIGHTS = torch.tensor([1.0, 5.0, 0.5])
LABELS = torch.tensor([0] * 40 + [1] * 15 + [2] * 9)
VALUES = 3 + table(64, 3)[0].exp()
LOSSES = {
    "cross-entropy": (F.cross_entropy, LABELS),
    "weights": (lambda o, y: F.cross_entropy(o, y, WEIGHTS.to(o.dtype)), LABELS),
    "smoothing": (partial(F.cross_entropy, label_smoothing=0.3), LABELS),
    "ignored": (F.cross_entropy, LABELS.where(torch.arange(64) > 20, -100)),
    "soft": (lambda o, y: F.cross_entropy(o, y.to(o.dtype)), VALUES.softmax(1)),
    "nll": (lambda o, y: F.nll_loss(o.log_softmax(1), y, reduction="sum"), LABELS),
    "by hand": (lambda o, y: -o.log_softmax(1)[torch.arange(64), y].mean(), LABELS),
    "pos_weight": (
        lambda o, y: F.binary_cross_entropy_with_logits(o, y.to(o.dtype), pos_weight=WEIGHTS),
        F.one_hot(LABELS).float(),
    ),
    "squares": (lambda o, y: F.mse_loss(o, y.to(o.dtype)), VALUES),
    "squares by hand": (lambda o, y: ((o - y) ** 2).mean(), VALUES),
    "absolute": (lambda o, y: F.l1_loss(o, y.to(o.dtype)), VALUES),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_baseline_is_the_lowest_loss_of_any_constant(name):
    (lossfunc, y), x, model = LOSSES[name], table(64)[0], mlp(4, 3)

    def loss_of(constant):
        return lossfunc(torch.tensor(constant).expand(64, 3), y).item()

    lowest = minimize(loss_of, np.ones(3), method="Powell", tol=1e-9).fun
    values = check_baseline(model, lossfunc, [(x, y)]).values
    assert values["baseline_loss"] == pytest.approx(lowest, rel=1e-5)
    assert values["initial_loss"] == pytest.approx(lossfunc(model(x), y).item())


def test_a_loss_of_unknown_kind_has_no_baseline():
    result = check_baseline(mlp(4, 1), lambda o, y: (o - y).cosh().log().mean(), [table()])
    assert result.status == "skipped" and list(result.values) == ["initial_loss"]


def test_the_baseline_of_one_term_is_not_that_of_the_loss():
    result = check_baseline(mlp(4, 1), lambda o, y: F.mse_loss(o, y) + 1, [table()])
    assert "baseline_loss" not in result.values and "mse_loss term" in result.summary


def plain_training(model, optimizer, batch, steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.mse_loss(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_each_rate_gets_a_fresh_copy_and_is_scored_by_its_late_losses():
    model, batch = mlp(4, 8, 1).double(), [part.double() for part in table(64)]

    def grouped(model, rate):
        return Adam(
            [{"params": model[0].parameters(), "lr": rate / 10}, {"params": model[2].weight}], rate
        )

    optimizer = grouped(model, 0.02)
    plain_training(model, optimizer, batch, 3)
    test = lr_range_test(model, F.mse_loss, [batch], optimizer, [1e-3, 0.1], steps=12)
    assert test.rates == [1e-3, 0.02, 0.1]
    for rate, loss in zip(test.rates, test.losses, strict=True):
        twin = copy.deepcopy(model)
        own = grouped(twin, rate)
        own.load_state_dict(
            {**own.state_dict(), "state": copy.deepcopy(optimizer.state_dict()["state"])}
        )
        assert loss == pytest.approx(np.mean(plain_training(twin, own, batch, 12)[-3:]), rel=1e-12)


def quadratic(rate):
    """The loss is w², so a step multiplies w by 1 − 2 · rate, and rates above 1 diverge."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return regressor(model, [(torch.ones(4, 1), torch.zeros(4, 1))], optimizer=SGD, lr=rate)


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (0.3, []),
        (0.9, [("lr_too_high", "info")]),
        (0.999, [("lr_too_high", "warning")]),
        (2.0, [("lr_too_high", "warning")]),
        (1e-3, [("lr_too_low", "info")]),
        (1e-5, [("lr_too_low", "warning")]),
    ],
)
def test_the_verdict_on_a_quadratic(rate, expected):
    test = lr_range_test(*quadratic(rate), [0.01, 0.1, 0.4, 3], steps=8)
    assert [(finding.code, finding.severity) for finding in test.findings] == expected
    assert test.best == 0.4 and test.suggested == test.rates[test.rates.index(0.4) - 1]
    assert test.losses[-1] == math.inf and test.configured == rate


def test_the_search_follows_the_best_rate_out_of_the_usual_range():
    model, lossfunc, _, optimizer = quadratic(0.1)
    test = lr_range_test(model, lossfunc, [(torch.full((4, 1), 1e4), torch.zeros(4, 1))], optimizer)
    assert (test.best, test.suggested) == (3e-9, 1e-9)


def test_clipping_is_taken_into_account():
    x, y = table()
    arguments = regressor(data=batches(x, y), optimizer=SGD, lr=1.0)
    assert not lr_range_test(*arguments, [0.1]).ok
    assert lr_range_test(*arguments, [0.1], max_grad_norm=0.1).ok


@pytest.mark.parametrize("check", [lr_range_test, check_training])
def test_no_time_is_a_skip(check):
    result = check(*regressor(), max_seconds=1e-9)
    assert result.status == "skipped" and "max_seconds" in result.summary


def test_the_curve_is_drawn_without_pyplot(tmp_path):
    test = lr_range_test(*quadratic(0.3), [0.01, 0.1, 3], steps=8)
    figure = test.plot(tmp_path / "new" / "curve.png")
    assert figure.canvas.manager is None
    assert list(figure.axes[0].lines[0].get_ydata()[:3]) == test.losses[:3]
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels == ["untrained", "diverged", "configured 0.3", "best 0.3", "suggested 0.1"]
    with Image.open(tmp_path / "new" / "curve.png") as picture:
        assert picture.width > 600
    with pytest.raises(ValueError, match="must end in one of"):
        test.plot(tmp_path / "curve.txt")


def test_a_sound_model_memorises_whatever_its_dropout():
    result = check_memorising(*classifier(mlp(64, 32, 10).insert(2, nn.Dropout(0.8)))[:3])
    assert result.ok and result.values["rows"] == 16 and result.values["final_loss"] < 0.24


@pytest.mark.sampled(2)
@pytest.mark.parametrize("blind", ["model", "data"])
def test_without_its_input_a_model_stays_at_the_entropy(blind):
    x, y = digits()
    model = mlp(64, 10).insert(0, Apply(torch.zeros_like if blind == "model" else torch.clone))
    (finding,) = alarms(
        check_memorising(model, F.cross_entropy, batches(x * (blind == "model"), y))
    )
    assert finding.code == "cannot_overfit"
    assert finding.evidence["final_loss"] == pytest.approx(finding.evidence["baseline_loss"], 1e-3)


def attention(batch_first):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=batch_first)
    return nn.Sequential(layer, nn.Linear(8, 8))


def zero_head():
    head = nn.Linear(8, 8, bias=False)
    nn.init.zeros_(head.weight)
    return head


MIXING = {
    "batch_first": (lambda: attention(False), "0.self_attn"),
    "softmax": (lambda: nn.Sequential(nn.Linear(8, 8), nn.Softmax(0)), "1"),
    "view": (lambda: nn.Sequential(Apply(lambda x: x.flatten(1).T.reshape(x.shape))), "0"),
    "zero head": (lambda: nn.Sequential(Apply(lambda x: x - x.mean(0)), zero_head()), "0"),
}
APART = {
    "attention": lambda: attention(True),
    "batch norm": lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()),
    "noise": lambda: Apply(lambda x: x + torch.randn_like(x)),
    "time-first output": lambda: Apply(lambda x: x.cumsum(1).transpose(0, 1)),
    "flat output": lambda: Apply(lambda x: x.cumsum(1).transpose(0, 1).flatten(0, 1)),
}


def sequences(size):
    return loader(torch.randn(32, 8, 8), torch.randn(32), size=size)


@pytest.mark.parametrize("size", [5, 8])
@pytest.mark.parametrize("name", MIXING)
def test_mixing_is_traced_to_its_module(name, size):
    build, where = MIXING[name]
    (finding,) = check_sample_mixing(build(), lambda o, y: o.sum(), sequences(size)).findings
    assert (finding.code, finding.where) == ("samples_mix", where)


@pytest.mark.parametrize("size", [5, 8])
@pytest.mark.parametrize("name", APART)
def test_samples_that_stay_apart_pass(name, size):
    assert check_sample_mixing(APART[name](), lambda o, y: o.sum(), sequences(size)).ok


def test_a_model_or_a_batch_on_another_device():
    x, y = table()
    assert check_devices(mlp(4, 1), F.mse_loss, [(x, y)]).ok
    for model, batch in [(mlp(4, 1).to("meta"), (x, y)), (mlp(4, 1), (x.to("meta"), y))]:
        (finding,) = check_devices(model, F.mse_loss, [batch]).findings
        assert finding.code == "device_mismatch" and "meta" in finding.message


def test_a_tensor_that_did_not_move_with_the_model_is_named():
    model = Net(lambda m, x: m.net(x) + m.shift, net=mlp(4, 1), shift=torch.ones(1, device="meta"))
    assert [finding.where for finding in check_devices(model, F.mse_loss, [table()]).findings] == [
        "shift"
    ]
