"""Programs that break an invariant, and sound ones that look as if they did."""
# ruff: noqa: C408

import copy
from functools import cache

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from tests.diagnosis.programs import regression, regressor, sgd, with_dropout
from tests.diagnosis.training import Apply, mlp, ordinary, validating

WORDS, LENGTH, PAD, EOS = 24, 24, 0, 1


@cache
def text(count=1200):
    """Rows of a chain in which each word has three successors."""
    draw = torch.Generator().manual_seed(0)
    successors = torch.randint(2, WORDS, (WORDS, 3), generator=draw)
    columns = [torch.randint(2, WORDS, (count,), generator=draw)]
    for _ in range(LENGTH + 2):
        columns.append(successors[columns[-1], torch.randint(3, (count,), generator=draw)])
    return torch.stack(columns, 1)


def ended(pad=PAD):
    """The rows cut to different lengths, with an EOS; and where they are real."""
    ends = 4 + torch.arange(1200)[:, None] * 7 % (LENGTH - 6)
    places = torch.arange(LENGTH + 3)
    return text().where(places < ends, torch.where(places == ends, EOS, pad)), places <= ends


def split(x, y):
    return lambda *_: (x[:1000], y[:1000], x[1000:], y[1000:])


def shifted(by=1, rows=None, counted=None):
    rows = text() if rows is None else rows
    labels = rows if counted is None else rows.where(counted, -100)
    return split(rows[:, :LENGTH], labels[:, by : LENGTH + by])


class Decoder(nn.Module):
    def __init__(self, diagonal=1, outputs=WORDS, placed=lambda code, ids: code[: ids.shape[1]]):
        super().__init__()
        self.diagonal, self.placed = diagonal, placed
        self.words, self.code = nn.Embedding(WORDS, 16), nn.Parameter(torch.randn(64, 16))
        self.attention, self.head = (
            nn.MultiheadAttention(16, 2, batch_first=True),
            nn.Linear(16, outputs),
        )

    def forward(self, ids):
        x = self.words(ids) + self.placed(self.code, ids)
        hidden = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(self.diagonal)
        return self.head(x + self.attention(x, x, x, attn_mask=hidden)[0])


def encoder(**options):
    return Decoder(diagonal=64, **options)


class Pooled(nn.Module):
    def __init__(self, pool, inner=None):
        super().__init__()
        self.pool, self.inner = pool, inner or Decoder(outputs=2)

    def forward(self, ids):
        return self.pool(self.inner(ids), ids != PAD)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)
        self.read, self.write = (nn.GRU(16, 16, batch_first=True) for _ in range(2))

    def forward(self, ids):
        return self.head(self.write(x := self.words(ids), self.read(x)[1])[0])


def tokens(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def language(model=Decoder, data=None, lossfunc=tokens, **more):
    return dict(model=model, data=data or shifted(), lossfunc=lossfunc, **more)


def padded(**more):
    rows, real = ended()
    return language(**{"data": shifted(1, rows, real)} | more)


def classified():
    rows = ended()[0][:, :LENGTH]
    return split(rows, rows[:, 1] % 2)


def masked(hide):
    chosen = torch.rand(text().shape, generator=torch.Generator().manual_seed(1)) < 0.15
    return split(text().masked_fill(chosen & hide, EOS), text().where(chosen, -100))


def cut_from_one_stream(leaks):
    stream = text().flatten()
    train = stream[:9000].unfold(0, LENGTH + 1, LENGTH)
    held = stream[(7 if leaks else 9000) :][:2400].unfold(0, LENGTH + 1, LENGTH)
    return lambda *_: (train[:, :-1], train[:, 1:], held[:, :-1], held[:, 1:])


def near_copies(x, y, *_):
    return x[:300], y[:300], x[:100] + 0.05 * torch.randn(100, 64), y[:100]


def accumulating(by_tokens):
    def body(run, _):
        rows = torch.randint(1000, (6,))
        run.optimizer.zero_grad()
        for row in rows:
            summed = tokens(run.model(run.x[row, None]), run.y[row, None], reduction="sum")
            count = (run.y[rows] >= 0).sum() if by_tokens else 6 * (run.y[row] >= 0).sum()
            run.backward(summed / count, last=False)
        run.optimizer.step()

    return body


def each_batch_twice(anew):
    def body(run, loss):
        def again():
            x, y = run.batch
            return run.lossfunc(run.model(x.clone() if anew else x), y)

        ordinary(run, again if run.step % 2 else loss)

    return body


def between(before=lambda run: None, after=lambda run: None):
    """With something on either side of the optimizer's step."""

    def body(run, loss):
        run.optimizer.zero_grad()
        run.backward(loss())
        before(run)
        run.optimizer.step()
        after(run)

    return body


def clip(run):
    nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)


