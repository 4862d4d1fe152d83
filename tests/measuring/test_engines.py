"""Every engine and every choice of curvature gives the same numbers, or refuses."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cockpit import Cockpit, CockpitWarning
from cockpit import quantities as q
from cockpit.capture.reachable import Reachable
from cockpit.engines.layers import register_rule, rules
from tests import harness, reference
from tests.harness import Case, assert_close, check_case, classes, engines_of, train
from tests.measuring.cases import CASES
from tests.measuring.cases.parts import Net, mlp, tokens

BACKPACK_IS_RIGHT = [
    *("sequential_with_sgd", "sequential_with_adam", "cnn_with_dropout", "functional_operations"),
    *("in_place_residual_block", "transposed_convolution", "frozen", "summed", "short_last_batch"),
    *("gelu", "l2_penalty"),
]
ONLY_TO_FIRST_ORDER = [
    *("batch_norm_in_training", "lstm", "ignored_labels", "hand_written"),
]
BACKPACK_IS_WRONG = [
    *("tied_weights", "layer_called_twice", "weight_reused_through_functional", "layer_norm"),
    *("reflect_padding", "time_first_with_as_many_steps_as_samples", "stacked_lstm_through_h_n"),
    *("transposed_inside_with_as_many_steps_as_samples", "layers_on_flattened_tokens"),
]
ITS_CURVATURE_IS_WRONG = [
    *("ignored_labels", "probability_targets_that_do_not_sum_to_one", "z_loss"),
    *("tied_weights", "reflect_padding", "batch_norm_in_training"),
]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", BACKPACK_IS_RIGHT)
def test_backpack(name):
    check_case(CASES[name], engine="backpack")


@pytest.mark.parametrize("name", ONLY_TO_FIRST_ORDER)
def test_backpack_to_first_order(name):
    options = {"quantities": harness.first_order_quantities(), "engine": "backpack", "strict": True}
    case, cockpit, moments, _ = train(CASES[name], **options)
    harness.check_first_order(case, cockpit, moments)
    assert set(engines_of(cockpit).values()) == {"backpack"}


@pytest.mark.parametrize("name", BACKPACK_IS_WRONG)
def test_backpack_refuses(name):
    with pytest.warns(CockpitWarning, match="BackPACK.*engine='auto'"):
        _, cockpit, _, _ = train(CASES[name], 1, quantities="economy", engine="backpack")
    assert "norm_test" not in cockpit.output[0]
    assert "grad_norm" in cockpit.output[0]


@pytest.mark.parametrize("name", ITS_CURVATURE_IS_WRONG)
def test_backpack_refuses_curvature(name):
    with pytest.warns(CockpitWarning, match="BackPACK"):
        _, cockpit, _, _ = train(CASES[name], 1, quantities=[q.HessTrace], engine="backpack")
    assert not cockpit.output


def test_backpack_keeps_no_handles_and_leaves_the_model_alone():
    from backpack.context import CTX

    case, _, _, _ = train(CASES["cnn_with_dropout"], quantities="full", engine="backpack")
    assert not CTX.hook_handles
    assert not any(hasattr(module, "_backpack_extend") for module in case.model.modules())
    assert not any(vars(parameter) for parameter in case.model.parameters())


@pytest.mark.parametrize("name", ["cnn_with_dropout", "in_place_residual_block"])
def test_backpack_in_small_chunks(name, monkeypatch):
    monkeypatch.setattr("cockpit.engines.backpack.batch_grad._CHUNK", 200)
    monkeypatch.setattr("cockpit.engines.backpack.diagonal._CHUNK", 1)
    check_case(CASES[name], engine="backpack")


def language_model():
    def forward(m, x):
        return m.out(m.mix(m.table(x)).tanh()).mean(1)

    model = Net(
        forward, table=nn.Embedding(30, 12, 0), mix=nn.Linear(12, 12), out=nn.Linear(12, 30)
    )
    model.out.weight = model.table.weight
    return Case(model, tokens(5, 3, 30))


def test_large_matrices_are_measured_from_their_factors(monkeypatch):
    monkeypatch.setattr("cockpit.engines.blocks._SMALL", 1)
    monkeypatch.setattr("cockpit.engines.needs.EXACT_VALUES", 1)
    monkeypatch.setattr("cockpit.quantities.histograms.EXACT_VALUES", 1)
    monkeypatch.setattr("cockpit.quantities.histograms._FEWEST_DRAWS", 1)
    monkeypatch.setattr("cockpit.quantities.histograms._DRAWS_PER_BIN", 100)
    case, cockpit, moments, _ = train(language_model, quantities="economy", strict=True)
    loss, _, gn, _ = harness.brute_force(case, moments[1], cockpit)
    logged = cockpit.output[1]
    expected = reference.first_order(gn, loss, [p.numel() for p in case.model.parameters()])
    for key in ("norm_test", "inner_product_test", "orthogonality_test"):
        assert_close(logged[key], expected[key], 1e-9, key)
    assert cockpit.notes[1]["hist_1d"] == {"method": ["estimate"]}
    # A hundred draws per bin promise 4% on average.
    assert (
        np.abs(logged["hist_1d"] - reference.histogram(gn, logged["edges"])).sum() < 0.16 * gn.size
    )


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "name",
    [
        *("cnn_with_dropout", "two_batch_norms", "tied_weights", "l2_penalty", "time_first"),
        *("variational_autoencoder", "in_batch_contrastive", "returned_by_the_model", "unused"),
    ],
)
def test_autograd(name):
    check_case(CASES[name], engine="autograd")


def curvature(make_case, choice, *quantities):
    _, cockpit, moments, _ = train(make_case, 1, quantities=quantities, curvature=choice)
    model, (x, y) = moments[0].model, moments[0].batch
    return cockpit.output.get(0, {}), cockpit.notes.get(0, {}), model, x, y


def ggn_trace(model, x):
    parameters, logits = list(model.parameters()), model(x)
    diagonal = 0
    for row in logits:
        jacobian, p = reference.sample_gradients(row, parameters), row.detach().softmax(0).numpy()
        diagonal += np.diag(jacobian.T @ (np.diag(p) - np.outer(p, p)) @ jacobian) / len(x)
    return [part.sum() for part in reference.per_tensor(diagonal, [p.numel() for p in parameters])]


def test_the_ggn_is_marked_where_it_is_not_the_hessian():
    values, notes, model, x, _ = curvature(
        CASES["sequential_with_sgd"], "diag_ggn_exact", q.HessTrace
    )
    assert_close(values["trace"], ggn_trace(model, x), 1e-9, "trace")
    assert notes["trace"] == {"method": ["ggn"]}
    values, notes, model, x, _ = curvature(
        CASES["sequential_with_adam"], "diag_ggn_exact", q.HessTrace
    )
    assert_close(values["trace"], ggn_trace(model, x), 1e-9, "trace")
    assert not notes


@pytest.mark.slow
def test_the_sampled_ggn_is_an_estimate_of_the_exact_one():
    def large_batch():
        return Case(mlp(), classes(1500, 4))

    values, notes, model, x, _ = curvature(large_batch, "diag_ggn_mc", q.HessTrace, q.TICDiag)
    assert_close(values["trace"], ggn_trace(model, x), 0.05, "trace")
    assert notes["trace"]["method"] == notes["tic_diag"]["method"] == ["estimate", "ggn"]
    state = train(large_batch, quantities="business", curvature="diag_ggn_mc")[3]
    harness.assert_identical(state, train(large_batch)[3])


def test_diag_h_is_exact_for_a_small_model_that_backpack_does_not_know():
    case, cockpit, moments, _ = train(
        CASES["layer_norm"], 1, quantities=harness.curvature_quantities(), curvature="diag_h"
    )
    harness.check_curvature(case, cockpit, moments[0])
    assert "trace" not in cockpit.notes[0]


def test_hutchinsons_standard_error_is_that_of_the_sum():
    """In a network of ReLUs, the probes see the GGN alone, which has the Hessian's diagonal."""

    def case():
        return Case(nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3)), classes(8, 4))

    probes, tic = 400, q.TICDiag(fallback=q.TICTrace())
    values, notes, model, x, y = curvature(case, "hutchinson", q.HessTrace(probes=probes), tic)
    parameters, logits = [*model.parameters()], model(x)
    hessian = reference.dense_hessian(lambda: F.cross_entropy(model(x), y), parameters)
    jacobian = reference.sample_gradients(logits.flatten(), parameters)
    ggn = jacobian.T @ reference.dense_hessian(lambda: F.cross_entropy(logits, y), [logits])
    stderr, plain = (
        np.sqrt(2 * ((matrix**2).sum() - (np.diag(matrix) ** 2).sum()) / probes)
        for matrix in (ggn @ jacobian, hessian)
    )
    assert stderr < plain / 1.5
    assert notes["trace"] == {"method": ["estimate"], "stderr": pytest.approx(stderr, rel=0.2)}
    assert sum(values["trace"]) == pytest.approx(np.trace(hessian), abs=3 * stderr)
    assert "Hutchinson" in notes["tic_diag"]["skipped"]
    assert "tic_trace" in values


