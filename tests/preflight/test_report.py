import json
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from cockpit import preflight
from cockpit.checks.preflight import check_baseline, lr_range_test
from tests.preflight.programs import Net, batches, classifier, digits, mlp, regressor, table

Pair = namedtuple("Pair", ["features", "label"])
X, Y = table(32)


def with_loss(m, features, labels=None):
    return SimpleNamespace(logits=m.net(features), loss=F.mse_loss(m.net(features), labels))


# The model's forward, the batch and the loss.
CONVENTIONS = {
    "list": (lambda m, x: m.net(x), [X, Y], F.mse_loss),
    "named tuple": (lambda m, x: m.net(x), Pair(X, Y), F.mse_loss),
    "index last": (lambda m, x: m.net(x), (X, Y, torch.arange(32)), F.mse_loss),
    "two inputs": (lambda m, a, b: m.net(a + b), (X / 2, X / 2, Y), F.mse_loss),
    "nested inputs": (lambda m, a, b: m.net(a + b), ((X / 2, X / 2), Y), F.mse_loss),
    "dict and target": (lambda m, b, a: m.net(a - b), ({"a": X, "b": 0 * X}, Y), F.mse_loss),
    "weights": (lambda m, x: m.net(x), (X, Y, Y * 0 + 1), lambda o, y, w: w * (o - y) ** 2),
    "dict by name": (
        lambda m, mask, x: m.net(x * mask),
        {"x": X, "mask": X * 0 + 1, "y": Y},
        F.mse_loss,
    ),
    "dict, other names": (lambda m, x: m.net(x), {"image": X, "price": Y, "id": ["a"]}, F.mse_loss),
    "dict with extras": (lambda m, x: m.net(x), {"id": Y, "image": X, "label": Y}, F.mse_loss),
    "dict in one piece": (lambda m, batch: m.net(batch["a"]), {"a": X, "target": Y}, F.mse_loss),
    "loss takes the dict": (
        lambda m, x: m.net(x),
        {"x": X, "y": Y},
        lambda o, b: F.mse_loss(o, b["y"]),
    ),
    "tuple output": (lambda m, x: (m.net(x), x), (X, Y), F.mse_loss),
    "loss attribute": (with_loss, {"features": X, "labels": Y, "id": Y}, None),
    "loss from a tuple": (lambda m, x, y: (m.net(x), F.mse_loss(m.net(x), y)), (X, Y), None),
    "loss from keywords": (
        lambda m, **b: {"loss": F.mse_loss(m.net(b["x"]), b["y"])},
        {"x": X, "y": Y},
        None,
    ),
}


@pytest.mark.parametrize("name", CONVENTIONS)
def test_each_kind_of_batch_gives_the_users_loss(name):
    (forward, batch, lossfunc), net = CONVENTIONS[name], mlp(4, 1)
    result = check_baseline(Net(forward, net=net), lossfunc, [batch])
    assert result.values.get("initial_loss") == pytest.approx(F.mse_loss(net(X), Y).item()), result


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_a_copy_learns_inside_any_context(mode):
    arguments = regressor()
    with mode():
        test = lr_range_test(*arguments, [0.03])
    assert min(test.losses) < 0.2 * test.untrained


@pytest.fixture(scope="module")
def report():
    torch.manual_seed(0)
    x, y = table()
    names = ["<b>$a$</b>\x1b[2J", "b", "c", "d"]
    data = batches(x * torch.tensor([1e4, 1, 1, 1]), y)
    return preflight(*regressor(data=data, optimizer=torch.optim.SGD), feature_names=names)


def test_the_cause_comes_first_and_holds_its_symptom(report):
    assert [finding.code for finding in report.findings] == ["input_scale"]
    assert "lr_too_high" in [s["code"] for s in report.findings[0].evidence["symptoms"]]
    assert not report.ok