def scaled(unscale, step=lambda scaler, optimizer: scaler.step(optimizer), then=clip):
    def body(run, loss):
        scaler = vars(run).setdefault("scaler", torch.amp.GradScaler("cpu", 2.0**12))
        run.optimizer.zero_grad()
        run.backward(scaler.scale(loss()))
        if unscale:
            scaler.unscale_(run.optimizer)
        then(run)
        step(scaler, run.optimizer)
        if scaler._per_optimizer_states:
            scaler.update()

    return body


def reloading(run):
    kept = vars(run).setdefault("kept", copy.deepcopy(run.model.state_dict()))
    if run.step == 25:
        run.model.load_state_dict(kept)


def swapping_for_a_moment(run):
    own = copy.deepcopy(run.model.state_dict())
    run.model.load_state_dict(vars(run).setdefault("kept", own))
    run.model.load_state_dict(own)


def pruning(run):
    if run.step % 10 == 9:
        weight = run.model[0].weight.data
        weight[weight.abs() < weight.abs().median()] = 0


def forgetting(run):
    if run.step % 5 == 4:
        run.optimizer.state.clear()


def attacking(run, loss):
    x, y = run.x[rows := torch.randint(1000, (32,))].requires_grad_(), run.y[rows]
    run.backward(run.lossfunc(run.model(x), y), last=False)
    run.optimizer.zero_grad()
    run.backward(run.lossfunc(run.model(x.detach() + 0.1 * x.grad.sign()), y))
    run.optimizer.step()


def operating_on_gradients(run, loss):
    kept = []
    for last in (False, True):
        run.optimizer.zero_grad()
        run.backward(loss(), last)
        kept.append([p.grad.clone() for p in run.model.parameters()])
    for p, a, b in zip(run.model.parameters(), *kept, strict=True):
        p.grad = a + b - (a * b).sum().clamp(max=0) / b.square().sum() * b
    run.optimizer.step()


def clearing_the_body_only(run, loss):
    run.model[0].zero_grad()
    run.backward(loss())
    run.optimizer.step()


class Stairs(lr_scheduler.LambdaLR):
    """A warm-up that is stepped only every tenth time."""

    def __init__(self, optimizer, length):
        self.calls = -1
        super().__init__(optimizer, lambda n: min(1, (n + 1) / length))

    def step(self):
        self.calls += 1
        if self.calls % 10 == 0:
            super().step()


class Both:
    def __init__(self, *schedulers):
        self.schedulers = schedulers

    def step(self):
        for scheduler in self.schedulers:
            scheduler.step()


def with_penalty(change):
    return lambda o, y: F.cross_entropy(o, y) + 0.01 * change(o.square().mean())


def only_gains(model):
    model.requires_grad_(False)[2].requires_grad_(True)


def in_dtype(dtype, *middle):
    return dict(
        model=lambda: mlp(*(make() for make in middle)).to(dtype),
        data=lambda x, y, hx, hy: (x.to(dtype), y, hx.to(dtype), hy),
        lossfunc=lambda o, y: F.cross_entropy(o.float(), y),
    )


def adam(rate, **options):
    return lambda model: torch.optim.Adam(model.parameters(), rate, **options)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Linear(32, 32)

    def forward(self, x):
        return x + self.branch(x).masked_fill(torch.tensor(True), 0)


def half_norm(x):
    large = (400 * x).half()
    return x + (large * large).mean(1, keepdim=True).rsqrt().float()


def across_the_batch():
    return nn.Sequential(
        nn.Unflatten(1, (8, 8)), nn.GRU(8, 16), Apply(lambda o: o[0][:, -1]), nn.Linear(16, 10)
    )


def last_real(logits, real):
    return logits[torch.arange(len(real)), real.sum(1) - 1]


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.cell, self.head = (
            nn.Embedding(WORDS, 16),
            nn.GRU(16, 16),
            nn.Linear(16, WORDS),
        )

    def forward(self, ids):
        return self.head(self.cell(self.words(ids))[0])


