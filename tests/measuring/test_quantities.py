"""What the shared cases do not cover: options, edge cases, and the quantities beyond the paper."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cockpit import Cockpit, CockpitWarning
from cockpit import quantities as q
from tests import reference
from tests.harness import assert_close, cross_entropies
from tests.measuring.cases.parts import Net
from tests.measuring.loops import SIZE, Run, network, observed, plain_step

pytestmark = pytest.mark.filterwarnings("error::cockpit.CockpitWarning")


def hessian_at(run, step):
    model, x, y = run.moments[step]
    return reference.dense_hessian(lambda: F.cross_entropy(model(x), y), [*model.parameters()])


def one_step(model, x, y, quantities, info=None):
    cockpit = Cockpit(model, None, 1, quantities=quantities)
    with cockpit(0, info):
        F.cross_entropy(model(x), y).backward()
    cockpit.close()
    return cockpit.output.get(0, {}), cockpit.notes.get(0, {})


def test_the_configurations_build_on_each_other():
    economy, business, full = (
        set(observed(quantities=name).cockpit.output[0]) for name in ("economy", "business", "full")
    )
    assert economy == {
        *("mini_batch_loss", "time", "grad_norm", "d2init", "update_size", "update_ratio", "alpha"),
        *("norm_test", "inner_product_test", "orthogonality_test", "noise_scale"),
        *("hist_1d", "edges"),
    }
    assert business - economy == {"trace", "tic_diag"}
    assert full - business == {"max_ev", "hist_2d", "x_edges", "y_edges", "mean_gsnr"}


def test_parameters_and_update_ratio():
    run = observed(quantities=[q.Parameters, q.UpdateRatio])
    before, after = ([*run.moments[step][0].parameters()] for step in (1, 2))
    assert run.cockpit.output[1]["params"] == [p.tolist() for p in before]
    ratios = [((b - a).norm() / a.norm()).item() for a, b in zip(before, after, strict=True)]
    assert_close(run.cockpit.output[1]["update_ratio"], ratios, 1e-9, "ratio")


def test_top_samples_count_through_the_micro_batches_and_carry_ids():
    def take_step(model, optimizer, block, x, y):
        for rows in (range(5), range(5, SIZE)):
            with block({"sample_ids": [f"id{n}" for n in rows]}, last=rows.start > 0):
                (cross_entropies(model, x[rows], y[rows]).sum() / SIZE).backward()

    run = observed(take_step, quantities=[q.SampleInfluence(count=4)])
    norms, logged = np.linalg.norm(run.truth(0)[1], axis=1), run.cockpit.output[0]["top_samples"]
    assert logged["rows"] == np.argsort(-norms)[:4].tolist()
    assert logged["ids"] == [f"id{n}" for n in logged["rows"]]
    assert logged["norms"] == pytest.approx(norms[logged["rows"]])
    assert logged["median_norm"] == pytest.approx(np.median(norms))


def test_activations_of_modules_and_of_functions():
    def forward(m, x):
        return m.out(torch.tanh(m.hidden(m.relu(m.conv(x)).flatten(1))))

    model = Net(forward, conv=nn.Conv1d(1, 4, 2), relu=nn.ReLU(inplace=True))
    model.hidden, model.out = nn.Linear(12, 5), nn.Linear(5, 3)
    with torch.no_grad():
        model.conv.bias.copy_(torch.tensor([-99, 1, 1, 1]))
        model.hidden.weight.mul_(8)
    x, y = torch.randn(SIZE, 1, 4), torch.randint(3, (SIZE,))
    cockpit = Cockpit(model, None, 1, quantities=[q.Activations])
    for rows in (slice(0, 5), slice(5, SIZE)):
        with cockpit(0, last=rows.start > 0):
            F.cross_entropy(model(x[rows]), y[rows]).backward()

    before = model.conv(x).detach()
    squashed = model.hidden(before.relu().flatten(1)).tanh().detach()
    logged = cockpit.output[0]["activations"]
    assert list(logged) == ["conv", "relu", "hidden", "hidden:tanh", "out"]
    assert logged["conv"] == pytest.approx(
        {"mean": before.mean().item(), "std": before.std(correction=0).item()}
    )
    assert logged["relu"]["dead"] == 0.25
    saturated = (1 - squashed**2 < 1 - 0.99**2).double().mean().item()
    assert 0 < saturated < 1
    assert logged["hidden:tanh"]["saturated"] == pytest.approx(saturated)


@pytest.mark.parametrize(
    ("activation", "dead"),
    [(nn.ReLU(), 0.75), (nn.ReLU6(), 0.75), (nn.GELU(), 0.5), (nn.SiLU(inplace=True), 0.25)],
)
def test_the_quantity_and_diagnosis_find_the_same_units_dead(activation, dead):
    model = nn.Sequential(nn.Linear(2, 4), activation, nn.Linear(4, 3))
    with torch.no_grad():
        model[0].bias.copy_(torch.tensor([2, -2, -6, -10]))
    cockpit = Cockpit(model, None, 1, quantities=[q.Activations])
    loss = F.cross_entropy(model(torch.rand(SIZE, 2)), torch.randint(3, (SIZE,)))
    with cockpit(0):
        loss.backward()
    cockpit.close()
    assert cockpit.output[0]["activations"]["1"]["dead"] == dead
    assert cockpit.history.observations[0]["units"]["0"]["dead"] == dead


@pytest.mark.parametrize(
    ("options", "limit"),
    [({}, 2), ({"momentum": 0.9}, 3.8), ({"momentum": 0.9, "nesterov": True}, 3.8 / 2.8)],
)
def test_stability_of_sgd(options, limit):
    optimizer = partial(torch.optim.SGD, lr=0.3, **options)
    run = observed(optimizer=optimizer, quantities=[q.Stability(tolerance=1e-8)])
    top = np.linalg.eigvalsh(hessian_at(run, 2))[-1]
    assert run.cockpit.output[2]["stability"] == pytest.approx(top / (limit / 0.3))


def test_stability_of_adam():
    optimizer = partial(torch.optim.Adam, lr=0.01, betas=(0.8, 0.99), eps=1e-6)
    run = observed(optimizer=optimizer, quantities=[q.Stability(tolerance=1e-8)])
    first, second = (run.truth(step)[1].mean(0) ** 2 for step in (0, 1))
    v_hat = (0.99 * 0.01 * first + 0.01 * second) / (1 - 0.99**2)
    root = ((1 - 0.8**2) * (np.sqrt(v_hat) + 1e-6)) ** -0.5
    top = np.linalg.eigvalsh(root[:, None] * hessian_at(run, 2) * root)[-1]
    assert run.cockpit.output[2]["stability"] == pytest.approx(top / (3.6 / (0.2 * 0.01)))
    assert "first step" in run.cockpit.notes[0]["stability"]["skipped"]


def test_what_needs_the_optimizer_says_so():
    with pytest.warns(CockpitWarning, match="skips cabs, stability: .*optimizer="):
        one_step(network(), torch.randn(5, 4), torch.randint(3, (5,)), [q.CABS, q.Stability])


def test_the_spectrum_has_the_hessians_moments():
    run = observed(quantities=[q.HessSpectrum(nodes=20, probes=60)], steps=[0])
    logged, eigenvalues = run.cockpit.output[0]["spectrum"], np.linalg.eigvalsh(hessian_at(run, 0))
    nodes, weights = np.array(logged["nodes"]), np.array(logged["weights"])
    assert weights.sum() == pytest.approx(1)
    assert (nodes.min(), nodes.max()) == pytest.approx((eigenvalues[0], eigenvalues[-1]), rel=1e-3)
    assert weights @ nodes**2 == pytest.approx((eigenvalues**2).mean(), rel=0.15)
    assert run.cockpit.notes[0]["spectrum"] == {"method": ["estimate"]}


def toy(matrix, quantities, **options):
    """The loss ½ θᵀAθ, which has no samples."""
    model = Net(
        lambda m: m.theta @ matrix @ m.theta / 2, theta=nn.Parameter(torch.ones(len(matrix)))
    )
    return model, Cockpit(model, None, 1, quantities=quantities, **options)


def test_the_top_eigenvalue_is_the_algebraic_one_and_follows_a_crossing():
    matrix = torch.diag(torch.cat([torch.tensor([-50.0, 2, 1.9]), torch.rand(200)]))
    model, cockpit = toy(matrix, [q.HessMaxEV])
    for step, top in enumerate([2, 2.2]):
        matrix[2, 2] += 0.3 * step
        with cockpit(step):
            model().backward()
        assert cockpit.output[step]["max_ev"] == pytest.approx(top, rel=0.01)


def test_lanczos_restarts_when_its_basis_is_full(monkeypatch):
    monkeypatch.setattr("cockpit.engines.lanczos._BASIS_VALUES", 1)
    model, cockpit = toy(torch.diag(torch.linspace(0, 1, 100)), [q.HessMaxEV(tolerance=1e-4)])
    with cockpit(0):
        model().backward()
    assert cockpit.output[0]["max_ev"] == pytest.approx(1, rel=1e-4)


def test_a_loss_without_samples_has_curvature_and_no_noise():
    model, cockpit = toy(torch.tensor([[3.0, 1], [1, 3]]), "full")
    with pytest.warns(CockpitWarning, match="no samples"), cockpit(0):
        model().backward()
    assert cockpit.output[0]["trace"] == pytest.approx([6])
    assert cockpit.output[0]["max_ev"] == pytest.approx(4)
    assert "norm_test" not in cockpit.output[0]


@pytest.mark.parametrize(("rate", "alpha"), [(0.05, -0.9), (0.5, 0), (1, 1)])
def test_alpha_on_a_parabola_without_noise(rate, alpha):
    model = nn.Linear(1, 1, bias=False)
    optimizer, cockpit = (
        torch.optim.SGD(model.parameters(), rate),
        Cockpit(model, None, 1, quantities=[q.Alpha]),
    )
    for step in range(2):
        optimizer.zero_grad()
        with cockpit(step):
            F.mse_loss(model(torch.ones(4, 1)), torch.full((4, 1), 3.0)).backward()
        optimizer.step()
    assert cockpit.output[0]["alpha"] == pytest.approx(alpha, abs=1e-9)


def test_one_sample_has_a_histogram_and_curvature_but_no_variance():
    model, x, y = network(), torch.randn(1, 4), torch.tensor([1])
    with pytest.warns(CockpitWarning, match="one sample.*larger batch") as caught:
        values, notes = one_step(model, x, y, "full")
    assert len(caught) == 1
    gn = reference.sample_gradients(cross_entropies(model, x, y), [*model.parameters()])
    assert values["hist_1d"] == reference.histogram(gn, values["edges"]).tolist()
    assert {"trace", "max_ev", "tic_diag"} <= values.keys()
    assert all("skipped" in notes[key] for key in ("norm_test", "mean_gsnr", "noise_scale"))


def test_one_sequence_in_a_time_first_model_is_one_sample():
    model = Net(lambda m, x: m.out(m.rnn(x)[0]), rnn=nn.LSTM(4, 3), out=nn.Linear(3, 3))
    cockpit = Cockpit(model, None, 1, quantities=[q.NormTest])
    with pytest.warns(CockpitWarning, match="one sample"), cockpit(0):
        model(torch.randn(6, 1, 4)).square().mean().backward()


def test_fixed_ranges_send_outliers_to_the_outer_bins():
    quantities = [
        q.GradHist1d(bins=7, range=(-0.05, 0.2)),
        q.GradHist2d(bins=(3, 4), range=((-0.1, 0.1), (0, 0.2)), per_tensor=True),
    ]
    run = observed(quantities=quantities)
    (_, gn, weights), logged = run.truth(1), run.cockpit.output[1]
    assert logged["edges"] == pytest.approx(np.linspace(-0.05, 0.2, 8))
    assert logged["hist_1d"] == reference.histogram(gn, logged["edges"]).tolist()
    edges = logged["x_edges"], logged["y_edges"]
    assert logged["hist_2d"] == reference.histogram_2d(gn, weights, *edges).tolist()
    assert (
        logged["param_1_hist_2d"]
        == reference.histogram_2d(gn[:, 24:30], weights[24:30], *edges).tolist()
    )


def test_the_range_adapts_and_holds_every_element():
    run = observed(quantities=[q.GradHist1d, q.GradHist2d(per_tensor=True)])
    gn, logged = run.truth(0)[1], run.cockpit.output[0]
    assert np.abs(gn).max() <= logged["edges"][-1] <= 1.5 * np.abs(gn).max()
    assert (
        np.abs(gn[:, :24]).max() <= logged["param_0_x_edges"][-1] <= 1.5 * np.abs(gn[:, :24]).max()
    )
    assert logged["edges"][50] == 0


@pytest.mark.slow
def test_a_large_histogram_is_an_estimate_within_one_percent_unless_exact():
    model = nn.Sequential(
        *(nn.Conv1d(30, 60, 9), nn.Tanh(), nn.Flatten(), nn.Linear(120, 700), nn.Tanh()),
        nn.Linear(700, 3),
    )
    x, y = torch.randn(64, 30, 10), torch.randint(3, (64,))
    parameters = list(model.parameters())
    gn = reference.sample_gradients(cross_entropies(model, x, y), parameters)
    assert gn.size > 2**22
    # A narrow range spreads the elements over all bins, which is the hard case.
    for limits in (None, (-0.02, 0.02)):
        for exact in (False, True):
            grid = q.GradHist2d(range=(limits, None), exact=exact)
            values, notes = one_step(model, x, y, [q.GradHist1d(range=limits, exact=exact), grid])
            edges = values["x_edges"], values["y_edges"]
            expected = {
                "hist_1d": reference.histogram(gn, values["edges"]),
                "hist_2d": reference.histogram_2d(gn, reference.flat(parameters), *edges),
            }
            for key, counts in expected.items():
                assert np.sum(values[key]) == gn.size
                distance = np.abs(values[key] - counts).sum() / (2 * gn.size)
                assert distance <= (0 if exact else 0.01)
                assert notes.get(key) == (None if exact else {"method": ["estimate"]})


@pytest.mark.usefixtures("float32")
def test_gradients_whose_squares_underflow_are_skipped_and_their_norm_is_right():
    def take_step(model, optimizer, block, x, y):
        with block():
            (F.cross_entropy(model(x), y) * 1e-26).backward()

    with pytest.warns(CockpitWarning, match="dtype"):
        run = Run(
            take_step, steps=[0], quantities=[q.GradNorm, q.NormTest, q.InnerTest, q.MeanGSNR]
        )
    assert set(run.cockpit.output[0]) == {"grad_norm"}
    expected = 1e-26 * np.array(run.expected(0)["grad_norm"])
    assert_close(run.cockpit.output[0]["grad_norm"], expected, 1e-4, "g")


class GradientAlignment(q.Quantity):
    """The share of samples whose gradient points the way of the batch's."""

    key = "alignment"
    needs = (q.Projections,)

    def compute(self, step):
        return (step[q.Projections] > 0).double().mean()


