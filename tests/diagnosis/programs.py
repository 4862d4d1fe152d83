"""Arguments of `Training`: with one fault each, and sound ones that resemble them."""
# ruff: noqa: C408

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.checkpoint import checkpoint

from tests.diagnosis.training import Apply, mlp, ordinary, validating


def nothing(model):
    pass


def sgd(rate, **options):
    return lambda model: SGD(model.parameters(), rate, **options)


def filled(model, values):
    for name, value in values.items():
        nn.init.constant_(model.get_parameter(name), value)
    return model


def inputs(change):
    return lambda x, y, held_x, held_y: (change(x), y, change(held_x), held_y)


def regression(change=lambda target: target):
    def target(x):
        return change(x[:, 20:24].sum(1, keepdim=True) / 2)

    return lambda x, _y, held_x, _held_y: (x, target(x), held_x, target(held_x))


def regressor():
    return mlp(outputs=1)


def with_dropout():
    return mlp(nn.Dropout(0.2))


class Functional(nn.Module):
    def __init__(self, follows_mode=True, shift=0.0):
        super().__init__()
        self.hidden, self.head = nn.Linear(64, 32), nn.Linear(32, 10)
        self.hidden.bias.data += shift
        self.follows_mode = follows_mode

    def forward(self, x):
        training = self.training or not self.follows_mode
        return self.head(F.dropout(F.relu(self.hidden(x)), 0.2, training))


class Factors(nn.Module):
    def __init__(self, deviation):
        super().__init__()
        self.down = nn.Parameter(deviation * torch.randn(32, 4))
        self.up = nn.Parameter(torch.zeros(4, 32))

    def forward(self, x):
        return x + x @ self.down @ self.up


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(32, 32)]

    def forward(self, x):
        return self.layers[0](x)


class Spare(nn.Module):
    """One layer runs for nothing, as BERT's pooler often does, and one never runs."""

    def __init__(self):
        super().__init__()
        self.body, self.pooler, self.unused = mlp(), nn.Linear(10, 10), nn.Linear(3, 3)

    def forward(self, x):
        scores = self.body(x)
        return scores, self.pooler(scores)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.reentrant = nn.Sequential(nn.Linear(32, 32), nn.ReLU()), reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


def frozen_backbone():
    backbone = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2))
    return nn.Sequential(backbone.requires_grad_(False).eval(), nn.Linear(32, 10))


def never_clearing(run, loss):
    run.backward(loss())
    run.optimizer.step()


def clearing_early(run, loss):
    run.backward(loss())
    run.optimizer.zero_grad(set_to_none=False)
    run.optimizer.step()


def never_stepping(run, loss):
    run.optimizer.zero_grad()
    run.backward(loss())


def accumulating(clears_each=False):
    def body(run, loss):
        for index in range(3):
            if clears_each or index == 0:
                run.optimizer.zero_grad()
            run.backward(loss() / 3, last=index == 2)
        run.optimizer.step()

    return body


def stepping_every_fourth(run, loss):
    run.backward(loss() / 4)
    if run.step % 4 == 3:
        run.optimizer.step()
        run.optimizer.zero_grad()


def wrapping_only_the_last(run, loss):
    run.optimizer.zero_grad()
    loss().backward()
    never_clearing(run, loss)


def in_a_closure(run, loss):
    def closure():
        run.optimizer.zero_grad()
        value = run.lossfunc(run.model(run.x[:200]), run.y[:200])
        run.backward(value)
        return value

    run.optimizer.step(closure)


def with_pseudo_labels(run, loss):
    with torch.no_grad():
        run.model(run.held_x[:8])
    ordinary(run, loss)


def replace_head(model):
    model[-1] = nn.Linear(32, 10)


def by_class(x, y, *held_out):
    return x[y.argsort()], y.sort().values, *held_out


def leaking(rows):
    return lambda x, y, hx, hy: (
        x[:200],
        y[:200],
        torch.cat([x[:rows], hx[rows:]]),
        torch.cat([y[:rows], hy[rows:]]),
    )


def one_batch(x, y, *_):
    return x[:32], y[:32], x[:32], y[:32]


