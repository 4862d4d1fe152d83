"""What BackPACK is taught here, element by element against brute force: penalties, activations
and normalisation layers."""

import copy
import math
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cockpit import Cockpit, CockpitWarning
from cockpit import quantities as q
from cockpit.engines.curvature import HessianDiagonal
from tests import reference
from tests.harness import assert_close
from tests.measuring.cases.parts import Net, mlp


class Diagonal(q.Quantity):
    key = "diagonal"
    needs = (HessianDiagonal,)

    def compute(self, step):
        return reference.flat(step[HessianDiagonal]).tolist()


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x), y)


def hessian_diagonal(model, loss):
    return np.diag(reference.dense_hessian(loss, list(model.parameters())))


def ggn_diagonal(model, x, y):
    logits = model(x)
    jacobian = reference.sample_gradients(logits.flatten(), list(model.parameters()))
    outer = reference.dense_hessian(lambda: F.cross_entropy(logits, y), [logits])
    return np.einsum("aj,ab,bj->j", jacobian, outer, jacobian)


def measure(model, x, y, loss=cross_entropy, quantity=Diagonal, **options):
    """The logged value, its note and its line in `explain()`. The seed is left as it was."""
    cockpit = Cockpit(model, None, 1, quantities=[quantity], diagnosis=False, **options)
    with torch.random.fork_rng():
        value = loss(model, x, y)
        with cockpit(0):
            value.backward()
    cockpit.close()
    (line,) = (row for row in cockpit.explain().splitlines() if row.startswith(quantity.key))
    key = quantity.key
    return cockpit.output.get(0, {}).get(key), cockpit.notes.get(0, {}).get(key, {}), line


def batch(*shape):
    """Wide enough to reach every piece of ReLU6 and Hardswish."""
    return 5 * torch.randn(5, *shape or (4,)), torch.randint(3, (5,))


@pytest.fixture(autouse=True)
def slices_of_a_few_samples(monkeypatch):
    monkeypatch.setattr("cockpit.engines.backpack.diagonal._CHUNK", 60)


def over(term, which=lambda p: True):
    return lambda m: 0.3 * sum(term(p) for p in m.parameters() if which(p))


def anchor(p):
    return torch.linspace(-1, 1, p.numel()).reshape(p.shape)


def added_in_place(model):
    total = torch.tensor(0.0)
    for p in model.parameters():
        total += p.square().sum()
    return total / 7


SEPARABLE = {
    "power": over(lambda p: (p**2).sum()),
    "pow": over(lambda p: p.pow(2).mean()),
    "squared_norm": over(lambda p: p.norm() ** 2),
    "product": over(lambda p: (p * p).sum()),
    "dot": over(lambda p: p.flatten() @ p.flatten()),
    "in_place": added_in_place,
    "matrices_only": over(lambda p: p.square().sum(), lambda p: p.ndim > 1),
    "one_vector": lambda m: nn.utils.parameters_to_vector(m.parameters()).norm().square(),
    "stacked_norms": lambda m: torch.stack([p.norm() for p in m.parameters()]).norm() ** 2,
    "l1": over(lambda p: p.abs().sum()),
    "l1_norm": over(lambda p: p.norm(1)),
    "linear": over(lambda p: p.sum()),
    "elastic_net": over(lambda p: p.abs().sum() + p.square().sum()),
    "anchor": over(lambda p: (anchor(p).exp() * (p - anchor(p)) ** 2).sum()),
    "anchor_by_mse_loss": over(lambda p: F.mse_loss(p, anchor(p))),
    "not_convex": over(lambda p: torch.log1p(9 * p**2).sum()),
}
COUPLED = {
    "norm": over(lambda p: p.norm()),
    "group_lasso": lambda m: m[0].weight.norm(dim=1).sum(),
    "orthogonality": lambda m: (m[0].weight.T @ m[0].weight - torch.eye(4)).square().sum(),
    "rows_sum_to_zero": lambda m: m[0].bias.diff().square().sum(),
    "two_tensors": lambda m: (m[0].bias[:3] * m[2].bias).sum(),
    "one_faint_pair": lambda m: SEPARABLE["power"](m) + 1e-9 * m[0].bias[0] * m[0].bias[1],
}