def time_first(run, _):
    rows = torch.randint(1000, (32,))
    ordinary(run, lambda: tokens(run.model(run.x[rows].T), run.y[rows].T))


def packed(apart):
    """Two documents in each row."""

    class Packed(Decoder):
        def forward(self, ids, positions):
            x, second = self.words(ids) + self.code[positions], torch.arange(LENGTH) >= 12
            hidden = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
            hidden |= apart & (second != second[:, None])
            return self.head(x + self.attention(x, x, x, attn_mask=hidden)[0])

    def body(run, _):
        rows, positions = torch.randint(1000, (32,)), torch.arange(LENGTH).expand(32, -1) % 12
        ordinary(run, lambda: tokens(run.model(run.x[rows], positions), run.y[rows]))

    return language(Packed, body=body)


def backward_for_the_last_only(run, loss):
    ordinary(run, lambda: [loss() / 2 for _ in range(2)][-1])


def setting_the_rate(run, loss):
    run.optimizer.param_groups[0]["lr"] = 0.01
    ordinary(run, loss)


def of_an_earlier(optimizer):
    earlier = torch.optim.SGD(optimizer.param_groups[0]["params"], 0.1)
    earlier.step()
    return lr_scheduler.ExponentialLR(earlier, 0.9)


def four_times(optimizer):
    return Both(*[lr_scheduler.LambdaLR(optimizer, lambda n: max(0.1, 1 - n / 60))] * 4)


def conditioned(uses_it):
    class Conditioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.time = mlp(), nn.Linear(1, 64)

        def forward(self, x, time):
            shift = self.time(time[:, None])
            return self.net(x + shift if uses_it else x)

    def body(run, _):
        rows = torch.randint(1000, (32,))
        ordinary(run, lambda: F.cross_entropy(run.model(run.x[rows], torch.rand(32)), run.y[rows]))

    return dict(model=Conditioned, body=body, steps=85)


def seeding_each_step(run, loss):
    torch.manual_seed(0)
    ordinary(run, loss)


def _mismatch(form, **program):
    return (
        "evaluation_mismatch",
        form,
        "validation",
        dict(evaluate=validating(), steps=60, **program),
    )


def _schedule(form, schedule, steps=40):
    return "scheduler_misconfigured", form, None, dict(schedule=schedule, steps=steps)