def xor(*_):
    x = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    return x, torch.tensor([0, 1, 1, 0]), None, None


def deep_sigmoids():
    return mlp(
        *(m for _ in range(6) for m in (nn.Linear(32, 32), nn.Sigmoid())), activation=nn.Sigmoid
    )


def squares(output, target):
    return ((target - output) ** 2).mean()


def first_output(outputs, y):
    return F.cross_entropy(outputs[0], y)


def soft_labels(output, y):
    return F.cross_entropy(output, F.one_hot(y, 10).float())


# The code, a form, what `where` must be, and the program.
FAULTY = [
    ("non_finite", "forward", "2", dict(model=lambda: mlp(Apply(torch.log)))),
    ("non_finite", "backward", "2", dict(model=lambda: mlp(Apply(lambda x: (x - x).sqrt() + x)))),
    (
        "non_finite",
        "target",
        "target",
        dict(model=regressor, lossfunc=F.mse_loss, data=regression(lambda t: t.log())),
    ),
    ("non_finite", "loss", "loss", dict(lossfunc=lambda output, y: output.log().mean())),
    (
        "lr_too_high",
        "to NaN",
        None,
        dict(model=regressor, lossfunc=squares, data=regression(), optimizer=sgd(2.0), steps=40),
    ),
    (
        "lr_too_high",
        "dead after",
        None,
        dict(optimizer=lambda m: Adam(m.parameters(), 3.0), steps=40),
    ),
    ("lr_too_high", "in one step", None, dict(optimizer=sgd(1e30))),
    (
        "data_leakage",
        "one batch",
        "validation",
        dict(data=one_batch, shuffle=False, evaluate=validating()),
    ),
    (
        "no_better_than_baseline",
        "linear xor",
        None,
        dict(model=lambda: nn.Linear(2, 2), data=xor, shuffle=False, optimizer=sgd(0.5), steps=130),
    ),
    ("lr_too_low", "sgd", None, dict(optimizer=sgd(1e-5), steps=40)),
    (
        "vanishing_gradients",
        "sigmoids",
        "0",
        dict(model=deep_sigmoids, optimizer=sgd(0.1), steps=40),
    ),
    ("dead_units", "functional", "hidden", dict(model=lambda: Functional(shift=-9))),
    (
        "saturated_units",
        "tanh",
        "0",
        dict(model=lambda: filled(mlp(activation=nn.Tanh), {"0.bias": 9})),
    ),
    ("bad_init", "constant", "0.weight", dict(model=lambda: filled(mlp(), {"0.weight": 0.01}))),
    ("bad_init", "two zero factors", "2.down", dict(model=lambda: mlp(Factors(0)))),
    (
        "overfitting",
        "wrong labels",
        None,
        dict(
            data=lambda x, y, *held: (x[:60], torch.cat([y[:40], y[:20]]), *held),
            evaluate=validating(),
            steps=120,
        ),
    ),
    ("data_leakage", "validation", "validation", dict(data=leaking(60), evaluate=validating())),
    ("data_leakage", "test", "test", dict(data=leaking(200), evaluate=validating("test"))),
    (
        "eval_mode",
        "after validation",
        "2",
        dict(model=with_dropout, evaluate=validating(after=nothing)),
    ),
    (
        "eval_mode",
        "batch norm",
        "2",
        dict(model=lambda: mlp(nn.BatchNorm1d(32)), prepare=nn.Module.eval),
    ),
    ("eval_mode", "functional", "Functional", dict(model=Functional, prepare=nn.Module.eval)),
    (
        "train_mode_in_eval",
        "named",
        "2",
        dict(model=with_dropout, evaluate=validating(before=nothing)),
    ),
    (
        "train_mode_in_eval",
        "unnamed",
        "2",
        dict(model=with_dropout, evaluate=validating(None, nothing, logs=False)),
    ),
    (
        "train_mode_in_eval",
        "functional",
        "Functional",
        dict(model=lambda: Functional(False), evaluate=validating()),
    ),
    ("zero_grad_missing", "adam", None, dict(body=never_clearing)),
    ("zero_grad_missing", "no optimizer", None, dict(body=never_clearing, hide_optimizer=True)),
    (
        "gradients_discarded",
        "before the step",
        None,
        dict(body=clearing_early, optimizer=sgd(0.1, weight_decay=0.01)),
    ),
    ("gradients_discarded", "accumulating", None, dict(body=accumulating(clears_each=True))),
    ("not_updating", "cleared", None, dict(body=never_stepping)),
    (
        "not_updating",
        "piling up",
        None,
        dict(body=lambda run, loss: run.backward(loss()), steps=30),
    ),
    ("not_in_optimizer", "new head", "2", dict(prepare=replace_head)),
    ("not_in_optimizer", "plain list", "2.layers[0]", dict(model=lambda: mlp(Listed()))),
    ("not_in_optimizer", "of a copy", "0", dict(optimizer=lambda _: SGD(mlp().parameters(), 0.1))),
    ("detached_graph", "rounding", "0", dict(model=lambda: mlp(Apply(torch.round)))),
    (
        "zero_grad_missing",
        "from step 42",
        None,
        dict(
            body=lambda run, loss: (never_clearing if run.step > 41 else ordinary)(run, loss),
            steps=58,
        ),
    ),
    ("detached_graph", "inside", "0", dict(model=lambda: mlp(Apply(lambda x: x.data)))),
    (
        "detached_graph",
        "loss",
        "loss",
        dict(lossfunc=lambda o, y: F.cross_entropy(o, y).detach().requires_grad_()),
    ),
    (
        "scheduler_misconfigured",
        "per batch",
        None,
        dict(schedule=lambda o: lr_scheduler.StepLR(o, 2), steps=40),
    ),
    (
        "double_softmax",
        "softmax",
        "loss",
        dict(lossfunc=lambda o, y: F.cross_entropy(o.softmax(1), y)),
    ),
    (
        "double_softmax",
        "written out",
        "loss",
        dict(model=lambda: mlp().append(Apply(lambda x: x.exp() / x.exp().sum(1, True)))),
    ),
    (
        "double_softmax",
        "sigmoid",
        "loss",
        dict(
            lossfunc=lambda o, y: F.binary_cross_entropy_with_logits(
                o[:, 0].sigmoid(), (y > 4).float()
            )
        ),
    ),
    (
        "loss_broadcast",
        "written out",
        "loss",
        dict(model=regressor, lossfunc=squares, data=regression(torch.flatten)),
    ),
    (
        "loss_broadcast",
        "l1",
        "loss",
        dict(
            model=regressor,
            lossfunc=lambda o, t: F.l1_loss(*torch.broadcast_tensors(o[:, 0], t)),
            data=regression(),
        ),
    ),
    ("input_scale", "bytes", "input", dict(data=inputs(lambda x: (x + 1) * 90))),
    (
        "input_scale",
        "one column",
        "input column 5",
        dict(data=inputs(lambda x: x + 1000 * (torch.arange(64) == 5))),
    ),
    (
        "input_scale",
        "divided inside",
        "input",
        dict(model=lambda: mlp().insert(0, Apply(lambda x: x / 1000))),
    ),
    (
        "target_scale",
        "written out",
        "target",
        dict(model=regressor, lossfunc=squares, data=regression(lambda t: 500 * t + 2000)),
    ),
    (
        "unshuffled_data",
        "soft labels",
        None,
        dict(data=by_class, shuffle=False, lossfunc=soft_labels, steps=24),
    ),
    (
        "updates_lost",
        "bfloat16",
        None,
        dict(
            model=lambda: mlp().bfloat16(), data=inputs(torch.Tensor.bfloat16), optimizer=sgd(1e-3)
        ),
    ),
    (
        "labels_unrelated",
        "random labels",
        "labels",
        dict(
            model=lambda: nn.Linear(64, 10),
            lossfunc=lambda o, y: F.cross_entropy(o, torch.randint_like(y, 10)),
            steps=130,
        ),
    ),
]