def penalised(penalty, inside=False):
    """A model and its loss. The model returns that, or the training loop adds the penalty."""
    if not inside:
        return mlp(), lambda m, x, y: cross_entropy(m, x, y) + penalty(m)

    def forward(m, x, y):
        loss = cross_entropy(m.net, x, y)
        loss += penalty(m.net)
        return loss

    return Net(forward, net=mlp()), lambda m, x, y: m(x, y)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", SEPARABLE)
def test_a_penalty_on_each_weight_by_itself(name, inside):
    (model, loss), data = penalised(SEPARABLE[name], inside), batch()
    found, note, line = measure(model, *data, loss)
    assert_close(found, hessian_diagonal(model, partial(loss, model, *data)), 1e-9, name)
    assert not note
    assert line.endswith("backpack  BackPACK's DiagHessian, plus the penalty's diagonal")


@pytest.mark.parametrize("name", COUPLED)
def test_a_penalty_that_ties_weights_together_is_left_to_hessian_products(name):
    (model, loss), data = penalised(COUPLED[name], inside=name == "group_lasso"), batch()
    found, _, line = measure(model, *data, loss, curvature="diag_h")
    assert_close(found, hessian_diagonal(model, partial(loss, model, *data)), 1e-9, name)
    assert "autograd" in line
    assert "ties weights to each other" in line


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("name", ["squared_norm", "stacked_norms", "norm"])
def test_rounding_is_told_from_coupling_on_a_large_tensor(name):
    model = nn.Sequential(nn.Linear(4, 2**16), nn.ReLU(), nn.Linear(2**16, 3))
    penalty, data = (SEPARABLE | COUPLED)[name], batch()
    trace = q.HessTrace(probes=2)
    plain, _, _ = measure(model, *data, quantity=trace)
    found, note, _ = measure(model, *data, penalised(penalty)[1], q.HessTrace(probes=2))
    assert ("stderr" in note) == (name == "norm")
    if name != "norm":
        each = 0.6 if name == "squared_norm" else 2
        added = [each * p.numel() for p in model.parameters()]
        assert_close(found, np.add(plain, added), 1e-5, name)