# As `FAULTY` of programs.py.
BROKEN = [
    ("input_ignored", "the time", "input[1]", conditioned(False)),
    (
        "repeated_batches",
        "masks",
        None,
        dict(model=with_dropout, body=seeding_each_step, shuffle=False),
    ),
    ("target_range", "ReLU on logits", "loss", dict(model=lambda: mlp().append(nn.ReLU()))),
    (
        "target_range",
        "sigmoid",
        "loss",
        dict(
            model=lambda: regressor().append(nn.Sigmoid()), lossfunc=F.mse_loss, data=regression()
        ),
    ),
    (
        "zero_gradient",
        "one class",
        "0",
        dict(model=regressor, lossfunc=lambda o, y: F.cross_entropy(o, 0 * y), steps=20),
    ),
    (
        "evaluation_mismatch",
        "statistics",
        None,
        dict(
            model=lambda: mlp(Apply(lambda x: x + 3), nn.BatchNorm1d(32, momentum=1e-4)),
            evaluate=validating(),
            steps=90,
        ),
    ),
    ("samples_mix", "packed", None, packed(False)),
    ("gradients_discarded", "never computed", None, dict(body=backward_for_the_last_only)),
    (
        "labels_ignored",
        "all but one",
        "labels",
        dict(lossfunc=lambda o, y: F.cross_entropy(o[-1], y[-1])),
    ),
    _schedule("an earlier optimizer's", of_an_earlier),
    _schedule("four times an update", four_times, 60),
    (
        "scheduler_misconfigured",
        "overwritten",
        None,
        dict(
            schedule=lambda o: lr_scheduler.LambdaLR(o, lambda n: 0.9**n),
            body=setting_the_rate,
            steps=60,
        ),
    ),
    ("samples_mix", "recurrent", "1", dict(model=across_the_batch)),
    ("samples_mix", "mean", "2", dict(model=lambda: mlp(Apply(lambda x: x - x.mean(0))))),
    (
        "samples_mix",
        "place",
        None,
        language(lambda: Decoder(placed=lambda code, ids: code[: len(ids), None])),
    ),
    (
        "padding_leaks",
        "mean",
        None,
        dict(model=lambda: Pooled(lambda o, _: o.mean(1)), data=classified()),
    ),
    ("future_leakage", "no mask", "attention", language(encoder)),
    ("future_leakage", "off by one", "attention", language(lambda: Decoder(diagonal=2))),
    (
        "order_ignored",
        "one code",
        None,
        language(lambda: encoder(placed=lambda code, _: code[0]), masked(True), steps=80),
    ),
    (
        "input_ignored",
        "first word",
        None,
        dict(
            model=lambda: Pooled(lambda o, _: o[:, 0]),
            data=split(text()[:, :LENGTH].where(torch.arange(LENGTH) > 0, EOS), text()[:, 1] % 2),
            steps=60,
        ),
    ),
    ("target_leakage", "not masked", "input", language(encoder, masked(False))),
    (
        "target_leakage",
        "column",
        "input column 64",
        dict(
            model=lambda: nn.Linear(65, 10),
            data=lambda x, y, *_: (torch.cat([x, y[:, None] / 3], 1), y, None, None),
        ),
    ),
    ("labels_misaligned", "twice", "labels", language(data=shifted(2))),
    ("labels_misaligned", "not at all", "labels", language(data=shifted(0))),
    ("labels_misaligned", "by time", "labels", language(lossfunc=lambda o, y: tokens(o, y.T))),
    (
        "labels_misaligned",
        "view",
        "labels",
        language(lossfunc=lambda o, y: F.cross_entropy(o.view(len(o), WORDS, -1), y)),
    ),
    ("labels_ignored", "all", "labels", language(data=shifted(1, counted=text() < 0))),
    (
        "labels_ignored",
        "the end",
        "labels",
        language(data=shifted(1, ended(EOS)[0], ended(EOS)[0] != EOS)),
    ),
    (
        "labels_ignored",
        "answers",
        "labels",
        language(data=shifted(1, counted=torch.arange(LENGTH + 3) < 12)),
    ),
    (
        "labels_ignored",
        "a word",
        "labels",
        language(lossfunc=lambda o, y: tokens(o, y, ignore_index=int(text()[0, 5]))),
    ),
    ("labels_ignored", "a class", "labels", dict(lossfunc=nn.CrossEntropyLoss(ignore_index=0))),
    ("padding_in_loss", "tokens", "labels", language(data=shifted(1, ended()[0]))),
    ("uneven_accumulation", "means", "loss", padded(body=accumulating(False))),
    ("not_log_probabilities", "logits", "loss", dict(lossfunc=F.nll_loss)),
    (
        "not_log_probabilities",
        "axis",
        "loss",
        dict(lossfunc=lambda o, y: F.nll_loss(o.log_softmax(0), y)),
    ),
    (
        "not_log_probabilities",
        "divergence",
        "loss",
        dict(
            lossfunc=lambda o, y: F.kl_div(
                o.softmax(1), F.one_hot(y, 10).float(), reduction="batchmean"
            )
        ),
    ),
    (
        "target_range",
        "signs",
        "target",
        dict(
            lossfunc=lambda o, y: F.binary_cross_entropy_with_logits(o, 2.0 * F.one_hot(y, 10) - 1)
        ),
    ),
    (
        "constant_loss",
        "own reference",
        "loss",
        dict(
            lossfunc=lambda o, y: F.softplus((o.detach() - o)[torch.arange(32), y]).mean(), steps=25
        ),
    ),
    ("repeated_batches", "twice", None, dict(body=each_batch_twice(True), steps=60)),
    (
        "data_leakage",
        "shifted",
        "validation",
        language(data=cut_from_one_stream(True), evaluate=validating(), steps=40),
    ),
    (
        "data_leakage",
        "noisy",
        "validation",
        dict(data=near_copies, evaluate=validating(), steps=40),
    ),
    _mismatch("scale", data=lambda x, y, hx, hy: (x, y, hx / 4, hy)),
    _mismatch("columns", data=lambda x, y, hx, hy: (x, y, hx.view(-1, 8, 8).mT.flatten(1), hy)),
    _mismatch("classes", data=lambda x, y, hx, hy: (x, y, hx, (hy + 1) % 10)),
    _mismatch("shift", **language(data=lambda *_: (*shifted(1)()[:2], *shifted(0)()[2:]))),
    ("weights_overwritten", "reloaded", "0.weight", dict(body=between(after=reloading), steps=35)),
    ("gradient_altered", "clipped while scaled", None, dict(body=scaled(False))),
    (
        "gradient_altered",
        "never unscaled",
        None,
        dict(body=scaled(False, lambda _, o: o.step(), lambda run: None)),
    ),
    ("clipping_misplaced", "late", None, dict(body=between(after=clip))),
    ("zero_grad_missing", "in part", None, dict(body=clearing_the_body_only)),
    (
        "zero_grad_missing",
        "two steps",
        None,
        dict(body=between(before=lambda run: run.optimizer.step())),
    ),
    ("optimizer_reset", "cleared", None, dict(body=between(after=forgetting), steps=20)),
    _schedule("warm-up in stairs", lambda o: Stairs(o, 100)),
    _schedule("past its end", lambda o: lr_scheduler.CosineAnnealingLR(o, 20)),
    _schedule(
        "at odds",
        lambda o: Both(lr_scheduler.ExponentialLR(o, 0.9), lr_scheduler.LambdaLR(o, lambda _: 1)),
    ),
    ("detached_term", "detach", "loss", dict(lossfunc=with_penalty(torch.detach))),
    ("detached_term", "item", "loss", dict(lossfunc=with_penalty(torch.Tensor.item))),
    (
        "detached_term",
        "a new leaf",
        "loss",
        dict(lossfunc=with_penalty(lambda t: t.detach().requires_grad_())),
    ),
    (
        "frozen_head",
        "gains only",
        "3",
        dict(model=lambda: mlp(nn.LayerNorm(32)), prepare=only_gains, steps=60),
    ),
    ("zero_gradient", "masked", "2.branch", dict(model=lambda: mlp(Gated()), steps=20)),
    ("weights_collapse", "decay", None, dict(optimizer=adam(0.01, weight_decay=5.0), steps=80)),
    (
        "updates_lost",
        "gains",
        "2.weight",
        dict(**in_dtype(torch.bfloat16, lambda: nn.LayerNorm(32)), optimizer=adam(1e-3), steps=25),
    ),
    ("optimizer_precision", "epsilon", "eps", in_dtype(torch.float16)),
    (
        "hidden_overflow",
        "squares",
        "2",
        dict(model=lambda: mlp(Apply(lambda x: x + half_norm(x.detach()) - x.detach()))),
    ),
]

