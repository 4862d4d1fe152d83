"""Train a case with and without Cockpit, and compare what it logged with brute force."""

import copy
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cockpit import Cockpit
from cockpit import quantities as q
from tests import reference

STEPS = 3
LR = 0.05
CALL, ROW_OF_A_CALL, PAIR = "a call", "a row of one of several calls", "a pair of rows"


def cross_entropies(model, x, y):
    return F.cross_entropy(model(x), y, reduction="none")


@dataclass
class Case:
    model: nn.Module
    # One micro-batch, as the arguments after `model` of the next two.
    batch: Callable
    # ℓₙ, scaled so that their mean is the loss.
    losses: Callable = cross_entropies
    # The user's code. By default `lossfunc(model(x), y)`, or else the mean of `losses`.
    loss: Callable | None = None
    lossfunc: nn.Module | None = None
    info: Callable | None = None
    # gₙ, where that is not ∇ℓₙ.
    shares: Callable | None = None
    # Whether Cockpit can find ℓₙ, without which alpha is an estimate.
    reveals_losses: bool = True
    # The axis that Cockpit must say it guessed, where the model treats all positions alike.
    guessed_axis: int | None = None
    # What Cockpit must say a sample is, where that is not a row of one batch.
    sample: str | None = None
    # Whether a parameter may fall to the autograd engine.
    slow: bool = False
    diagonal: bool | None = None  # whether BackPACK must, or must not, give the diagonal
    optimizer: Callable = lambda parameters: torch.optim.SGD(parameters, LR)
    options: dict = field(default_factory=dict)
    # For a model too large for a dense Hessian, the tensors whose block of it is tested.
    curvature_of: list | None = None
    # For the reference, the same model without what brute force cannot differentiate.
    plain: Callable = lambda model: model
    tolerance: float = 1e-6

    def user_loss(self, model, *batch):
        if self.loss is not None:
            return self.loss(model, *batch)
        if self.lossfunc is not None:
            return self.lossfunc(model(batch[0]), batch[1])
        return self.losses(model, *batch).mean()


def classes(*shape, count=3):
    return lambda: (torch.randn(*shape), torch.randint(count, shape[:1]))


def first_order_quantities():
    return [
        *q.configuration("economy"),
        *(q.MeanGSNR, q.EarlyStopping, q.CABS, q.GradHist2d, q.SampleInfluence),
    ]


def at_first(step):
    return step == 0


def curvature_quantities():
    tic = q.TICDiag(at_first, fallback=q.TICTrace())
    return [tic, *(kind(at_first) for kind in (q.HessTrace, q.HessMaxEV, q.BatchSharpness))]


def _generators():
    kind = torch.accelerator.current_accelerator(check_available=True)
    return [torch] if kind is None else [torch, torch.get_device_module(kind)]


def random_state():
    return [generator.get_rng_state() for generator in _generators()]


def rewind(state):
    for generator, own in zip(_generators(), state, strict=True):
        generator.set_rng_state(own)


@dataclass
class Moment:
    """The model and the generator just before a step's forward pass."""

    model: nn.Module
    random: list
    batch: tuple


def train(make_case, steps=STEPS, **options):
    """Without `quantities`, no Cockpit is made."""
    torch.manual_seed(0)
    case = make_case()
    pristine, optimizer = copy.deepcopy(case.model), case.optimizer(case.model.parameters())
    cockpit, moments = None, []
    if "quantities" in options:
        target = case.model if case.lossfunc is None else [case.model, case.lossfunc]
        cockpit = Cockpit(target, None, 1, optimizer=optimizer, **{**case.options, **options})
    for step in range(steps):
        batch = case.batch()
        pristine.load_state_dict(case.model.state_dict())
        moments.append(Moment(case.plain(copy.deepcopy(pristine)), random_state(), batch))
        optimizer.zero_grad()
        loss = case.user_loss(case.model, *batch)
        info = case.info and case.info(case.model, *batch)
        with cockpit(step, info) if cockpit else nullcontext():
            loss.backward()
        optimizer.step()
    if cockpit:
        cockpit.close()
    return case, cockpit, moments, training_state(case.model)


def training_state(model):
    gradients = [p.grad.to_dense() for p in model.parameters() if p.grad is not None]
    return [*model.state_dict().values(), *gradients, *random_state()]