HEALTHY = {
    "plain": dict(evaluate=validating()),
    "ids as floats": dict(
        model=lambda: nn.Sequential(
            Apply(torch.Tensor.long), nn.Embedding(200, 1), nn.Flatten(), mlp()
        ),
        data=inputs(lambda x: (x * 30 + 50).round()),
    ),
    "one target, as for a generator": dict(
        lossfunc=lambda o, y: F.binary_cross_entropy_with_logits(
            o[:, 0].tanh(), torch.ones(len(y))
        ),
        steps=130,
    ),
    "at the optimum of an unknown loss": dict(
        model=lambda: filled(nn.Linear(64, 1), {"weight": 0, "bias": 1e-3}),
        lossfunc=lambda o, y: o.pow(4).mean(),
    ),
    "a graph split by a mask": dict(
        data=one_batch,
        shuffle=False,
        evaluate=validating(),
        lossfunc=lambda o, y: F.cross_entropy(o[:20], y[:20]),
    ),
    "log_softmax": dict(model=lambda: mlp().append(nn.LogSoftmax(1))),
    "one zero factor": dict(model=lambda: mlp(Factors(0.1))),
    "zero last layer": dict(model=lambda: filled(mlp(), {"2.weight": 0, "2.bias": 0})),
    "frozen backbone": dict(model=frozen_backbone),
    "eval mode without effect": dict(prepare=nn.Module.eval),
    "dropout at rate zero": dict(model=lambda: mlp(nn.Dropout(0)), prepare=nn.Module.eval),
    "functional dropout": dict(model=Functional, evaluate=validating()),
    "noise in evaluation": dict(
        model=lambda: mlp(Apply(lambda x: x + torch.randn_like(x) / 9)), evaluate=validating()
    ),
    "accumulation": dict(body=accumulating()),
    "accumulation by step numbers": dict(body=stepping_every_fourth, steps=40),
    "accumulation outside the block": dict(body=wrapping_only_the_last),
    "lbfgs": dict(body=in_a_closure, optimizer=lambda m: torch.optim.LBFGS(m.parameters(), 0.1, 3)),
    "a second optimizer": dict(
        optimizer=lambda m: SGD(m[0].parameters(), 0.1),
        body=lambda run, loss: (
            run.model.zero_grad(),
            ordinary(run, loss),
            SGD(run.model[2].parameters(), 0.1).step(),
        ),
    ),
    "pseudo-labels": dict(model=with_dropout, body=with_pseudo_labels, evaluate=validating(None)),
    "spare layers": dict(model=Spare, lossfunc=first_output),
    "checkpoint": dict(model=lambda: mlp(Checkpointed(False))),
    "reentrant checkpoint": dict(model=lambda: mlp(Checkpointed(True))),
    "warm-up from zero": dict(
        schedule=lambda o: lr_scheduler.LambdaLR(o, lambda t: t / 1e5), steps=40
    ),
    "cosine to zero": dict(schedule=lambda o: lr_scheduler.CosineAnnealingLR(o, 40), steps=40),
    "inputs scaled inside": dict(
        model=lambda: mlp().insert(0, Apply(lambda x: x / 90)), data=inputs(lambda x: x * 90)
    ),
    "inputs normalised first": dict(
        model=lambda: mlp().insert(0, nn.BatchNorm1d(64)), data=inputs(lambda x: x * 90)
    ),
    "outputs scaled inside": dict(
        model=lambda: regressor().append(Apply(lambda x: 500 * x + 2000)),
        lossfunc=F.mse_loss,
        data=regression(lambda t: 500 * t + 2000),
    ),
    "pairwise loss": dict(
        model=regressor,
        lossfunc=lambda o, t: ((o - o.T) - (t - t.T)).square().mean(),
        data=regression(),
    ),
    "hinge loss": dict(
        model=regressor,
        lossfunc=lambda o, t: (1 - o * t.sign()).relu().mean(),
        data=regression(),
        steps=40,
    ),
    "rare class": dict(
        lossfunc=lambda o, y: F.cross_entropy(o[:, :2], (torch.rand(len(y)) < 0.02).long()),
        steps=30,
    ),
    "a few repeated rows": dict(data=leaking(6), evaluate=validating()),
    "few possible rows": dict(
        data=inputs(lambda x: (x > 0) * (torch.arange(64) % 11 == 9).float()), evaluate=validating()
    ),
    "pass over the training set": dict(data=leaking(200), evaluate=validating("train")),
}
