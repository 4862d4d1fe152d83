from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tests.harness import Case, classes
from tests.measuring.cases.parts import Net, mlp, weight


def _ce(logits, y):
    return F.cross_entropy(logits, y, reduction="none")


def _two_layers(function, **more):
    return Net(function, a=nn.Linear(4, 4), b=nn.Linear(4, 3), **more)


def sequential_with_sgd():
    return Case(mlp(), classes(8, 4), lossfunc=nn.CrossEntropyLoss(), diagonal=True)


def sequential_with_adam():
    return Case(
        mlp(nn.ReLU),
        classes(8, 4),
        lossfunc=nn.CrossEntropyLoss(),
        optimizer=lambda parameters: torch.optim.Adam(parameters, 0.01),
        diagonal=True,
    )


def cnn_with_dropout():
    model = nn.Sequential(
        *(nn.Dropout(0.1), nn.Conv2d(1, 2, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(8, 5), nn.Sigmoid(), nn.Linear(5, 3)),
    )
    return Case(model, classes(6, 1, 4, 4), lossfunc=nn.CrossEntropyLoss(), diagonal=True)


def functional_operations():
    def forward(m, x):
        x = F.max_pool2d(F.relu(m.conv((x - 0.1) / 0.9)), 2)
        return F.log_softmax(m.out(F.dropout(x.view(x.size(0), -1), 0.2, m.training)), dim=1)

    model = Net(forward, conv=nn.Conv2d(1, 2, 3), out=nn.Linear(8, 3))
    return Case(
        model,
        classes(6, 1, 6, 6),
        lambda m, x, y: F.nll_loss(m(x), y, reduction="none"),
        diagonal=True,
    )


def residual_add():
    model = _two_layers(lambda m, x: m.b((h := x + m.a(x).relu()) + m.c(h)), c=nn.Linear(4, 4))
    return Case(model, classes(6, 4), diagonal=True)


def smooth_residual_add():
    model = _two_layers(lambda m, x: m.b((h := m.a(x)) + h.tanh()))
    return Case(model, classes(6, 4), diagonal=True)


def in_place_residual_block():
    def forward(m, x):
        x = m.relu(m.stem(x))
        out = m.norm(m.conv(x))
        out += x
        return m.out(torch.flatten(m.pool(m.relu(out)), 1))

    norm = nn.BatchNorm2d(2).eval()
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    parts = {"stem": nn.Conv2d(1, 2, 1), "conv": nn.Conv2d(2, 2, 3, padding=1, bias=False)}
    parts |= {"relu": nn.ReLU(inplace=True), "pool": nn.AdaptiveAvgPool2d(1)}
    model = Net(forward, **parts, norm=norm, out=nn.Linear(2, 3))
    return Case(model, classes(5, 1, 4, 4), diagonal=True)


def in_place_on_a_view():
    return Case(_two_layers(lambda m, x: m.b(m.a(x).relu_().mean(1))), classes(5, 3, 4))


def input_changed_in_place():
    model = _two_layers(lambda m, x: m.b(m.a(x.mul_(2)).tanh()))
    return Case(model, classes(5, 4), lambda m, x, y: _ce(m(x.clone()), y))


def output_changed_in_place():
    def losses(m, x, y):
        out = m(x)
        out /= 2
        return _ce(out.mean(1), y)

    return Case(mlp(), classes(5, 2, 4), losses, guessed_axis=0)


def dict_input():
    model = _two_layers(lambda m, batch: m.b(m.a(batch["x"]).tanh() * batch["gain"]))
    return Case(model, classes(5, 4), lambda m, x, y: _ce(m({"x": x, "gain": 2.0}), y))


def keyword_input():
    model = _two_layers(lambda m, *, features, mask: m.b(m.a(features).tanh() * mask))
    return Case(model, classes(5, 4), lambda m, x, y: _ce(m(features=x, mask=x > -1), y))


def tuple_output():
    model = _two_layers(lambda m, x: ((h := m.a(x).tanh()), m.b(h)))
    return Case(model, classes(5, 4), lambda m, x, y: _ce(m(x)[1], y), diagonal=True)


def dict_output():
    model = _two_layers(lambda m, x: {"hidden": (h := m.a(x).tanh()), "logits": m.b(h)})
    return Case(model, classes(5, 4), lambda m, x, y: _ce(m(x)["logits"], y), diagonal=True)


@dataclass
class _Box:
    content: torch.Tensor


def dataclass_input_and_output():
    model = _two_layers(lambda m, box: _Box(m.b(m.a(box.content).tanh())))
    return Case(model, classes(5, 4), lambda m, x, y: _ce(m(_Box(x)).content, y), diagonal=True)


def method_instead_of_forward():
    def encode(m, x, y):
        return _ce(m.b(F.gelu(m.a(x)) * 1.5), y)

    return Case(_two_layers(None), classes(5, 4), encode)


def method_with_a_bare_parameter():
    def encode(m, x, y):
        return _ce(m.b(m.a(x).sin() @ m.mix), y)

    return Case(_two_layers(None, mix=weight(4, 4)), classes(5, 4), encode, slow=True)


def forward_called_directly():
    return Case(mlp(nn.ReLU), classes(5, 4), lambda m, x, y: _ce(m.forward(x), y), diagonal=True)


def no_module_is_called():
    model = Net(None, w=weight(4, 3), b=weight(3))
    return Case(model, classes(5, 4), lambda m, x, y: _ce(x @ m.w + m.b, y), slow=True)


def cell_called_in_a_loop():
    def losses(m, x, y):
        h = x.new_zeros(len(x), 3)
        for t in range(x.shape[1]):
            h = m(x[:, t], h) * 0.9
        return _ce(h, y)

    return Case(nn.GRUCell(4, 3), classes(5, 3, 4), losses)


def siamese():
    def losses(m, a, b):
        return (m(a) - m(b)).square().sum(1)

    return Case(mlp(), lambda: (torch.randn(5, 4), torch.randn(5, 4)), losses, reveals_losses=False)


def another_forward_pass_before_backward():
    def loss(m, x, y):
        value = F.cross_entropy(m(x), y)
        m(torch.ones(7, 4))
        with torch.no_grad():
            m(torch.ones(2, 4))
        return value

    return Case(mlp(), classes(5, 4), loss=loss, diagonal=True)


def through_another_network():
    critic = nn.Sequential(nn.Linear(3, 4), nn.Softplus(), nn.Linear(4, 3))
    return Case(mlp(), classes(5, 4), lambda m, x, y: _ce(critic(m(x)), y))


def after_another_network():
    encoder = nn.Linear(4, 4)
    return Case(mlp(), classes(5, 4), lambda m, x, y: _ce(m(encoder(x)), y), diagonal=True)


def _checkpointed(reentrant):
    def forward(m, x):
        h = m.a(x)
        return m.b(checkpoint(m.block, h, use_reentrant=reentrant) if m.saving else m.block(h))

    def plain(model):
        model.saving = False
        return model

    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Tanh())
    return Case(_two_layers(forward, block=block, saving=True), classes(5, 4), plain=plain)


def reentrant_checkpoint():
    return _checkpointed(True)


def non_reentrant_checkpoint():
    return _checkpointed(False)


def _checkpointed_from_outside(reentrant):
    def loss(m, x, y):
        x = x.clone().requires_grad_()
        return F.cross_entropy(checkpoint_sequential(m, 2, x, use_reentrant=reentrant), y)

    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Tanh(), *mlp())
    return Case(model, classes(5, 4), loss=loss)


def reentrant_checkpoint_sequential():
    return _checkpointed_from_outside(True)


def non_reentrant_checkpoint_sequential():
    return _checkpointed_from_outside(False)


def state_carried_between_steps():
    def forward(m, x):
        h = (m.a(x) + m.memory).tanh()
        m.memory = h.detach().mean(0)
        return m.b(h)

    model = _two_layers(forward)
    model.register_buffer("memory", torch.zeros(4))
    return Case(model, classes(5, 4))


def momentum_encoder_updated_in_forward():
    def forward(m, x):
        with torch.no_grad():
            m.slow.weight.lerp_(m.a.weight, 0.1)
        return m.b((m.a(x) + m.slow(x)).tanh())

    return Case(_two_layers(forward, slow=nn.Linear(4, 4).requires_grad_(False)), classes(5, 4))