class Gain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, d):
        x, gain = ctx.saved_tensors
        return d * gain, (d * x).sum(0)


def with_gain(function=Gain):
    model = Net(lambda m, x: function.apply(m.net(x), m.gain), net=mlp())
    model.gain = nn.Parameter(torch.rand(3))
    return Case(model, classes(5, 4), slow=True)


@pytest.fixture
def own_rules(monkeypatch):
    monkeypatch.setitem(rules.RULES, "GainBackward", None)


@pytest.mark.usefixtures("own_rules")
def test_a_registered_rule_is_used():
    @register_rule(Gain)
    def gain_rule(site):
        x, _ = site.node.saved_tensors
        return site.split(site.gradient * x).sum(1)

    check_case(with_gain)
    explanation = train(with_gain, quantities="economy")[1].explain()
    assert "gain          layers    the rule for Gain" in explanation


@pytest.mark.usefixtures("own_rules")
@pytest.mark.parametrize(
    ("rule", "why"),
    [
        # The right sum, with the samples in the wrong order.
        (
            lambda site: (site.gradient * site.node.saved_tensors[0]).flip(0),
            "failed the self-check",
        ),
        (lambda site: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_rule_costs_only_its_own_parameter_the_fast_engine(rule, why):
    register_rule(Gain)(rule)
    check_case(with_gain)
    cockpit = train(with_gain, quantities="economy")[1]
    assert [name for name, engine in engines_of(cockpit).items() if engine == "autograd"] == [
        "gain"
    ]
    assert why in cockpit.explain()


def test_a_rule_is_not_for_a_module():
    with pytest.raises(TypeError, match="autograd Function"):
        register_rule(nn.Linear)


class Once(Gain):
    backward = staticmethod(torch.autograd.function.once_differentiable(Gain.backward))


class SavesAnIntermediate(Gain):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x + 0, gain)
        return x * gain


@pytest.mark.parametrize("function", [Once, SavesAnIntermediate])
def test_differences_stand_in_for_a_second_derivative_that_a_function_lacks(function):
    case, cockpit, moments, _ = train(
        lambda: with_gain(function), 1, quantities=harness.curvature_quantities(), strict=True
    )
    moments[0].model = train(with_gain, 1)[2][0].model
    harness.check_curvature(case, cockpit, moments[0])
    assert cockpit.notes[0]["batch_sharpness"]["method"] == ["estimate"]


class StraightThrough(Once):
    @staticmethod
    def forward(ctx, x, gain):
        return Gain.forward(ctx, x, gain).round()


def test_no_second_derivative_is_skipped_and_not_half_computed():
    with pytest.warns(CockpitWarning, match="no second derivative.*not smooth"):
        cockpit = train(lambda: with_gain(StraightThrough), quantities="full")[1]
    assert "norm_test" in cockpit.output[0]
    assert not {"max_ev", "trace", "tic_diag", "tic_trace"} & cockpit.output[0].keys()


def test_a_loss_without_a_second_derivative():
    def ctc():
        def losses(m, x, y):
            lengths = torch.full((5,), 4), torch.full((5,), 2)
            return F.ctc_loss(m(x).log_softmax(2).transpose(0, 1), y, *lengths, reduction="none")

        def batch():
            return torch.randn(5, 4, 4), torch.randint(1, 3, (5, 2))

        return Case(mlp(), batch, losses, reveals_losses=False, guessed_axis=0)

    quantities = [*harness.first_order_quantities(), q.HessMaxEV]
    with pytest.warns(CockpitWarning, match="skips max_ev: .*no second derivative"):
        case, cockpit, moments, _ = train(ctc, quantities=quantities)
    harness.check_first_order(case, cockpit, moments)


def test_later_steps_take_their_gradients_from_the_users_own_pass(sandboxes):
    model = mlp()
    cockpit, optimizer = Cockpit(model, None, 1, quantities="economy"), harness.Case.optimizer
    optimizer = optimizer(model.parameters())
    for step in range(5):
        assert sandboxes or step != 1
        sandboxes.clear()
        with cockpit(step):
            F.cross_entropy(model(torch.randn(5, 4)), torch.randint(3, (5,))).backward()
        optimizer.step()
    assert not sandboxes
    assert "alpha" in cockpit.output[3]


def test_explain_before_and_after_a_step(capsys):
    case = CASES["packed_sequences"]()
    cockpit = Cockpit(case.model, None, 1)
    assert "not been due yet" in cockpit.explain()
    with cockpit(0):
        case.user_loss(case.model, *case.batch()).backward()
    capsys.readouterr()
    cockpit.explain()
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert "autograd  no axis keeps the samples apart" in lines["rnn.weight_hh_l0"]
    assert "layers    the rule for Addmm" in lines["out.weight"]
    assert "Hutchinson probes: BackPACK gives no diagonal" in lines["trace"]
    assert "Hessian products" in lines["max_ev"]
    assert "none" in lines["tic_diag"]


@pytest.mark.parametrize(("info", "size"), [(None, 20), ({"batch_size": 4}, 4)])
def test_a_time_first_input_to_a_model_that_treats_positions_alike(info, size):
    cockpit = Cockpit(model := mlp(), None, 1, quantities=[q.NormTest, q.GradNorm])
    losses = model(torch.randn(20, 4, 4)).square().sum(2)
    gn = reference.sample_gradients(losses.mean(0 if info else 1), list(model.parameters()))
    with cockpit(0, info):
        losses.mean().backward()
    expected = reference.first_order(gn, 1.0, [gn.shape[1]])["norm_test"]
    assert cockpit.output[0]["norm_test"] == pytest.approx(expected)
    guessed = {"method": ["guessed"], "batch_axis": 0, "batch_size": size}
    assert cockpit.notes == ({} if info else {0: {"norm_test": guessed}})


def test_a_reshape_of_strided_values_needs_no_replay_once_checked():
    """The sandbox records another node for it than the user's pass does."""
    calls = []

    def forward(m, x):
        calls.append(id(x))
        return m.out(m.layer(x).tanh()[..., :2].reshape(-1, 2)).view(len(x), -1)

    def make_case():
        model = Net(forward, layer=nn.Linear(3, 4), out=nn.Linear(2, 1))
        return Case(model, harness.classes(5, 3, 3))

    _, _, moments, _ = train(make_case, 3, quantities=[q.NormTest], strict=True)
    assert calls[-2:] == [id(moment.batch[0]) for moment in moments[1:]]


def test_the_search_for_state_pauses_while_nothing_is_replayed(monkeypatch):
    # It never pauses beside another thread, and an earlier test may have left one.
    monkeypatch.setattr("cockpit.capture.calls.other_threads", dict)
    searches, search = [], Reachable.__init__
    monkeypatch.setattr(Reachable, "__init__", lambda *a, **k: searches.append(search(*a, **k)))

    def count(steps):
        searches.clear()
        train(CASES["cnn_with_dropout"], steps, quantities=[q.NormTest], diagnosis=False)
        return len(searches)

    assert count(4) == count(7)


@pytest.mark.parametrize("state", [None, "attribute", "buffer", "generator", "list"])
def test_a_replay_after_steps_without_any_starts_from_the_state_before_the_call(state):
    def forward(m, x):
        m.count += state == "attribute"
        m.seen.add_(state == "buffer")
        m.past += [None] * (state == "list")
        noise = torch.rand((), generator=m.generator) if state == "generator" else 0
        return m.out(m.layer(x * (1 + m.count + m.seen + len(m.past) + noise)).tanh())

    def make_case():
        model = Net(forward, layer=nn.Linear(3, 4), out=nn.Linear(4, 3))
        model.count, model.past, model.generator = 0, [], torch.Generator()
        model.register_buffer("seen", torch.zeros(()))
        return Case(model, harness.classes(5, 3))

    quantities = [q.NormTest, q.HessMaxEV(5)]
    _, cockpit, _, after = train(make_case, 6, quantities=quantities, strict=True, diagnosis=False)
    assert "max_ev" in cockpit.output[5]
    harness.assert_identical(after, train(make_case, 6)[3])