SQUARED_NORMS = {
    "power": lambda ps: sum(p.norm() ** 2 for p in ps),
    "product": lambda ps: sum(p.norm() * p.norm() for p in ps),
    "of norms": lambda ps: torch.stack([p.norm() for p in ps]).norm() ** 2,
    "by row": lambda ps: sum(p.norm(dim=-1).square().sum() for p in ps),
    "distance": lambda ps: sum(torch.dist(p, p.detach().clone()) ** 2 for p in ps),
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", SQUARED_NORMS)
def test_a_squared_norm_is_curved_at_zero_too(name, inside):
    """As for a new bias, or at the anchor. PyTorch's own second derivative is NaN there."""
    model, loss = penalised(lambda m: SQUARED_NORMS[name]([*m.parameters()]), inside)
    net, data = model.net if inside else model, batch()
    nn.init.zeros_(net[0].bias)
    nn.init.zeros_(net[2].weight[1])
    found, _, line = measure(model, *data, loss)
    assert_close(found, hessian_diagonal(net, partial(cross_entropy, net, *data)) + 2, 1e-9, name)
    assert "BackPACK's" in line


def test_hessian_products_see_a_squared_norm_at_zero():
    (model, loss), data = penalised(lambda m: 50 * m[0].bias.norm() ** 2), batch()
    nn.init.zeros_(model[0].bias)
    found, _, _ = measure(model, *data, loss, q.HessMaxEV)
    hessian = reference.dense_hessian(
        lambda: cross_entropy(model, *data) + 50 * model[0].bias.square().sum(),
        list(model.parameters()),
    )
    assert found == pytest.approx(np.linalg.eigvalsh(hessian)[-1], rel=0.01)


def test_a_penalty_whose_curvature_is_infinite_costs_that_step_only():
    (model, loss), data = penalised(over(lambda p: (p + 1).pow(1.5).sum())), batch()
    cockpit = Cockpit(model, None, 1, quantities=[Diagonal])
    for step, bias in enumerate([-1.0, 0.5]):
        nn.init.constant_(model[0].bias, bias)
        with nullcontext() if step else pytest.warns(CockpitWarning), cockpit(step):
            loss(model, *data).backward()
    assert "second derivative is not finite" in cockpit.notes[0]["diagonal"]["skipped"]
    expected = hessian_diagonal(model, partial(loss, model, *data))
    assert_close(cockpit.output[1]["diagonal"], expected, 1e-9, "diagonal")


@pytest.mark.parametrize("how", ["each", "apart", "scaled", "unused"])
def test_a_penalty_counts_once(how):
    model, parts, penalty = mlp(nn.SiLU), [batch(), batch()], SEPARABLE["anchor"]
    if how == "unused":
        model.register_parameter("spare", nn.Parameter(torch.randn(3)))
    scaler = torch.amp.GradScaler("cpu", enabled=how == "scaled")
    cockpit = Cockpit(model, None, 1, quantities=[Diagonal], strict=True)
    with cockpit(0):
        for part in parts:
            loss = cross_entropy(model, *part) + (0 if how == "apart" else penalty(model))
            scaler.scale(loss / 2).backward()
        if how == "apart":
            penalty(model).backward()
    expected = hessian_diagonal(
        model, lambda: sum(cross_entropy(model, *part) for part in parts) / 2 + penalty(model)
    )
    assert_close(cockpit.output[0]["diagonal"], expected, 1e-9, how)
    assert "BackPACK's DiagHessian, plus" in cockpit.explain()


def test_a_penalty_is_added_to_the_ggn():
    (model, loss), data = penalised(SEPARABLE["power"]), batch()
    found, note, _ = measure(model, *data, loss, curvature="diag_ggn_exact")
    assert_close(found, ggn_diagonal(model, *data) + 0.6, 1e-9, "ggn")
    assert note == {"method": ["ggn"]}


def test_a_penalty_on_activations_is_none_on_weights():
    def forward(m, x, y):
        hidden = m.net[:2](x)
        return F.cross_entropy(m.net[2](hidden), y) + hidden.square().mean()

    model, data = Net(forward, net=mlp()), batch()
    found, _, line = measure(model, *data, lambda m, x, y: m(x, y), curvature="diag_h")
    assert_close(found, hessian_diagonal(model, partial(model, *data)), 1e-9, "diagonal")
    assert "only penalties on weights" in line


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3))))


