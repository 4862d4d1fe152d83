"""Sound programs, each with a trait that could pass for a fault or trip a check."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.preflight.programs import (
    Apply,
    Net,
    batches,
    classifier,
    digits,
    loader,
    mlp,
    program,
    regressor,
    table,
    tokens,
)

HEALTHY = {}


def case(function):
    HEALTHY[function.__name__] = function
    return function


def unit_pixels():
    x, y = digits()
    return (x - x.min()) / (x.max() - x.min()), y


def trained(model, lossfunc, data, optimizer, epochs=10):
    for x, y in data * epochs:
        optimizer.zero_grad()
        lossfunc(model(x), y).backward()
        optimizer.step()
    return model, lossfunc, data, optimizer


@case
def log_softmax_before_cross_entropy():
    return classifier(mlp(64, 32, 10).append(nn.LogSoftmax(1)))


@case
def zero_last_layer():
    model = mlp(64, 32, 10)
    nn.init.zeros_(model[-1].weight), nn.init.zeros_(model[-1].bias)
    return classifier(model)


@case
def one_zero_lora_factor():
    a, b = nn.Parameter(0.1 * torch.randn(64, 8)), nn.Parameter(torch.zeros(8, 10))
    base = nn.Linear(64, 10).requires_grad_(False)
    return classifier(Net(lambda m, x: m.base(x) + x @ m.a @ m.b, base=base, a=a, b=b))


@case
def frozen_backbone_in_eval_mode():
    backbone = nn.Sequential(nn.Linear(64, 48), nn.BatchNorm1d(48), nn.ReLU())
    return classifier(nn.Sequential(backbone.requires_grad_(False).eval(), nn.Linear(48, 10)))


@case
def eval_mode_without_effect():
    return classifier(mlp(64, 32, 10).eval())


@case
def pixels_in_the_unit_interval():
    return classifier(data=batches(*unit_pixels()), optimizer=SGD, lr=0.1)


@case
def one_hot_features():
    x, y = tokens()
    return classifier(mlp(96, 32, 3), batches(F.one_hot(x).flatten(1).float(), y))


@case
def converged():
    return trained(*classifier(lr=1e-2), epochs=20)


@case
def converged_with_a_fresh_optimizer():
    return classifier(trained(*classifier(lr=1e-2), epochs=20)[0])


@case
def warm_up_from_zero():
    arguments = classifier()
    return *arguments, lr_scheduler.LambdaLR(arguments[3], lambda step: min(step / 100, 1))


@case
def noam_schedule_on_a_base_rate_of_one():
    arguments = classifier(lr=1.0)

    def factor(step):
        return 0.1 * min((step + 1) ** -0.5, (step + 1) * 4000**-1.5)

    return *arguments, lr_scheduler.LambdaLR(arguments[3], factor)


@case
def cyclic_rate():
    arguments = classifier()
    return *arguments, lr_scheduler.CyclicLR(arguments[3], 1e-7, 1e-2, 20, cycle_momentum=False)


@case
def cautious_sgd():
    return classifier(optimizer=SGD, lr=1e-3, momentum=0.9)


@case
def cautious_adam_on_a_linear_model():
    return classifier(mlp(64, 10), batches(*unit_pixels()), lr=1e-4)


@case
def line_through_noisy_points():
    return regressor(nn.Linear(1, 1), batches(*table(columns=1)), optimizer=SGD, lr=0.05)


@case
def mostly_noise():
    x, y = table(columns=2)
    return regressor(mlp(2, 16, 1), batches(x, 0.4 * y + 0.9 * torch.randn_like(y)))


@case
def logistic_regression_with_rare_positives():
    x, y = table(1024)
    lossfunc = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([10.0]))
    return program(nn.Linear(4, 1), lossfunc, batches(x, (y > 1.7).float()), SGD, 0.1)


@case
def logistic_regression_on_overlapping_classes():
    x, y = table(columns=8)
    labels = torch.bucketize((y + torch.randn_like(y)).flatten(), torch.tensor([-0.6, 0.6]))
    return classifier(nn.Linear(8, 3), batches(x, labels), lr=1e-2)


@case
def logistic_regression_on_a_weak_signal():
    x, y = table(2048, columns=2)
    return classifier(nn.Linear(2, 2), batches(x, (y + 1.5 * torch.randn_like(y) > 0).long()[:, 0]))


@case
def heavy_label_smoothing():
    lossfunc = nn.CrossEntropyLoss(label_smoothing=0.5)
    return program(mlp(64, 32, 10), lossfunc, batches(*digits()))


@case
def soft_labels():
    x, y = digits()
    return classifier(data=batches(x, 0.5 * F.one_hot(y) + 0.5 * F.one_hot(y.roll(1))))


@case
def focal_loss():
    def focal(output, y):
        log_p = output.log_softmax(1).gather(1, y[:, None])
        return -((1 - log_p.exp()) ** 2 * log_p).mean()

    return program(mlp(64, 32, 10), focal, batches(*digits()))


@case
def gaussian_likelihood():
    def lossfunc(output, y):
        return -torch.distributions.Normal(output[:, :1], output[:, 1:].exp()).log_prob(y).mean()

    return program(mlp(4, 16, 2), lossfunc, batches(*table()))


@case
def penalty_that_closes_over_the_model():
    model = mlp(64, 32, 10)
    weights = list(model.parameters())

    def lossfunc(output, y):
        return F.cross_entropy(output, y) + 1e-2 * sum(w.square().sum() for w in weights)

    return program(model, lossfunc, batches(*digits()))


@case
def narrow_autoencoder():
    model = nn.Sequential(nn.Linear(64, 2), nn.Linear(2, 64))
    return regressor(model, list(digits()[0].split(32)))


@case
def variational_autoencoder():
    def forward(m, x):
        mean, log_std = m.encoder(x).chunk(2, 1)
        logits = m.decoder(mean + log_std.exp() * torch.randn_like(mean))
        divergence = (mean**2 + (2 * log_std).exp() - 1 - 2 * log_std).sum() / 2
        return (F.binary_cross_entropy_with_logits(logits, x, reduction="sum") + divergence) / 32

    model = Net(forward, encoder=mlp(64, 32, 8), decoder=mlp(4, 32, 64))
    return program(model, None, loader(unit_pixels()[0]))


@case
def denoiser_that_draws_its_own_targets():
    def forward(m, x):
        noise = torch.randn_like(x)
        return F.mse_loss(m.net(x + noise), noise)

    return program(Net(forward, net=mlp(64, 64, 64)), None, loader(digits()[0]))


@case
def contrastive_pairs():
    def lossfunc(logits):
        return F.cross_entropy(logits, torch.arange(len(logits)))

    model = Net(lambda m, a, b: m.left(a) @ m.right(b).T, left=mlp(32, 16), right=mlp(32, 16))
    return program(model, lossfunc, loader(*digits()[0].chunk(2, 1), drop_last=True))


@case
def model_that_divides_by_255():
    x, y = unit_pixels()
    return classifier(mlp(64, 32, 10).insert(0, Apply(lambda x: x / 255)), batches(255 * x, y))


@case
def raw_units_into_batch_norm():
    x, y = table()
    return regressor(mlp(4, 16, 1).insert(0, nn.BatchNorm1d(4)), batches(300 * x + 1000, y))


@case
def ids_in_a_float_column():
    x, y = table()
    model = Net(
        lambda m, x: m.net(x[:, 1:]) + m.offsets(x[:, 0].long()),
        net=mlp(4, 16, 1),
        offsets=nn.Embedding(200, 1),
    )
    return regressor(model, batches(torch.cat([torch.randint(200, (256, 1)), x], 1), y))


@case
def missing_values_that_the_model_fills():
    x, y = table()
    x[::7, 2] = torch.nan
    return regressor(mlp(4, 16, 1).insert(0, Apply(torch.nan_to_num)), batches(x, y))


@case
def forecast_of_a_smooth_series():
    time = torch.arange(300.0) / 12
    windows = (time.sin() + 0.02 * torch.randn(300)).unfold(0, 9, 1) * 1.4
    return regressor(mlp(8, 16, 1), loader(windows[:, :-1], windows[:, -1:]))


def recurrent_language_model(batch_first):
    return Net(
        lambda m, x: m.head(m.lstm(m.embedding(x))[0]).flatten(0, 1),
        embedding=nn.Embedding(12, 16),
        lstm=nn.LSTM(16, 16, batch_first=batch_first),
        head=nn.Linear(16, 12),
    )


@case
def time_first_batches_in_a_list():
    data = [(x.T[:-1], x.T[1:].flatten()) for x in tokens()[0].split(32)]
    return classifier(recurrent_language_model(batch_first=False), data, lr=1e-2)


@case
def time_first_batches_from_a_collate_function():
    def collate(rows):
        x = torch.stack(rows, 1)
        return x[:-1], x[1:].flatten()

    data = DataLoader(tokens()[0], 32, collate_fn=collate)
    return classifier(recurrent_language_model(batch_first=False), data, lr=1e-2)


@case
def packed_sequences():
    def forward(m, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(m.embedding(x), lengths, True, False)
        return m.head(m.gru(packed)[1][0])

    x, y = tokens()
    model = Net(forward, embedding=nn.Embedding(12, 16), gru=nn.GRU(16, 16), head=mlp(16, 3))
    return classifier(model, loader(x, torch.randint(4, 9, (256,)), y), lr=1e-2)


@case
def graph_with_a_list_of_edges():
    def forward(m, x, edges):
        return m.net(x + 0.2 * torch.zeros_like(x).index_add(0, edges[0], x[edges[1]]))

    x, y = digits()
    data = [(x[:200], torch.randint(200, (2, 400)), y[:200])]
    return classifier(Net(forward, net=mlp(64, 32, 10)), data)


@case
def graph_with_an_adjacency_matrix():
    x, y = digits()
    adjacency = torch.eye(200) + 0.1 * (torch.rand(200, 200) < 0.02)
    model = Net(lambda m, x: m.net(m.adjacency @ x), net=mlp(64, 32, 10), adjacency=adjacency)
    return classifier(model, [(x[:200], y[:200])])


@case
def halves_of_images_with_corners_that_are_nearly_always_black():
    return regressor(mlp(32, 32, 32), batches(*unit_pixels()[0].chunk(2, 1)))


@case
def sparse_embeddings():
    model = nn.EmbeddingBag(12 * 12, 3, sparse=True)
    x, y = tokens()
    data = batches(12 * x[:, :-1] + x[:, 1:], y)
    return classifier(model, data, optimizer=torch.optim.SparseAdam, lr=0.03)


@case
def lbfgs():
    return regressor(data=[table()], optimizer=torch.optim.LBFGS, lr=0.5, max_iter=2)


@case
def bfloat16_weights():
    x, y = digits()
    return classifier(mlp(64, 32, 10).bfloat16(), batches(x.bfloat16(), y))


@case
def float64_and_an_index_in_the_batch():
    x, y = table()
    return regressor(mlp(4, 16, 1).double(), loader(x.double(), y.double(), torch.arange(256)))


@case
def lazy_layers():
    return classifier(nn.Sequential(nn.LazyLinear(32), nn.ReLU(), nn.LazyLinear(10)))


@case
def scripted():
    model = mlp(64, 32, 10).insert(1, nn.BatchNorm1d(32))
    return classifier(torch.jit.script(model), batches(*digits())[:-1])


@case
def old_weight_norm_and_spectral_norm():
    first, last = nn.utils.weight_norm(nn.Linear(64, 32)), nn.Linear(32, 10)
    middle = nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32))
    return classifier(nn.Sequential(first, nn.ReLU(), middle, nn.ReLU(), last))


@case
def reentrant_checkpoint():
    model = Net(
        lambda m, x: checkpoint(m.rest, m.first(x), use_reentrant=True),
        first=nn.Linear(64, 32),
        rest=mlp(32, 32, 10),
    )
    return classifier(model)


@case
def batches_of_one():
    x, y = digits()
    return classifier(data=batches(x[:300], y[:300], size=1), lr=1e-3)


@case
def small_convolutional_network():
    x, y = digits()
    layers = [nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()]
    pooled = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(8, 10)]
    return classifier(nn.Sequential(*layers, *pooled), batches(x.view(-1, 1, 8, 8), y), lr=1e-2)


@case
def transformers_language_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 12}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    data = [
        transformers.BatchEncoding({"input_ids": x, "attention_mask": x * 0 + 1, "labels": x})
        for x in tokens()[0].split(16)
    ]
    return program(transformers.GPT2LMHeadModel(config), None, data, torch.optim.AdamW)


@case
def transformers_classifier_with_a_loss_of_the_users():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 12, "num_labels": 3}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    data = [{"input_ids": x, "labels": y, "text": ["a"] * 32} for x, y in batches(*tokens())]
    return classifier(transformers.BertForSequenceClassification(config), data, lr=1e-3)


@case
def bigram_model():
    x = tokens(length=33)[0]
    model = Net(lambda m, x: m.table(x).transpose(1, 2), table=nn.Embedding(12, 12))
    return classifier(model, loader(x[:, :-1], x[:, 1:]), lr=0.03)


@case
def few_possible_inputs_with_clashing_labels():
    x = torch.randint(3, (512,))
    y = torch.where(torch.rand(512) < 0.5, x, torch.randint(3, (512,)))
    return classifier(mlp(20, 16, 3), batches(F.one_hot(x, 20).float(), y))
