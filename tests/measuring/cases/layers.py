import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence

from tests import reference
from tests.harness import Case, classes, cross_entropies
from tests.measuring.cases.parts import Net, tokens


def _between(layer):
    return Case(nn.Sequential(nn.Linear(4, 4), layer, nn.Tanh(), nn.Linear(4, 3)), classes(5, 4))


def _on_images(*layers, diagonal=None):
    features = nn.Sequential(*layers)(torch.zeros(2, 2, 4, 4))[0].numel()
    model = nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.Linear(features, 3))
    return Case(model, classes(5, 2, 4, 4), diagonal=diagonal)


def layer_norm():
    return _between(nn.LayerNorm(4))


def rms_norm():
    return _between(nn.RMSNorm(4))


def gelu():
    return _between(nn.GELU())


def prelu_by_the_generic_rule():
    return _between(nn.PReLU(4))


def bilinear():
    model = Net(lambda m, x: m.out(m.a(x), x), a=nn.Linear(4, 2), out=nn.Bilinear(2, 4, 3))
    return Case(model, classes(5, 4))


def group_norm():
    return _on_images(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4))


def instance_norm():
    return _on_images(nn.Conv2d(2, 2, 2, bias=False), nn.InstanceNorm2d(2, affine=True))


def _by_rows(model, parameters, x, y):
    return reference.row_shares(model, lambda: cross_entropies(model, x, y).mean(), parameters)


def batch_norm_in_training():
    case = _on_images(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 2, 1))
    case.shares, case.diagonal = _by_rows, False
    return case


def two_batch_norms():
    model = nn.Sequential(
        *(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()),
        *(nn.Linear(4, 3), nn.BatchNorm1d(3, affine=False)),
    )
    return Case(model, classes(6, 4), shares=_by_rows)


def grouped_dilated_convolution():
    return _on_images(nn.Conv2d(2, 4, 2, dilation=2, groups=2), diagonal=True)


def transposed_convolution():
    return _on_images(nn.Conv2d(2, 2, 3), nn.ConvTranspose2d(2, 2, 2, stride=2), diagonal=True)


def transposed_convolution_with_output_padding():
    return _on_images(nn.Conv2d(2, 2, 3), nn.ConvTranspose2d(2, 2, 2, 2, 1, 1, groups=2))


def same_padding():
    return _on_images(nn.Conv2d(2, 1, 3, padding="same"), diagonal=True)


def uneven_same_padding():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns once of the copy that this needs
        return _on_images(nn.Conv2d(2, 1, 2, padding="same"), diagonal=False)


def reflect_padding():
    reflecting = nn.Conv2d(2, 1, 3, padding=1, padding_mode="reflect")
    return _on_images(nn.Conv2d(2, 2, 1), reflecting, diagonal=False)


class _ScaledLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight * 2, self.bias).sin()


def subclass_of_linear():
    return _between(_ScaledLinear(4, 4))


def weight_norm():
    return _between(parametrizations.weight_norm(nn.Linear(4, 4)))


def spectral_norm():
    return _between(parametrizations.spectral_norm(nn.Linear(4, 4)))


def _embedded(embedding, **options):
    model = Net(lambda m, x: m.out(m.table(x).tanh().mean(1)), table=embedding, out=nn.Linear(4, 3))
    return Case(model, tokens(), **options)


def embedding_with_padding():
    return _embedded(nn.Embedding(7, 4, padding_idx=0))


def embedding_for_backpack():
    model = nn.Sequential(nn.Embedding(7, 2), nn.Flatten(), nn.Linear(8, 3))
    return Case(model, tokens(), diagonal=True)


def sparse_embedding():
    def plain(model):
        model.table.sparse = False
        return model

    return _embedded(nn.Embedding(7, 4, sparse=True), plain=plain)


def _attention(forward, **options):
    attention = nn.MultiheadAttention(4, 2, **options)
    model = Net(forward, stem=nn.Linear(4, 4), attention=attention, out=nn.Linear(4, 3))
    return Case(model, classes(5, 3, 4))


def self_attention():
    def forward(m, x):
        h = m.stem(x)
        return m.out(m.attention(h, h, h, need_weights=False)[0].mean(1))

    return _attention(forward, batch_first=True)


def cross_attention_with_dropout():
    def forward(m, x):
        memory = m.stem(x).transpose(0, 1)
        return m.out(m.attention(x.transpose(0, 1)[:2], memory, memory)[0].mean(0))

    return _attention(forward, dropout=0.2, add_bias_kv=True)


def lstm():
    recurrent = nn.LSTM(4, 3, batch_first=True)
    model = Net(lambda m, x: m.out(m.rnn(x)[0][:, -1]), rnn=recurrent, out=nn.Linear(3, 3))
    return Case(model, classes(5, 3, 4))


def stacked_lstm_through_h_n():
    recurrent = nn.LSTM(4, 2, 2, batch_first=True, dropout=0.2)
    model = Net(lambda m, x: m.out(m.rnn(x)[1][0][-1]), rnn=recurrent, out=nn.Linear(2, 3))
    return Case(model, classes(5, 3, 4))


def time_first_bidirectional_gru():
    recurrent = nn.GRU(4, 2, bidirectional=True)
    model = Net(lambda m, x: m.out(m.rnn(x)[0].mean(0)), rnn=recurrent, out=nn.Linear(4, 3))
    return Case(model, lambda: (torch.randn(3, 5, 4), torch.randint(3, (5,))))


def packed_sequences():
    def forward(m, x):
        packed = pack_padded_sequence(x, [2, 3, 1, 3, 2], batch_first=True, enforce_sorted=False)
        return m.out(m.rnn(packed)[1][-1])

    model = Net(forward, rnn=nn.GRU(4, 2), out=nn.Linear(2, 3))
    return Case(model, classes(5, 3, 4), slow=True)


def mixture_of_experts():
    def forward(m, x):
        h, out = m.stem(x), x.new_zeros(len(x), 3)
        for chosen, expert in zip((x[:, 0] > 0, x[:, 0] <= 0), m.experts, strict=True):
            out[chosen] = expert(h[chosen].tanh())
        return out

    experts = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 3)])
    return Case(Net(forward, stem=nn.Linear(4, 4), experts=experts), classes(7, 4), slow=True)


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, power, gain):
        ctx.save_for_backward(x, gain)
        ctx.power = power
        return x * gain**power

    @staticmethod
    def backward(ctx, d):
        x, gain = ctx.saved_tensors
        return d * gain**ctx.power, None, (d * x).sum(0) * ctx.power * gain ** (ctx.power - 1)


def custom_function():
    return _between(Net(lambda m, x: _Scale.apply(x, 2, m.gain), gain=nn.Parameter(torch.ones(4))))
