import sys
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from cockpit.runners.problems import (
    Data,
    describe_problems,
    get_problem,
    register_problem,
    registry,
)
from tests.runners.running import blobs, run, sgd_runner, tiny_net, tiny_problem


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


class OldStyle:
    """The tiny problem, in DeepOBS's interface."""

    def __init__(self, batch_size, l2_reg=0.0):
        self._batch_size, self._l2_reg = batch_size, l2_reg

    def set_up(self):
        self.net = tiny_net()

    def _start(self, data, rows):
        self._batches = ((data[0][r], data[1][r]) for r in rows.split(self._batch_size))

    def train_init_op(self):
        self._start(blobs(), torch.randperm(24))

    def train_eval_init_op(self):
        self._start(blobs(), torch.arange(24))

    valid_init_op = test_init_op = train_eval_init_op

    def get_batch_loss_and_accuracy_func(self):
        inputs, labels = next(self._batches)

        def closure():
            logits = self.net(inputs)
            squares = sum(p.square().sum() for p in self.net.parameters() if p.ndim > 1)
            loss = functional.cross_entropy(logits, labels) + 0.5 * self._l2_reg * squares
            return loss, (logits.argmax(1) == labels).float().mean().item()

        return closure


@pytest.mark.parametrize(
    "problem", [OldStyle, OldStyle(8, 0.1), f"{__name__}:OldStyle"], ids=["class", "object", "path"]
)
def test_a_deepobs_style_problem_gives_what_the_same_problem_as_data_gives(problem):
    old, new = sgd_runner("business"), sgd_runner("business")
    options = {"batch_size": 8, "num_epochs": 2, "l2_reg": 0.1, "track_interval": 3}
    found, expected = run(old, problem, **options), run(new, tiny_problem(), **options)
    assert found["testproblem"] == "OldStyle"
    for key in "train_losses", "train_accuracies", "minibatch_train_losses":
        assert found[key] == pytest.approx(expected[key])
    for key in "norm_test", "alpha", "trace":
        assert old.cockpit.output[3][key] == pytest.approx(new.cockpit.output[3][key], rel=1e-4)


def test_an_object_keeps_its_own_settings():
    assert run(sgd_runner(), OldStyle(12), num_epochs=1)["batch_size"] == 12
    with pytest.raises(ValueError, match="built with batch_size 12, not 8"):
        run(sgd_runner(), OldStyle(12), num_epochs=1, batch_size=8)
    with pytest.raises(ValueError, match=r"built with l2_reg 0\.0, not 0\.1"):
        run(sgd_runner(), OldStyle(12), num_epochs=1, l2_reg=0.1)


def test_a_module_with_a_class_of_its_name(tmp_path, monkeypatch):
    source = f"from {__name__} import OldStyle\nclass my_blobs(OldStyle): ...\n"
    (tmp_path / "my_blobs.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    result = run(sgd_runner(), "my_blobs", batch_size=8, num_epochs=0)
    del sys.modules["my_blobs"]
    assert result["testproblem"] == "my_blobs"


def test_registered_problems_are_described_and_run_by_name():
    assert register_problem(OldStyle) is OldStyle
    register_problem(replace(get_problem("digits_mlp"), batch_size=600), "wide_batches")
    old, wide = describe_problems()[-2:]
    assert (old.name, old.description) == ("OldStyle", OldStyle.__doc__)
    assert wide[:5] == ("wide_batches", "digits", 17_226, 600, 20)
    result = run(sgd_runner(), "wide_batches", num_epochs=1)
    assert (result["testproblem"], result["batch_size"]) == ("wide_batches", 600)


def test_bad_problems_are_refused():
    with pytest.raises(ValueError, match="digits_mlp is a built-in problem"):
        register_problem(tiny_problem(name="digits_mlp"))
    with pytest.raises(ValueError, match="also a folder's"):
        tiny_problem(name="../up")
    with pytest.raises(TypeError, match="returns a new module"):
        tiny_problem(network=tiny_net())


def test_a_regression_on_datasets_has_no_accuracy():
    inputs, _ = blobs()
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    problem = tiny_problem(
        network=lambda: nn.Linear(4, 1),
        data=lambda _: Data(dataset, dataset, dataset),
        loss=nn.MSELoss(),
    )
    runner = sgd_runner()
    result = run(runner, problem, batch_size=7, num_epochs=20, train_log_interval=1)
    assert len(result["minibatch_train_losses"]) == 20 * 3
    assert result["test_losses"][-1] < 1e-3
    assert "test_accuracies" not in result
    assert not runner.cockpit.history.series("test_accuracy").steps