NOT_ELEMENTWISE = {"GLU", "MultiheadAttention", "Softmin", "Softmax", "Softmax2d", "LogSoftmax"}
MODULES = {
    name: partial(getattr(nn, name), *((0.3, -1.0) if name == "Threshold" else ()))
    for name in sorted(set(nn.modules.activation.__all__) - NOT_ELEMENTWISE)
}
MODULES |= {
    f"{name} in place": partial(make, inplace=True)
    for name, make in MODULES.items()
    if hasattr(make(), "inplace")
}
MODULES |= {
    "tanh GELU": partial(nn.GELU, "tanh"),
    "sharp Softplus": partial(nn.Softplus, 3, 2),
    "CELU with alpha": partial(nn.CELU, 0.4),
    "PReLU by channel": partial(nn.PReLU, 4),
    "RReLU in eval mode": lambda: nn.RReLU().eval(),
}
FUNCTIONS = {
    "written GELU": tanh_gelu,
    "GELU by erf": lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2,
    "quick GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "squared ReLU": lambda x: F.relu(x).square(),
    "written ELU": lambda x: torch.where(x > 0, x, x.exp() - 1),
    "sine": lambda x: torch.sin(torch.arange(4) * x),
    "reciprocal": lambda x: 1 - 2 / (1 + x**2),
    "keyword": lambda x: F.gelu(input=x),
    "method in place": lambda x: x.tanh_(),
    "written clamp": lambda x: -x.clamp(-1, 2) / 3 + 1,
}
MODULES |= {name: partial(Net, lambda _, x, f=f: f(x)) for name, f in FUNCTIONS.items()}
PIECEWISE_LINEAR = ("ReLU", "Leaky", "PReLU", "RReLU", "Threshold", "Softshrink", "written clamp")
PIECEWISE_LINEAR += ("Hardtanh", "Hardsigmoid", "Hardshrink")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", MODULES)
def test_an_activation(name):
    first, second = MODULES[name](), MODULES[name]()
    model = nn.Sequential(nn.Linear(4, 4), first, nn.Linear(4, 4), second, nn.Linear(4, 3))
    data, is_linear = batch(), name.startswith(PIECEWISE_LINEAR)
    found, note, line = measure(model, *data)
    if name.startswith("Hardsigmoid"):  # PyTorch has no second derivative for it, which is zero
        expected = ggn_diagonal(model, *data)
    else:
        expected = hessian_diagonal(model, partial(cross_entropy, model, *data))
    assert_close(found, expected, 1e-9, name)
    assert not note
    assert line.endswith("DiagGGNExact" if is_linear else "DiagHessian")
    if not is_linear:
        found, note, _ = measure(model, *data, curvature="diag_ggn_exact")
        assert_close(found, ggn_diagonal(model, *data), 1e-9, name)
        assert note == {"method": ["ggn"]}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_activations_on_images(layout):
    layers = nn.Conv2d(2, 3, 2), nn.Mish(), nn.PReLU(3), nn.Conv2d(3, 2, 1), nn.GELU()
    model = nn.Sequential(nn.GroupNorm(1, 2), *layers, nn.Flatten(), nn.Linear(8, 3))
    model, data = model.to(memory_format=layout), batch(2, 3, 3)
    found, _, line = measure(model, *data)
    assert_close(found, hessian_diagonal(model, partial(cross_entropy, model, *data)), 1e-9, "H")
    assert line.endswith("DiagHessian")


@pytest.mark.parametrize(("join", "why"), [(torch.mul, "two tensors"), (torch.add, "branches")])
def test_a_function_of_two_tensors_is_no_activation(join, why):
    parts = {"a": nn.Linear(4, 3), "b": nn.Linear(4, 3)}
    model, data = Net(lambda m, x: join(F.silu(m.a(x)), m.b(x)), **parts), batch()
    found, _, line = measure(model, *data)
    assert_close(found, hessian_diagonal(model, partial(cross_entropy, model, *data)), 1e-9, "H")
    assert why in line


@pytest.mark.parametrize("name", [name for name in MODULES if name.endswith("in place")])
def test_an_activation_in_place_on_sequences(name):
    """There, a linear layer returns a view."""
    model = nn.Sequential(nn.Linear(4, 2), MODULES[name](), nn.Flatten(), nn.Linear(4, 3))
    data, choice = batch(2, 4), "diag_h" if "RReLU" in name else "diag_ggn_exact"
    found, _, line = measure(model, *data, curvature=choice)
    assert_close(found, ggn_diagonal(model, *data), 1e-9, name)
    assert "BackPACK's" in line or "RReLU" in name


@pytest.mark.parametrize(
    "name",
    [
        *("GELU", "tanh GELU", "SiLU in place", "Mish", "sharp Softplus", "Hardswish", "ReLU6"),
        *("LeakyReLU", "ELU", "SELU in place", "CELU with alpha", "LogSigmoid"),
    ],
)
def test_an_activation_between_calls_of_the_models_parts(name):
    def loss(m, x, y):
        return F.cross_entropy(m.b(activation(m.a(x))), y)

    activation, data = MODULES[name](), batch()
    model = nn.ModuleDict({"a": nn.Linear(4, 6), "b": nn.Linear(6, 3)})
    found, _, line = measure(model, *data, loss)
    assert_close(found, hessian_diagonal(model, partial(loss, model, *data)), 1e-9, name)
    assert "BackPACK's" in line


