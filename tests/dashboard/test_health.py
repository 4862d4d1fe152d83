import math

import numpy as np
import pytest
import torch
from torch import nn

from cockpit import Cockpit, probes, read_log
from cockpit.dashboard.health import Health
from cockpit.dashboard.prepared_run import PreparedRun
from cockpit.drills.training import TrainingHistory
from cockpit.instruments import Readings
from cockpit.quantities import GradNorm
from tests.dashboard.runs import LAYERS, log_of, tensors


def with_norms(norms_at, steps=20):
    return log_of(range(steps), lambda step: {"grad_norm": norms_at(step)})


def marks(log):
    rows = PreparedRun(log).view("layers", False)["layers"]["rows"]
    return {
        row["layer"]: [(mark["name"], mark["first"], mark["last"]) for mark in row["marks"]]
        for row in rows
        if row["marks"]
    }


def test_a_layer_has_the_norm_of_its_tensors():
    table = Health(Readings(with_norms(lambda s: [3, 4, 5, 12, 0, 0, 8 * s, 15 * s], 3))).gradients
    assert table.layers == LAYERS
    np.testing.assert_allclose(table.norms, [[5, 13, 0, 17 * s] for s in range(3)], rtol=1e-15)


@pytest.mark.parametrize(
    "norms_at",
    [
        lambda step: [0.9**step] * 8,
        lambda step: [1e-9] * 8,
        lambda step: [1e-3 * (step > 0)] * 6 + [1, 1],
        lambda step: [1e-3 * (1 + 50 * step)] * 2 + [1] * 6,
    ],
    ids=["converging", "small loss", "zero last layer", "one layer catches up"],
)
def test_healthy_layers_are_not_marked(norms_at):
    assert marks(with_norms(norms_at)) == {}


def test_vanishing_layers_are_marked():
    log = with_norms(lambda step: [1e-8, 0, 1e-5 if step >= 5 else 0.1, 0, 0.1, 0, 1, 0])
    assert marks(log) == {"fc1": [("vanishing", 0, 19)], "fc2": [("vanishing", 5, 19)]}


@pytest.mark.parametrize("size", [1e9, math.inf, math.nan])
def test_an_exploding_layer_is_marked_and_its_neighbours_are_not(size):
    log = with_norms(lambda step: [1] * 6 + [size if step >= 12 else 1, 1])
    assert marks(log) == {"head": [("exploding", 12, 19)]}


def test_one_step_in_thousands_keeps_its_cell_and_its_mark_at_any_zoom():
    prepared = PreparedRun(
        with_norms(lambda s: [1e4 if 1500 <= s < 1502 else 1, 0] + [1] * 6, 2000)
    )
    whole = prepared.view("layers", False)["panels"]
    for panels in (whole, prepared.zoomed("layers", (1500, 1510), False)["panels"]):
        cells, points = panels["layers:gradient"]["charts"][0]["marks"]
        assert np.max(cells["values"]) == 1e4
        assert (points["label"], points["x"][0], set(points["y"])) == ("exploding", 1500, {0})


def test_observations_give_the_weights_and_fill_the_gaps():
    log = with_norms(lambda step: [3, 4] * 4, 2)
    structure = {"names": [tensor["name"] for tensor in tensors()], "shapes": [[4]] * 8}
    structure |= {"dtypes": ["float32"] * 8, "depths": [0] * 8}
    structure |= {key: [True] * 8 for key in ("in_layer", "registered", "optimized")}
    sizes = {"gradient_norms": [6, 8] * 4, "weight_norms": [5, 12] * 4}
    log.add({"step": 5, "observations": {"tensors": structure, **sizes}})
    health = Health(Readings(log))
    assert health.gradients.steps.tolist() == [0, 1, 5]
    assert health.gradients.norms[:, 0].tolist() == [5, 5, 10]
    assert health.weights.norms.tolist() == [[13] * 4]
    log.add({"step": 9, "observations": {"weight_norms": [10, 24] + [5, 12] * 3}})
    (chart,) = PreparedRun(log).view("layers", False)["panels"]["layers:weight"]["charts"]
    assert chart["marks"][0]["values"] == [[1, 1, 1, 1], [2, 1, 1, 1]]


