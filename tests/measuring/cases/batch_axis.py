import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import CALL, PAIR, ROW_OF_A_CALL, Case, classes
from tests.measuring.cases.parts import Net, mlp, tokens, weight


def _time_first_tagging(length, size):
    def losses(m, x, y):
        return F.cross_entropy(m(x).permute(1, 2, 0), y.T, reduction="none").mean(1)

    def loss(m, x, y):
        return F.cross_entropy(m(x).view(-1, 3), y.view(-1))

    model = Net(lambda m, x: m.out(m.rnn(x)[0]), rnn=nn.LSTM(4, 2), out=nn.Linear(2, 3))
    return Case(
        model,
        lambda: (torch.randn(length, size, 4), torch.randint(3, (length, size))),
        losses,
        loss,
    )


def time_first():
    return _time_first_tagging(3, 5)


def time_first_with_as_many_steps_as_samples():
    return _time_first_tagging(4, 4)


def time_first_attention_with_as_many_steps_as_samples():
    layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0)
    model = Net(lambda m, x: m.out(m.layer(m.table(x)).mean(0)), layer=layer)
    model.table, model.out = nn.Embedding(7, 4), nn.Linear(4, 3)
    return Case(model, tokens(4, 4))


def transposed_inside_with_as_many_steps_as_samples():
    model = Net(lambda m, x: m.out(m.a(x.transpose(0, 1)).tanh().mean(0)))
    model.a, model.out = nn.Linear(4, 4), nn.Linear(4, 3)
    return Case(model, classes(4, 4, 4))


def layers_on_flattened_tokens():
    model = Net(lambda m, x: m.net(x.flatten(0, 1)).view(len(x), -1, 3).mean(1), net=mlp())
    return Case(model, classes(5, 3, 4))


def output_of_flattened_tokens():
    def losses(m, x, y):
        return F.cross_entropy(m(x), y.flatten(), reduction="none").view(y.shape).mean(1)

    model = Net(lambda m, x: m.net(x.flatten(0, 1)), net=mlp())
    return Case(
        model, lambda: (torch.randn(5, 2, 4), torch.randint(3, (5, 2))), losses, guessed_axis=0
    )


def output_of_as_many_flattened_tokens_as_classes():
    case = output_of_flattened_tokens()
    case.batch, case.guessed_axis = lambda: (torch.randn(5, 3, 4), torch.randint(3, (5, 3))), None
    return case


def flattened_before_the_model():
    def losses(m, x, y):
        return F.cross_entropy(m(x.flatten(0, 1)), y.flatten(), reduction="none").view(5, 3).mean(1)

    return Case(
        mlp(),
        lambda: (torch.randn(5, 3, 4), torch.randint(3, (5, 3))),
        losses,
        info=lambda *_: {"batch_size": 5},
    )


def convolution_on_frames():
    def forward(m, x):
        return m.out(m.conv(x.flatten(0, 1)).tanh().view(len(x), -1))

    model = Net(forward, conv=nn.Conv1d(2, 2, 3), out=nn.Linear(12, 3))
    return Case(model, classes(5, 3, 2, 4))


def _with_positions(position, length, **parts):
    model = Net(lambda m, x: m.out((m.table(x) + position(m, x.shape[1])).tanh().mean(1)), **parts)
    model.table, model.out = nn.Embedding(7, 4), nn.Linear(4, 3)
    return Case(model, tokens(4, length))


def position_table_with_as_many_steps_as_samples():
    return _with_positions(lambda m, t: m.places(torch.arange(t)), 4, places=nn.Embedding(6, 4))


def position_table_with_a_leading_one():
    return _with_positions(
        lambda m, t: m.places(torch.arange(t)[None]), 3, places=nn.Embedding(6, 4)
    )


def position_parameter():
    return _with_positions(lambda m, t: m.places, 4, places=weight(4, 4))


def sliced_position_parameter():
    return _with_positions(lambda m, t: m.places[:, :t], 3, places=weight(1, 6, 4))


def class_tokens():
    def forward(m, x):
        tokens = [m.first.expand(len(x), -1, -1), x, m.last.repeat(len(x), 1, 1)]
        return m.net(torch.cat(tokens, 1)).prod(1)

    model = Net(forward, net=mlp(), first=weight(1, 1, 4), last=weight(1, 1, 4))
    return Case(model, classes(5, 2, 4))


def short_last_batch():
    sizes = iter([6, 6, 2])
    return Case(mlp(), lambda: classes(next(sizes), 4)())


def changing_sequence_length():
    lengths = iter([5, 3, 2])
    model = Net(lambda m, x: m.net(x).mean(1), net=mlp())
    return Case(model, lambda: classes(5, next(lengths), 4)())


def as_many_samples_as_features_and_classes():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    return Case(model, classes(4, 4, count=4), diagonal=True)


def _recurrent(forward):
    return Net(forward, rnn=nn.GRU(4, 2), out=nn.Linear(2, 3))


def time_first_with_a_length_that_divides_the_batch():
    lengths = iter([3, 2, 4])
    model = _recurrent(lambda m, x: m.out(m.rnn(x)[0][-1]))
    return Case(model, lambda: (torch.randn(next(lengths), 8, 4), torch.randint(3, (8,))))


