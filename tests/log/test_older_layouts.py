import math
from pathlib import Path

import pytest

from cockpit.log import LogError, LogWarning, read_log
from tests.log.samples import FIXTURES

REAL_LOGS = Path(__file__).parents[2] / "../shared/logs"


def test_the_2020_layout():
    log = read_log(FIXTURES / "layout_2020")
    assert list(log.steps) == [0, 2, 10]
    assert log.series("mini_batch_loss").values == [2.25, 2.0, 1.25]
    assert math.isnan(log.steps[10]["alpha"])
    assert log.metrics == {
        0: {"epoch_count": 0, "valid_loss": 2.5},
        12: {"epoch_count": 1, "my_metric": 0.5},
    }
    assert log.meta["parameters"] == []


def test_the_1_0_layout():
    log = read_log(FIXTURES / "layout_1_0")
    assert log.steps[0] == {
        "alpha": -0.5,
        "mini_batch_loss": 2.25,
        "grad_norm": [3.0, 4.0],
        "hist_1d": [5.0, 3.0],
        "edges": [-1.0, 0.0, 1.0],
        "hist_2d": [[5], [3]],
        "x_edges": [-1.0, 0.0, 1.0],
        "y_edges": [-2.0, 2.0],
        "MyQuantity": 7.5,
    }
    assert log.steps[2] == {"mini_batch_loss": 2.0}
    assert "skipped" in log.notes[2]["alpha"]
    assert log.metrics == {0: {"learning_rate": 0.125}}


def test_a_cut_off_older_log_gives_its_whole_steps(tmp_path):
    text = (FIXTURES / "layout_2020.json").read_text()
    (tmp_path / "run.json").write_text(text[: text.index("my_metric")])
    with pytest.warns(LogWarning, match="3 whole records"):
        assert list(read_log(tmp_path / "run").steps) == [0, 2, 10]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"0": {"Loss": 1}, "x": {}}', '"x" is not a step number'),
        ('{"0": [1]}', "step 0 must hold an object"),
        ('{"0": {"GradHist2d": {"hist": []}}}', 'GradHist2d must hold "hist" and "edges"'),
        ('{"0": {"Loss": "1.5"}}', '"mini_batch_loss" must be a number'),
    ],
)
def test_damage_is_named(tmp_path, text, cause):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(LogError, match=cause):
        read_log(tmp_path / "run")


@pytest.mark.skipif(not REAL_LOGS.is_dir(), reason="the real logs are not part of the project")
@pytest.mark.parametrize(
    ("name", "steps", "key", "first"),
    [
        ("2020_cifar10_layerwise", 1, "param_groups", 12),
        ("2020_mnist_logreg", 176, "norm_test", 0.57696),
        ("2020_quadratic_deep", 100, "max_ev", 1.05635),
        ("2020_two_d_quadratic", 20, "alpha", 0.93607),
        ("v1.0.2_fmnist_mlp", 20, "orthogonality_test", 0.83011),
    ],
)
def test_real_logs(name, steps, key, first):
    log = read_log(REAL_LOGS / name)
    values = log.steps[0]
    assert len(log.steps) == steps
    assert values[key] == pytest.approx(first, abs=1e-5)
    assert all(key.islower() for key in values)
    assert "valid_loss" in log.metrics[0].keys() - values.keys()
    if "hist_2d" in values:
        assert len(values["hist_2d"]) + 1 == len(values["x_edges"])
        assert len(values["hist_2d"][0]) + 1 == len(values["y_edges"])
