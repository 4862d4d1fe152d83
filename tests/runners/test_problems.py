import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

from cockpit import memory
from cockpit.quantities import GradNorm, Loss, NormTest
from cockpit.runners.problems import analytic, describe_problems, get_problem, text
from cockpit.runners.problems.catalogue import BUILT_IN
from cockpit.runners.problems.image_networks import negative_elbo
from tests.runners.data_files import write_all
from tests.runners.running import run, sgd_runner

CPU = torch.device("cpu")
# Parameters, default batch size, epochs and L2 strength, as DeepOBS has them.
PUBLISHED = {
    "quadratic_deep": (100, 128, 100, None),
    "two_d_branin two_d_beale two_d_rosenbrock": (2, None, None, None),
    "mnist_logreg fmnist_logreg": (7_850, 128, 50, None),
    "mnist_mlp fmnist_mlp": (1_336_610, 128, 100, None),
    "mnist_2c2d fmnist_2c2d": (3_274_634, 128, 100, None),
    "mnist_vae": (10_151_489, 64, 50, None),
    "fmnist_vae": (10_151_489, 64, 100, None),
    "cifar10_3c3d svhn_3c3d": (895_210, 128, 100, 2e-3),
    "cifar100_3c3d": (918_340, None, None, 2e-3),
    "cifar10_vgg16": (134_301_514, None, None, 5e-4),
    "cifar10_vgg19": (139_611_210, None, None, 5e-4),
    "cifar100_vgg16": (134_670_244, None, None, 5e-4),
    "cifar100_vgg19": (139_979_940, None, None, 5e-4),
    "cifar100_allcnnc": (1_387_108, 256, 350, 5e-4),
    "svhn_wrn164": (2_748_890, 128, 160, 5e-4),
    "cifar100_wrn164": (2_772_020, 128, 160, 5e-4),
    "cifar100_wrn404": (8_972_340, 128, 160, 5e-4),
    "tolstoi_char_rnn": (285_523, 50, 200, None),
}


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    write_all(folder := tmp_path_factory.mktemp("data"))
    return folder


def test_sizes_and_defaults_are_the_published_ones():
    described = {record.name: record for record in describe_problems()}
    for names, expected in PUBLISHED.items():
        for name in names.split():
            record = described[name]
            found = record.parameters, record.batch_size, record.num_epochs
            assert (*found, get_problem(name).l2_reg) == expected


@pytest.mark.parametrize("problem", [p for p in BUILT_IN if p.parameters], ids=lambda p: p.name)
def test_the_stated_parameter_count_is_the_networks(problem):
    with torch.device("meta"):
        net = problem.network()
    assert sum(p.numel() for p in net.parameters() if p.requires_grad) == problem.parameters


class FirstBatches:
    def __init__(self, source, count):
        self.source, self.count = source, count

    def steps(self, batch_size):
        return min(self.count, self.source.steps(batch_size))

    def batches(self, batch_size):
        batches = self.source.batches(batch_size)
        return (next(batches) for _ in range(self.steps(batch_size)))


def shortened(problem, steps):
    """That many training steps, and one batch for each evaluation."""

    def data(data_dir):
        whole = problem.data(data_dir)
        counts = {"train": steps, "valid": 1, "test": 1, "train_eval": 1}
        splits = {phase: FirstBatches(whole.source(phase), n) for phase, n in counts.items()}
        return replace(whole, **splits)

    return replace(problem, data=data)


def take_tracked_step(problem, data_dir, quantities, steps):
    runner = sgd_runner(quantities)
    options = {"batch_size": 2, "num_epochs": 1, "track_interval": 2, "data_dir": data_dir}
    result = run(runner, shortened(problem, steps), lr=1e-6, **options)
    assert not result["diverged"]
    values = runner.cockpit.output[0]
    assert values["mini_batch_loss"] == pytest.approx(result["minibatch_train_losses"][0])
    assert 0 < values["norm_test"] < math.inf
    return values, runner.cockpit.history.meta["parameters"]


@pytest.mark.sampled(5)
@pytest.mark.filterwarnings("error::cockpit.CockpitWarning")
@pytest.mark.parametrize("name", [p.name for p in BUILT_IN if "vgg" not in p.name])
def test_takes_tracked_steps(name, data_dir):
    values, tensors = take_tracked_step(get_problem(name), data_dir, "economy", steps=2)
    for key in "inner_product_test", "orthogonality_test", "alpha":
        assert math.isfinite(values[key]), key
    assert sum(values["hist_1d"]) == 2 * sum(math.prod(tensor["shape"]) for tensor in tensors)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::cockpit.CockpitWarning")
def test_each_vgg_takes_a_tracked_step(data_dir, monkeypatch):
    # All of "economy" takes over a minute on 134 million parameters. One at a time takes 7 GB, but
    # Cockpit would want more than twice that to be free, whatever the other tests hold just then.
    monkeypatch.setattr(memory, "free", lambda _: 2**36)
    for name in (problem.name for problem in BUILT_IN if "vgg" in problem.name):
        quantities = [Loss, GradNorm, NormTest]
        values, tensors = take_tracked_step(get_problem(name), data_dir, quantities, steps=1)
        assert len(values["grad_norm"]) == len(tensors) == 2 * int(name[-2:])
        assert math.isfinite(values["norm_test"])


