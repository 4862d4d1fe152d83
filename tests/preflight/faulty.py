"""Programs with one fault each. A name is the fault's code, two underscores, and its form."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD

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

FAULTY = {}


def case(function):
    FAULTY[function.__name__] = function
    return function


def filled(model, fill):
    for layer in model:
        if isinstance(layer, nn.Linear):
            fill(layer.weight.data), layer.bias.data.zero_()
    return model


@case
def non_finite__logarithm():
    return classifier(mlp(64, 32, 10).insert(1, Apply(torch.log)))


@case
def non_finite__root_of_zero_in_the_backward_pass():
    return classifier(mlp(64, 32, 10).insert(1, Apply(lambda x: (x * (x > 0)).sqrt())))


@case
def non_finite__one_missing_value_late_in_the_epoch():
    x, y = table(4096)
    x[4000, 2] = torch.nan
    return regressor(data=batches(x, y, size=16))


@case
def lr_too_high__diverging():
    return regressor(optimizer=SGD, lr=3.0)


@case
def lr_too_high__killing_units():
    return classifier(mlp(64, 32, 32, 10), lr=0.5)


@case
def lr_too_low__adam():
    return classifier(lr=1e-6)


@case
def lr_too_low__with_a_decay():
    arguments = classifier(optimizer=SGD, lr=1e-5)
    return (*arguments, torch.optim.lr_scheduler.CosineAnnealingLR(arguments[3], 1000))


@case
def lr_too_low__zero():
    return classifier(lr=0.0)


@case
def vanishing_gradients__sigmoids():
    return classifier(mlp(64, *[16] * 9, 10, activation=nn.Sigmoid), optimizer=SGD, lr=0.1)


@case
def dead_units__negative_bias():
    model = mlp(64, 32, 10)
    model[0].bias.data.fill_(-10)
    return classifier(model)


@case
def saturated_units__large_weights():
    model = filled(mlp(64, 32, 32, 10, activation=nn.Tanh), lambda w: w.normal_(std=5))
    return classifier(model, optimizer=SGD, lr=0.05)


@case
def saturated_units__with_a_rate_that_suffers_from_it():
    model = filled(mlp(4, 64, 1, activation=nn.Tanh), lambda w: w.normal_(std=0.1))
    model[0].weight.data.normal_(std=30)
    return regressor(model, optimizer=SGD, lr=0.1)


@case
def not_in_optimizer__built_for_another_model():
    return mlp(64, 32, 10), *classifier()[1:]


@case
def bad_init__zeros():
    return classifier(filled(mlp(64, 32, 10), torch.Tensor.zero_))


@case
def bad_init__unit_variance():
    return classifier(filled(mlp(64, 64, 64, 10), torch.Tensor.normal_))


@case
def target_leakage__label_as_a_column():
    x, y = digits()
    column = (y[:, None] - 4.5) / 3
    return classifier(mlp(65, 32, 10), batches(torch.cat([x, column], 1), y))


@case
def eval_mode__dropout():
    return classifier(mlp(64, 32, 10).insert(2, nn.Dropout(0.3)).eval())


@case
def not_in_optimizer__replaced_head():
    arguments = classifier()
    arguments[0][-1] = nn.Linear(32, 10)
    return arguments


@case
def not_in_optimizer__plain_list():
    layers = [nn.Linear(64, 32)]
    return classifier(Net(lambda m, x: m.head(m.all[0](x).relu()), all=layers, head=mlp(32, 10)))


@case
def detached_graph__between_layers():
    return classifier(mlp(64, 32, 10).insert(2, Apply(torch.Tensor.detach)))


@case
def detached_graph__loss_from_an_item():
    def lossfunc(output, y):
        return torch.tensor(F.cross_entropy(output, y).item(), requires_grad=True)

    return program(mlp(64, 32, 10), lossfunc, batches(*digits()))


@case
def inplace_modification__after_sigmoid():
    return classifier(mlp(64, 32, 10, activation=nn.Sigmoid).insert(2, Apply(lambda x: x.mul_(2))))


@case
def double_softmax__last_layer():
    return classifier(mlp(64, 32, 10).append(nn.Softmax(1)))


@case
def loss_broadcast__flat_target():
    x, y = table()
    return regressor(data=batches(x, y.flatten()))


@case
def input_scale__one_column_in_raw_units():
    x, y = table()
    return regressor(data=batches(x * torch.tensor([1, 1, 5e4, 1]), y), optimizer=SGD, lr=0.01)


@case
def input_scale__integers_cast_by_the_model():
    x, y = digits()
    model = mlp(64, 32, 10).insert(0, Apply(torch.Tensor.float))
    return classifier(model, batches((80 * (x - x.min())).long(), y))


@case
def bad_init__huge_outputs():
    model = filled(mlp(4, 64, 64, 1), lambda w: w.normal_(std=3))
    return regressor(model, optimizer=SGD, lr=0.01)


@case
def target_scale__prices():
    x, y = table()
    return regressor(data=batches(x, 2e5 + 5e4 * y), optimizer=SGD, lr=0.01)


@case
def unshuffled_data__long_runs_of_a_class():
    x, y = digits()
    order = y.argsort(stable=True).repeat_interleave(8)
    return classifier(data=batches(x[order], y[order], size=16))


@case
def samples_mix__batch_first():
    model = Net(
        lambda m, x: m.head(m.lstm(m.embedding(x))[0][:, -1]),
        embedding=nn.Embedding(12, 8),
        lstm=nn.LSTM(8, 16),
        head=nn.Linear(16, 3),
    )
    return classifier(model, batches(*tokens()))


@case
def cannot_overfit__softplus_on_signed_targets():
    x, y = table()
    return regressor(mlp(4, 16, 1).append(nn.Softplus()), batches(x, y - 1))


@case
def target_range__tanh_on_logits():
    return classifier(mlp(64, 32, 10).append(nn.Tanh()))


@case
def cannot_overfit__a_line_for_exclusive_or():
    x = torch.randn(256, 2)
    return classifier(nn.Linear(2, 2), batches(x, (x.prod(1) > 0).long()))


@case
def device_mismatch__one_layer():
    model = mlp(64, 32, 10)
    model[2].to("meta")
    return classifier(model, loader(*digits()))


@case
def lr_too_high__after_the_warm_up():
    arguments = classifier(lr=3.0)
    return (*arguments, torch.optim.lr_scheduler.LambdaLR(arguments[3], lambda t: min(t / 50, 1)))