def test_probes_stand_in_where_smooth_activations_are_many():
    model = nn.Sequential(nn.Conv2d(1, 8, 1), nn.GELU(), nn.Flatten(), nn.Linear(8 * 24**2, 3))
    data = torch.randn(32, 1, 24, 24), torch.randint(3, (32,))
    _, note, line = measure(model, *data, quantity=q.HessTrace(probes=2))
    assert note["method"] == ["estimate"]
    assert "DiagHessian would take" in line


def block(norm):
    """A transformer's feed-forward block, on sequences of two."""

    def forward(m, x):
        x = m.embed(x)
        return m.out((x + m.down(F.gelu(m.up(m.norm(x))))).flatten(1))

    sizes = {"embed": (4, 4), "up": (4, 5), "down": (5, 4), "out": (8, 3)}
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return Net(forward, norm=norm, **{name: nn.Linear(*size) for name, size in sizes.items()})


NORMS = {
    "layer": partial(nn.LayerNorm, 4),
    "two axes": partial(nn.LayerNorm, (2, 4), eps=0.5),
    "no bias": partial(nn.LayerNorm, 4, bias=False),
    "no weights": partial(nn.LayerNorm, 4, elementwise_affine=False),
    "rms": partial(nn.RMSNorm, 4),
    "one group": partial(nn.GroupNorm, 1, 2),
    "two groups": partial(nn.GroupNorm, 2, 2),
}


@pytest.mark.parametrize("name", NORMS)
def test_the_ggn_through_a_normalisation(name):
    model, data = block(NORMS[name]()), batch(2, 4)
    found, note, line = measure(model, *data, curvature="diag_ggn_exact")
    assert_close(found, ggn_diagonal(model, *data), 1e-9, name)
    assert note == {"method": ["ggn"]}
    assert line.endswith("BackPACK's DiagGGNExact")


def test_the_sampled_ggn_through_layer_norm(monkeypatch):
    monkeypatch.undo()
    model, (x, y) = block(nn.LayerNorm(4)), batch(2, 4)
    many = x.repeat(4000, 1, 1), y.repeat(4000)
    found, note, _ = measure(model, *many, curvature="diag_ggn_mc")
    assert_close(found, ggn_diagonal(model, x, y), 0.1, "ggn")
    assert note == {"method": ["estimate", "ggn"]}


def test_the_ggn_does_not_pass_for_the_hessian_of_layer_norm():
    model, data = mlp(partial(nn.LayerNorm, 6)), batch()
    found, _, line = measure(model, *data, curvature="diag_h")
    assert_close(found, hessian_diagonal(model, partial(cross_entropy, model, *data)), 1e-9, "H")
    assert "autograd" in line
    assert "curvature='diag_ggn_exact'" in line


def test_a_normalisation_across_the_samples_is_refused():
    model = mlp(partial(nn.LayerNorm, (5, 6)))
    with pytest.warns(CockpitWarning, match="across the samples"):
        found, _, _ = measure(model, *batch(), curvature="diag_ggn_exact")
    assert found is None


def test_backpack_itself_learns_nothing():
    from backpack import backpack
    from backpack.extensions import DiagGGNExact

    from cockpit.engines.backpack.twin import extended, quietly

    model, data = mlp(nn.PReLU), batch()
    theirs, lossfunc = extended(copy.deepcopy(model)), extended(nn.CrossEntropyLoss())
    assert "BackPACK's" in measure(model, *data)[2]
    with pytest.raises(NotImplementedError, match="PReLU"), quietly(), backpack(DiagGGNExact()):
        lossfunc(theirs(data[0]), data[1]).backward()