KEPT = {
    "a time that is used": conditioned(True),
    "packed documents that stay apart": packed(True),
    "a causal model": language(),
    "a causal model, time first": language(TimeFirst, body=time_first),
    "padding that is ignored": padded(),
    "padding with the end token": language(data=shifted(1, ended(EOS)[0], ended(EOS)[1])),
    "masked prompts": language(data=shifted(1, counted=torch.arange(LENGTH + 3) > 12)),
    "masked words": language(encoder, masked(True)),
    "an autoencoder of sentences": language(Autoencoder),
    "the last real token": dict(model=lambda: Pooled(last_real), data=classified()),
    "accumulation by tokens": padded(body=accumulating(True)),
    "held-out text": language(data=cut_from_one_stream(False), evaluate=validating(), steps=40),
    "two steps on each batch": dict(body=each_batch_twice(False), steps=60),
    "unscaled, then clipped": dict(body=scaled(True)),
    "weights swapped and put back": dict(body=between(after=swapping_for_a_moment), steps=30),
    "pruning": dict(body=between(after=pruning), steps=40),
    "an attack before the pass": dict(body=attacking),
    "gradient surgery": dict(body=operating_on_gradients),
    "a warm-up of five epochs": dict(schedule=lambda o: Stairs(o, 5), steps=40),
    "warm restarts": dict(
        schedule=lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 10), steps=40
    ),
    "a constant in the loss": dict(lossfunc=lambda o, y: sum([F.cross_entropy(o, y), 0.5])),
    "a fixed classifier": dict(prepare=lambda model: model[-1].requires_grad_(False), steps=60),
    "a regression": dict(
        model=regressor, lossfunc=F.mse_loss, data=regression(), optimizer=sgd(0.01)
    ),
}