def test_the_quadratics_matrix():
    matrix = analytic.deep_spectrum_matrix()
    found = np.trace(matrix), np.linalg.eigvalsh(matrix)[-1], matrix[0, 0]
    assert found == pytest.approx((477.6123, 53.12902, 6.221429), rel=1e-6)


def test_sgd_reaches_the_quadratics_baseline():
    # On the published scale, which is 50 times ours, ten seeds give 87.46 ± 0.13.
    result = run(sgd_runner([]), "quadratic_deep", lr=50 * 1.585e-2)
    assert 50 * result["test_losses"][-1] == pytest.approx(87.46, abs=3 * 0.13)


@pytest.mark.parametrize(
    ("name", "start", "minimiser", "minimum"),
    [
        ("branin", 95.84465, (math.pi, 2.275), 0.397887),
        ("beale", 169680.83, (3.0, 0.5), 0),
        ("rosenbrock", 158.5, (1.0, 1.0), 0),
    ],
)
def test_two_d_surfaces(name, start, minimiser, minimum):
    result = run(sgd_runner(), f"two_d_{name}", batch_size=5000, num_epochs=0)
    assert result["test_losses"] == [pytest.approx(start, rel=1e-5)]
    assert getattr(analytic, name)(*torch.tensor(minimiser)) == pytest.approx(minimum, abs=1e-5)


def test_logistic_regression_starts_at_chance(data_dir):
    result = run(sgd_runner(), "mnist_logreg", data_dir=data_dir, batch_size=8, num_epochs=0)
    assert result["test_losses"] == [pytest.approx(math.log(10))]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["digits_mlp", "digits_cnn"])
def test_the_digits_are_learnt(name):
    assert run(sgd_runner([]), name, lr=0.2, num_epochs=10)["test_accuracies"][-1] > 0.9


def test_layer_names_and_initial_weights():
    names = [name for name, _ in get_problem("cifar10_3c3d").network().named_parameters()]
    assert names[::2] == [
        *("conv1.0.weight", "conv2.0.weight", "conv3.1.weight"),
        *("dense1.weight", "dense2.weight", "dense3.weight"),
    ]
    layer = get_problem("mnist_2c2d").network().dense1
    assert layer.weight.abs().max() <= 0.1
    assert layer.weight.std().item() == pytest.approx(0.05 * 0.8796, rel=0.01)
    assert (layer.bias == 0.05).all()


def test_the_penalty_spares_biases_and_batch_norm(data_dir):
    def first_loss(l2_reg):
        torch.manual_seed(0)
        task = get_problem("svhn_wrn164").build(2, l2_reg, data_dir, CPU)
        return next(task.batches("test"))().loss.item(), task.net

    (plain, net), (penalised, _) = first_loss(0.0), first_loss(None)
    layers = (layer for layer in net.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    squares = sum(layer.weight.square().sum().item() for layer in layers)
    assert penalised - plain == pytest.approx(0.5 * 5e-4 * squares, rel=1e-4)


def test_the_autoencoders_loss():
    image, guess = torch.rand(2, 3, 1, 4, 4)
    mean, log_std = torch.randn(2, 3, 8)
    divergence = kl_divergence(Normal(mean, log_std.exp()), Normal(0, 1)).sum(1)
    expected = (image - guess).square().sum((1, 2, 3)) + divergence
    torch.testing.assert_close(negative_elbo((guess, mean, log_std), image), expected)


def test_the_rnn_carries_its_state_through_a_pass_and_no_further(data_dir):
    problem = get_problem("tolstoi_char_rnn")
    task = problem.build(2, None, data_dir, CPU)
    passes = [[forward().loss.item() for forward in task.batches("test")] for _ in range(2)]
    batches = problem.data(data_dir).source("test").batches(2)
    inputs, targets = (torch.cat(parts, 1) for parts in zip(*batches, strict=True))
    at_once = problem.loss(task.net(inputs)[0][:, 50:], targets[:, 50:].contiguous())
    assert passes[0] == passes[1]
    assert passes[0][1] == pytest.approx(at_once.mean().item(), rel=1e-6)


def test_the_gpt_does_not_look_ahead():
    net, tokens = text.GPT(10, depth=1), torch.arange(8)[None]
    changed = tokens.index_fill(1, torch.tensor(5), 9)
    assert (net(tokens) != net(changed)).any(-1).tolist() == [[False] * 5 + [True] * 3]


def test_the_manual_lists_every_problem():
    manual = (Path(__file__).parents[2] / "docs" / "problems.md").read_text(encoding="utf-8")
    for problem in BUILT_IN:
        (row,) = (line for line in manual.splitlines() if line.startswith(f"| `{problem.name}` "))
        assert problem.parameters is None or f" {problem.parameters:,} " in row