def test_a_skipped_check_is_not_counted_as_passed(report):
    assert report.skipped["data_leakage"] == "no valid_loader was given"
    statuses = [result.status for result in report.results.values()]
    assert f"{statuses.count('passed')} of 10 checks passed, 1 skipped" in str(report)
    assert report.results["data_leakage"].status == "skipped"


def test_names_stay_text(report):
    text, page = str(report), report._repr_html_()
    assert "input_scale in <b>$a$</b>\\x1b[2J" in text and "\x1b" not in text
    assert "&lt;b&gt;$a$&lt;/b&gt;" in page and "<b>$a$" not in page
    assert "data:image/png;base64," in page
    assert max(map(len, text.splitlines())) <= 100


def test_the_report_is_plain_data(report):
    data = json.loads(json.dumps(report.as_dict()))
    assert data["findings"][0]["code"] == "input_scale" and data["ok"] is False


def test_a_model_that_cannot_run_is_not_ok_and_its_data_is_still_checked():
    x, y = table()
    report = preflight(*regressor(mlp(5, 1), batches(1000 * x, y)))
    assert "the model raised RuntimeError: mat1 and mat2" in report.failure
    assert report.skipped["learning_rate"] == report.failure and report.failure in str(
        report
    ).replace("\n", " ")
    assert report.findings[0].code == "input_scale" and "<table>" in report._repr_html_()


def test_a_label_out_of_range_blames_the_loss():
    report = preflight(*classifier(mlp(64, 9)))
    assert "the loss raised IndexError" in report.failure and not report.ok


def test_a_last_batch_that_would_crash_the_epoch_is_met():
    data = batches(*digits(), size=4)
    report = preflight(*classifier(mlp(64, 10).append(nn.BatchNorm1d(10)), data))
    assert "Expected more than 1 value per channel" in report.failure and not report.ok


def test_a_loader_that_raises_skips_every_check():
    class Broken:
        def __iter__(self):
            raise OSError("no such file")

    report = preflight(*regressor(data=Broken()), valid_loader=[table()], feature_names=["a"])
    assert not report.ok and len(report.skipped) == 10
    assert all("OSError: no such file" in reason for reason in report.skipped.values())


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"model": F.relu}, TypeError, "model must be a torch.nn.Module"),
        ({"lossfunc": nn.MSELoss}, TypeError, r"pass an instance, MSELoss\(\)"),
        ({"lossfunc": "mse"}, TypeError, "lossfunc must be callable"),
        ({"optimizer": None}, TypeError, "optimizer must be"),
        ({"train_loader": TensorDataset(X, Y)}, TypeError, "wrap this TensorDataset"),
        ({"train_loader": (X, Y)}, TypeError, "looks like one batch"),
        ({"train_loader": X}, TypeError, "must yield batches"),
        ({"train_loader": []}, ValueError, "train_loader has no batches"),
        ({"train_loader": iter([])}, ValueError, "used up"),
        ({"valid_loader": 3}, TypeError, "valid_loader must yield"),
        ({"feature_names": "abcd"}, TypeError, "list of names"),
        (
            {"feature_names": ["a"]},
            ValueError,
            r"1 feature_names, but a sample has the shape \(4,\)",
        ),
        ({"max_seconds": 0}, ValueError, "max_seconds must be above 0"),
        ({"max_grad_norm": "1"}, TypeError, "max_grad_norm must be a number"),
    ],
)
def test_a_wrong_argument_raises_at_once(changes, error, cause):
    names = ("model", "lossfunc", "train_loader", "optimizer")
    with pytest.raises(error, match=cause):
        preflight(**dict(zip(names, regressor(), strict=True)) | changes)


@pytest.mark.parametrize("rates", [[], [0.1, -1], [float("nan")], 0.1, "0.1"])
def test_wrong_rates_raise(rates):
    with pytest.raises((TypeError, ValueError), match="rates must be"):
        lr_range_test(*regressor(), rates)