def test_a_quantity_of_the_users():
    run = observed(quantities=[GradientAlignment])
    gn = run.truth(1)[1]
    assert run.cockpit.output[1] == {"alignment": pytest.approx((gn @ gn.mean(0) > 0).mean())}


@pytest.mark.parametrize(
    ("compute", "cause"),
    [
        (lambda step: 1 / 0, "ZeroDivisionError"),
        (lambda step: object(), "object"),
        (lambda step: step[q.HessianTrace], "HessianTrace is missing from the quantity's `needs`"),
    ],
)
def test_a_quantity_that_fails_costs_only_itself_and_one_warning(compute, cause):
    broken = type("Broken", (q.Quantity,), {"key": "broken", "compute": staticmethod(compute)})
    with pytest.warns(CockpitWarning, match=f"skips broken: .*{cause}") as caught:
        run = observed(quantities=[broken, q.NormTest], strict=False)
    assert len(caught) == 1
    assert all(cause in notes["broken"]["skipped"] for notes in run.cockpit.notes.values())
    run.check(keys=["norm_test"])
    with pytest.raises((ZeroDivisionError, TypeError), match=r"division|object|needs"):
        Run(plain_step, quantities=[broken], strict=True)


def test_a_quantity_that_draws_random_numbers_leaves_training_alone():
    noisy = type("Noisy", (q.Quantity,), {"key": "x", "compute": lambda *_: torch.rand(())})
    assert 0 <= observed(quantities=[noisy]).cockpit.output[2]["x"] < 1