def time_first_with_a_flat_output():
    def losses(m, x, y):
        return F.cross_entropy(m(x), y.flatten(), reduction="none").view(y.shape).mean(0)

    model = _recurrent(lambda m, x: m.out(m.rnn(x)[0].flatten(0, 1)))
    return Case(model, lambda: (torch.randn(2, 6, 4), torch.randint(3, (2, 6))), losses)


def first_input_without_the_samples():
    def losses(m, x, y):
        return F.cross_entropy(m(torch.ones(1, 4), x), y, reduction="none")

    return Case(Net(lambda m, t, x: m.net(x + t), net=mlp()), classes(6, 4), losses)


def first_input_whose_length_divides_the_batch():
    def losses(m, x, y):
        return F.cross_entropy(m(torch.eye(2) + 0.5, x), y, reduction="none")

    model = Net(lambda m, links, x: m.net(links @ x).mean(1), net=mlp())
    return Case(model, classes(6, 2, 4), losses)


def output_made_of_parameters_alone():
    def losses(m, x, _):
        mean, spread = m(x)
        return ((mean - x[:, :3]) / spread).square().sum(1) + spread.log().sum()

    model = Net(lambda m, x: (m.net(x), m.log_spread.exp()), net=mlp(), log_spread=weight(3))
    return Case(model, classes(6, 4), losses, reveals_losses=False, slow=True)


def one_loss_summed_over_calls():
    def loss(m, x, y):
        pairs = zip(x.split([5, 3]), y.split([5, 3]), strict=True)
        return sum(F.cross_entropy(m(a), b, reduction="sum") for a, b in pairs) / 8

    return Case(mlp(), classes(8, 4), loss=loss, reveals_losses=False, sample=ROW_OF_A_CALL)


def calls_on_chunks_with_a_penalty():
    def losses(m, x, y):
        return F.cross_entropy(m(x), y, reduction="none") + m[0].weight.square().sum() / 9

    def loss(m, x, y):
        logits = torch.cat([m(chunk) for chunk in x.split(4)])
        return F.cross_entropy(logits, y) + m[0].weight.square().sum() / 9

    return Case(mlp(), classes(8, 4), losses, loss, reveals_losses=False, sample=ROW_OF_A_CALL)


def padding_that_first_appears_in_a_later_batch():
    def forward(m, x):
        mask, h = x[..., 0] != 0, x.new_zeros(*x.shape[:2], 3)
        h[mask] = m.net(x[mask])
        return h.sum(1)

    def batch():
        x, y = classes(4, 3, 4)()
        x[0, 3 - next(padding) :] = x[1, 3 - next(padding) :] = 0
        return x, y

    padding = iter([0, 0, 2, 2, 1, 0])
    return Case(Net(forward, net=mlp()), batch, slow=True)


def one_call_for_each_sample():
    def loss(m, x, y):
        return F.cross_entropy(torch.cat([m(row) for row in x.split(1)]), y)

    return Case(mlp(), classes(4, 4), loss=loss, reveals_losses=False, sample=CALL)


def samples_without_a_batch_axis():
    def loss(m, x, y):
        return F.cross_entropy(torch.stack([m(row) for row in x]), y)

    return Case(mlp(), classes(5, 4), loss=loss, reveals_losses=False, sample=CALL)


def one_layer_whose_output_is_shaped_like_its_weight():
    def losses(m, x, y):
        return F.mse_loss(m(x), y, reduction="none")[:, 0]

    return Case(nn.Linear(4, 1, False), lambda: (torch.randn(4, 4), torch.randn(4, 1)), losses)


def regions_of_a_list_of_images():
    """At first there are as many regions as images, and later equally many in each."""

    def pool(_, features, regions):
        return torch.cat([one * some for one, some in zip(features, regions, strict=True)])

    def forward(m, images, regions):
        features = m.body(torch.stack([image.mean(0) for image in images])).tanh()
        return m.whole(features), m.part(m.pool(features, regions))

    def losses(m, images, regions):
        whole, parts = m(images, regions)
        runs = parts.square().split([len(some) for some in regions])
        return whole.square().sum(1) + torch.stack([run.sum() for run in runs])

    def batch():
        return [torch.randn(n, 4) for n in (2, 5, 4, 3)], [torch.randn(n, 5) for n in next(counts)]

    counts = iter([(2, 0, 1, 1), (2, 2, 2, 2), (1, 4, 2, 1)])
    layers = {"body": nn.Linear(4, 5), "whole": nn.Linear(5, 3), "part": nn.Linear(5, 3)}
    return Case(Net(forward, pool=Net(pool), **layers), batch, losses, reveals_losses=False)


def a_list_of_two_views_of_a_batch():
    def losses(m, views):
        first, second = m(list(views)).chunk(2)
        return (first - second).square().sum(1)

    model = Net(lambda m, views: m.net(torch.cat(views)), net=mlp())
    model.net[2].bias.requires_grad_(False)  # it cancels
    return Case(model, lambda: (torch.randn(2, 5, 4),), losses, reveals_losses=False, sample=PAIR)
