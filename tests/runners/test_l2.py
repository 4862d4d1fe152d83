import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from cockpit import CockpitWarning
from cockpit.quantities import (
    CABS,
    Alpha,
    GradHist1d,
    GradNorm,
    HessMaxEV,
    HessTrace,
    InnerTest,
    Loss,
    MeanGSNR,
    NormTest,
    OrthoTest,
    TICDiag,
)
from cockpit.runners.problems import Data, Samples
from cockpit.runners.problems.catalogue import BUILT_IN
from cockpit.runners.problems.problem import cross_entropy
from tests import reference
from tests.runners.running import blobs, run, sgd_runner, tiny_net, tiny_problem

L2_REG, LR = 0.3, 0.2
QUANTITIES = (
    *(Loss, GradNorm, NormTest, InnerTest, OrthoTest, MeanGSNR, CABS, GradHist1d),
    *(HessTrace, TICDiag, HessMaxEV, Alpha),
)


def per_sample(logits, labels):
    return functional.cross_entropy(logits, labels, reduction="none")


@pytest.mark.parametrize("loss", [cross_entropy, per_sample])
def test_every_sample_carries_the_penalty(loss):
    torch.manual_seed(0)
    net, (inputs, labels) = tiny_net().double(), blobs(8, dtype=torch.float64)
    batch = Samples(inputs, labels)
    problem = tiny_problem(
        network=lambda: copy.deepcopy(net), data=lambda _: Data(batch, batch, batch), loss=loss
    )
    runner = sgd_runner(QUANTITIES)
    result = run(
        runner, problem, lr=LR, l2_reg=L2_REG, track_interval=1, cockpit_options={"strict": True}
    )
    found = runner.cockpit.output[0]

    def losses():
        squares = net[0].weight.square().sum() + net[2].weight.square().sum()
        return per_sample(net(inputs), labels) + 0.5 * L2_REG * squares

    def measure():
        return losses().detach().numpy(), reference.sample_gradients(losses(), parameters)

    parameters = list(net.parameters())
    sizes, start = [p.numel() for p in parameters], measure()
    values, gradients = start
    hessian = reference.dense_hessian(lambda: losses().mean(), parameters)
    expected = reference.first_order(gradients, values.mean(), sizes, LR)
    expected |= reference.second_order(hessian, gradients, sizes)
    losses().mean().backward()
    torch.optim.SGD(parameters, LR).step()
    expected["alpha"] = reference.alpha(-LR * gradients.mean(0), start, measure())

    for key in expected.keys() & {quantity.key for quantity in QUANTITIES} - {"max_ev"}:
        assert found[key] == pytest.approx(expected[key], rel=1e-6), key
    # Lanczos stops at one per cent.
    assert found["max_ev"] == pytest.approx(expected["max_ev"], rel=0.01)
    assert "trace" not in runner.cockpit.notes[0]
    assert ", plus the penalty's diagonal" in runner.cockpit.explain()
    histogram = reference.histogram(gradients, np.array(found["edges"]))
    assert found["hist_1d"] == histogram.tolist()
    for split in "train", "valid", "test":
        assert result[f"{split}_losses"][:2] == pytest.approx(
            [values.mean(), losses().mean().item()]
        )


@pytest.mark.slow
def test_the_trace_of_a_cifar_problem_is_exact():
    batch = Samples(torch.randn(2, 3, 32, 32), torch.tensor([3, 7]))
    (problem,) = (problem for problem in BUILT_IN if problem.name == "cifar10_3c3d")
    problem, traces = replace(problem, data=lambda _: Data(batch, batch, batch)), []
    for l2_reg in 0.0, L2_REG:
        runner = sgd_runner([HessTrace])
        run(runner, problem, l2_reg=l2_reg, batch_size=2, num_epochs=1, track_interval=1)
        assert "trace" not in runner.cockpit.notes.get(0, {})
        traces.append(runner.cockpit.output[0]["trace"])
    added = [L2_REG * p.numel() * (p.ndim > 1) for p in problem.network().parameters()]
    assert traces[1] == pytest.approx(np.add(traces[0], added), rel=1e-4)


def test_a_problem_without_a_penalty_says_that_it_ignores_one():
    with pytest.warns(CockpitWarning, match="l2_reg=0.5 has no effect"):
        result = run(sgd_runner(), "quadratic_deep", l2_reg=0.5, num_epochs=0)
    assert result["test_losses"] == [pytest.approx(7.068935, abs=1e-6)]
