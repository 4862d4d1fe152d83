import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import Case, classes
from tests.measuring.cases.parts import Net, mlp, tokens, weight


def bare_parameters():
    def forward(m, x):
        return (x @ m.w - m.shift).tanh() @ m.v.T * m.log_gain.exp() / m.temperature

    parts = {"w": weight(4, 6), "shift": weight(6), "v": weight(3, 6), "log_gain": weight(3)}
    return Case(Net(forward, **parts, temperature=nn.Parameter(torch.tensor(1.5))), classes(5, 4))


def weight_on_the_left():
    model = Net(lambda m, x: torch.einsum("oi,bi->bo", m.v, (m.w @ x.T).T.tanh()))
    model.w, model.v = weight(6, 4), weight(3, 6)
    return Case(model, classes(5, 4))


def tied_weights():
    model = Net(lambda m, x: m.out(m.table(x).mean(1).tanh()))
    model.table, model.out = nn.Embedding(7, 4), nn.Linear(4, 7)
    model.out.weight = model.table.weight
    return Case(model, tokens(), diagonal=False)


def layer_called_twice():
    model = Net(lambda m, x: m.out(m.a(m.a(x).relu())), a=nn.Linear(4, 4), out=nn.Linear(4, 3))
    return Case(model, classes(5, 4), diagonal=False)


def weight_reused_through_functional():
    model = Net(lambda m, x: m.out(F.linear(m.a(x).tanh(), m.a.weight.T)))
    model.a, model.out = nn.Linear(4, 6), nn.Linear(4, 3)
    return Case(model, classes(5, 4), diagonal=False)


def frozen():
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), *mlp())
    model[0].requires_grad_(False)
    model[2].weight.requires_grad_(False)
    model[4].bias.requires_grad_(False)
    return Case(model, classes(5, 4), diagonal=True)


def unused():
    return Case(Net(lambda m, x: m.net(x), net=mlp(), spare=nn.Linear(2, 2)), classes(5, 4))


def _lora(forward):
    model = Net(forward, base=nn.Linear(4, 6).requires_grad_(False), out=nn.Linear(6, 3))
    model.down, model.up = weight(2, 4), nn.Parameter(torch.zeros(6, 2))
    return Case(model, classes(5, 4))


def lora_with_a_zero_factor():
    return _lora(lambda m, x: m.out((m.base(x) + x @ m.down.T @ m.up.T).tanh()))


def lora_merged_into_the_weight():
    return _lora(lambda m, x: m.out(F.linear(x, m.base.weight + m.up @ m.down).tanh()))


def zero_last_layer():
    model = mlp()
    nn.init.zeros_(model[2].weight)
    return Case(model, classes(5, 4), diagonal=True)


def parameter_in_the_loss_code():
    def losses(m, x, y):
        return F.cross_entropy(m(x) * m.log_gain.exp(), y, reduction="none")

    model = Net(lambda m, x: m.net(x), net=mlp(), log_gain=nn.Parameter(torch.tensor(0.3)))
    return Case(model, classes(5, 4), losses, slow=True)


def part_of_the_network_by_pattern():
    return Case(mlp(), classes(5, 4), options={"parameters": ["0.*", "2.bias"]}, diagonal=True)


def part_of_the_network_by_module():
    model = mlp()
    return Case(model, classes(5, 4), options={"parameters": model[2]}, diagonal=True)