@pytest.mark.parametrize(
    ("norms", "expected"),
    [
        ([2e-3, 1, 1, 1], {}),
        ([5e-5, 1, 1, 1], {"fc1": "vanishing"}),
        ([1e-9, 1e-9, 1e-9, 1e-9], {}),
        ([0.02, 1, 1, 99], {}),
        ([0.02, 0.0005, 1, 101], {"fc2": "vanishing", "head": "exploding"}),
    ],
)
def test_the_probe_and_the_drills_judge_the_same_norms_alike(norms, expected):
    # The probe has no reference here, which equals a first gradient of length 1.
    steps = [[norm / math.hypot(*norms) for norm in norms]] + [norms] * 999
    log = with_norms(lambda step: [part for norm in steps[step] for part in (norm, 0)])
    assert {layer: found[0][0] for layer, found in marks(log).items()} == expected

    model = nn.ModuleDict({layer: nn.Linear(1, 1, bias=False) for layer in LAYERS})
    for parameter, norm in zip(model.parameters(), norms, strict=True):
        parameter.grad = torch.full_like(parameter, norm)
    assert {layer.name: layer.status for layer in probes.gradients(model).problems} == expected

    by_layer = dict(zip(LAYERS, np.transpose(steps).tolist(), strict=True))
    run = TrainingHistory(layer_norms=by_layer, reached=set(LAYERS))
    assert expected == {
        layer["layer_name"]: verdict
        for layer in run.gradient_stats()
        for verdict in ("exploding", "vanishing")
        if layer[f"is_{verdict}"]
    }


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_marks_do_not_depend_on_the_scale_of_the_loss(scale):
    steps = [[1e-5 * scale, scale, scale, scale * (1e3 if s >= 12 else 1)] for s in range(20)]
    log = with_norms(lambda step: [part for norm in steps[step] for part in (norm, 0)])
    assert marks(log) == {"fc1": [("vanishing", 0, 19)], "head": [("exploding", 12, 19)]}
    by_layer = dict(zip(LAYERS, np.transpose(steps).tolist(), strict=True))
    run = TrainingHistory(layer_norms=by_layer, reached=set(LAYERS))
    verdicts = [(layer["is_vanishing"], layer["is_exploding"]) for layer in run.gradient_stats()]
    assert verdicts == [(True, False), (False, False), (False, False), (False, True)]


def summed_regression():
    torch.manual_seed(0)
    x = torch.randn(256, 8, dtype=torch.float64)
    y = 10 * x.sum(1, keepdim=True)
    model = nn.Sequential(nn.Linear(8, 16), nn.ELU(), nn.Linear(16, 1)).double()
    return model, x, lambda output: nn.functional.mse_loss(output, y, reduction="sum")


@pytest.mark.parametrize(("rate", "explodes"), [(3e-6, False), (1e-3, True)])
def test_a_summed_loss_is_marked_only_if_its_run_explodes(rate, explodes, tmp_path):
    model, x, loss_of = summed_regression()
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    cockpit = Cockpit(model, tmp_path / "run", optimizer=optimizer, quantities=[GradNorm(1)])
    for step in range(5 if explodes else 150):
        optimizer.zero_grad()
        loss = loss_of(model(x))
        with cockpit(step):
            loss.backward()
        optimizer.step()
    cockpit.close()
    log = read_log(tmp_path / "run")
    losses, norms = (log.vitals[key].values for key in ("loss", "grad_norm"))
    assert np.median(norms) > 100 and max(norms) < math.inf
    assert losses[-1] > 100 * losses[0] if explodes else losses[-1] < losses[0] / 10
    found = {name for layer in marks(log).values() for name, _, _ in layer}
    assert "exploding" in found if explodes else not found


def test_the_probe_sets_a_gradient_against_its_loss():
    model, x, loss_of = summed_regression()
    healthy = probes.gradients(model, x, loss=loss_of)
    assert healthy.ok and healthy.norm > 1000
    chaotic = nn.Sequential(*(m for _ in range(80) for m in (nn.Linear(8, 8), nn.Tanh())))
    for layer in chaotic[::2]:
        nn.init.orthogonal_(layer.weight, gain=3)
    found = probes.gradients(chaotic.double(), x, loss=lambda output: output.square().mean())
    assert found["0"].status == "exploding"


def test_a_finding_marks_layers_that_a_healthy_network_may_have():
    early, late = [3e-4, 0, 1, 0, 1, 0, 1, 0], [0.1, 0, 1, 0, 1, 0, 50, 0]
    log = with_norms(lambda step: early if step < 12 else late)
    for code, marked in [
        ("overfitting", []),
        ("vanishing_gradients", ["fc1"]),
        ("lr_too_high", ["fc1", "head"]),
    ]:
        log.add({"step": 0, "finding": {"code": code, "severity": "warning"}})
        health = Health(Readings(log))
        is_marked = (health.exploding | health.vanishing).any(axis=0)
        assert np.array(LAYERS)[is_marked].tolist() == marked