def assert_identical(state, other):
    assert len(state) == len(other)
    for a, b in zip(state, other, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def tracked(model, cockpit):
    names = [entry["name"] for entry in cockpit.history.meta["parameters"]]
    return [model.get_parameter(name) for name in names]


def brute_force(case, moment, cockpit):
    """L, ℓₙ, gₙ and θ."""
    parameters = tracked(moment.model, cockpit)
    model_state = copy.deepcopy(moment.model.state_dict())
    rewind(moment.random)
    losses = case.losses(moment.model, *moment.batch)
    if case.shares is None:
        gn = reference.sample_gradients(losses, parameters)
    else:
        moment.model.load_state_dict(model_state)
        rewind(moment.random)
        gn = case.shares(moment.model, parameters, *moment.batch)
    moment.model.load_state_dict(model_state)
    losses = losses.detach().cpu().double().numpy()
    return losses.mean(), losses, gn, reference.flat(parameters)


def assert_close(logged, expected, tolerance, what):
    scale = np.abs(expected).max()
    np.testing.assert_allclose(logged, expected, tolerance, tolerance * 1e-3 * scale, err_msg=what)


def assert_same_counts(counts, expected, gn, what):
    # A gradient that is zero but for rounding may fall on either side of the edge at zero.
    undecided = np.count_nonzero(np.abs(gn) < 1e-12 * np.abs(gn).max()) - np.count_nonzero(gn == 0)
    assert np.sum(counts) == gn.size, what
    assert np.abs(np.array(counts) - expected).sum() <= 2 * undecided, what


def check_first_order(case, cockpit, moments):
    sizes = [p.numel() for p in tracked(case.model, cockpit)]
    truth = [brute_force(case, moment, cockpit) for moment in moments]
    for step, (loss, losses, gn, weights) in enumerate(truth):
        logged, notes = cockpit.output[step], cockpit.notes.get(step, {})
        expected = reference.first_order(gn, loss, sizes, cockpit.metrics[step]["learning_rate"])
        expected["d2init"] = reference.norms(weights - truth[0][3], sizes)
        if step + 1 < len(truth):
            _, next_losses, next_gn, next_weights = truth[step + 1]
            update = next_weights - weights
            known = case.reveals_losses
            ends = (losses if known else None, gn), (next_losses if known else None, next_gn)
            expected["update_size"] = reference.norms(update, sizes)
            expected["alpha"] = reference.alpha(update, *ends)
            assert ("estimate" in notes.get("alpha", {}).get("method", ())) != known
        for key, value in expected.items():
            assert key in logged, f"{key} at step {step}: {notes.get(key)}"
            assert_close(logged[key], value, case.tolerance, f"{key} at step {step}")
        expected_note = {"method": ["coupled"]} if case.shares else None
        if case.guessed_axis is not None:
            axis = {"batch_axis": case.guessed_axis, "batch_size": len(gn)}
            expected_note = {"method": ["guessed"], **axis}
        if case.sample is not None:
            expected_note = {**(expected_note or {}), "sample": case.sample, "batch_size": len(gn)}
        assert notes.get("norm_test") == expected_note
        assert "grad_norm" not in notes
        if gn.size <= 2**22 and case.tolerance <= 1e-6:
            assert_same_counts(
                logged["hist_1d"], reference.histogram(gn, logged["edges"]), gn, "1d"
            )
            grid = reference.histogram_2d(gn, weights, logged["x_edges"], logged["y_edges"])
            assert_same_counts(logged["hist_2d"], grid, gn, "2d")


def check_curvature(case, cockpit, moment):
    parameters = tracked(moment.model, cockpit)
    _, _, gn, _ = brute_force(case, moment, cockpit)
    rewind(moment.random)
    hessian = reference.dense_hessian(
        lambda: case.losses(moment.model, *moment.batch).mean(), parameters
    )
    expected = reference.second_order(hessian, gn, [p.numel() for p in parameters])
    logged, notes = cockpit.output[0], cockpit.notes[0]
    assert_close(logged["batch_sharpness"], expected["batch_sharpness"], case.tolerance, "gHg")
    assert logged["max_ev"] == pytest.approx(expected["max_ev"], rel=0.01)
    if "trace" in notes:
        assert notes["trace"]["method"] == ["estimate"]
        assert abs(sum(logged["trace"]) - sum(expected["trace"])) <= 4 * notes["trace"]["stderr"]
        assert "skipped" in notes["tic_diag"]
        assert "estimate" in notes["tic_trace"]["method"]
    else:
        assert_close(logged["trace"], expected["trace"], case.tolerance, "trace")
        assert_close(logged["tic_diag"], expected["tic_diag"], case.tolerance, "tic_diag")
    if case.diagonal is not None:
        assert (engines_of(cockpit)["trace"] == "backpack") == case.diagonal, cockpit.explain()


def check_one_product(case, cockpit, moment):
    """gᵀHg / gᵀg, without the dense Hessian."""
    parameters = tracked(moment.model, cockpit)
    rewind(moment.random)
    expected = reference.sharpness(
        lambda: case.losses(moment.model, *moment.batch).mean(), parameters
    )
    assert_close(cockpit.output[0]["batch_sharpness"], expected, case.tolerance, "gHg")


def engines_of(cockpit):
    tables = cockpit.explain().partition("Cockpit took")[0]
    rows = (line.split() for line in tables.splitlines() if line)
    return {name: engine for name, engine, *_ in rows if engine != "engine"}


def check_case(make_case, briefly=False, **options):
    """Every value against brute force, no warning, and training bit for bit as without Cockpit.

    `briefly` takes two steps, and one Hessian product for all of curvature.
    """
    steps = 2 if briefly else STEPS
    second_order = (lambda: [q.BatchSharpness(at_first)]) if briefly else curvature_quantities
    case, _, _, untouched = train(make_case, steps)
    curvature = [] if case.curvature_of else second_order()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quantities = [*first_order_quantities(), *curvature]
        case, cockpit, moments, state = train(
            make_case, steps, quantities=quantities, strict=True, **options
        )
    assert_identical(state, untouched)
    check_first_order(case, cockpit, moments)
    if not case.slow and "engine" not in options:
        names = {entry["name"] for entry in cockpit.history.meta["parameters"]}
        slow = [
            name for name, by in engines_of(cockpit).items() if name in names and by == "autograd"
        ]
        assert not slow, cockpit.explain()
    if case.curvature_of:
        part = {"quantities": second_order(), "parameters": case.curvature_of}
        case, cockpit, moments, _ = train(make_case, 1, strict=True, **part, **options)
    (check_one_product if briefly else check_curvature)(case, cockpit, moments[0])
