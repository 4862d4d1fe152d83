"""Sound programs that once got a warning, each beside the fault that it was mistaken for."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cockpit import Cockpit
from cockpit.diagnosis import checklist
from tests.diagnosis.training import Apply, digits, mlp

WORDS = 32


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Loop:
    def __init__(self, model, optimizer=None):
        self.model, self.step = model, 0
        self.optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
        self.cockpit = Cockpit(model, optimizer=self.optimizer, quantities=[], strict=True)

    def backward(self, loss):
        self.model.zero_grad()
        with self.cockpit(self.step):
            loss.backward()
        self.step += 1

    def train(self, loss, steps=12):
        for _ in range(steps):
            self.backward(loss())
            self.optimizer.step()
        return self

    def validate(self, loss):
        self.model.eval()
        with self.cockpit.evaluating(self.step), torch.no_grad():
            self.cockpit.log(self.step, valid_loss=loss())
        self.model.train()
        return self

    def warnings(self):
        self.cockpit.close()
        assert not any("unobserved" in seen for seen in self.cockpit.history.observations.values())
        return [found.code for found in self.cockpit.diagnose() if found.severity != "info"]

    def check(self, name):
        return next(check for check in checklist(self.cockpit.history) if check.name == name)


@pytest.fixture(autouse=True)
def seeded():
    digits()
    torch.manual_seed(0)


def batch(size=32, among=None):
    among = torch.arange(1000) if among is None else among
    rows = among[torch.randint(len(among), (size,))]
    return digits()[0][rows], digits()[1][rows]


def attacked_in_eval_mode(trains_in_it=False):
    model = mlp(nn.BatchNorm1d(32))
    loop = Loop(model)
    for step in range(12):
        x, y = batch()
        with loop.cockpit(step):
            F.cross_entropy(model.eval()(x.requires_grad_()), y).backward()
            model.train(not trains_in_it).zero_grad()
            F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), y).backward()
        loop.optimizer.step()
    return loop


def tokens_through_blocks():
    def squeeze(net, tokens):
        return net.head(net.up(net.down(net.words(tokens).mT)).mT)

    parts = {"down": nn.Conv1d(8, 8, 4, 4), "up": nn.ConvTranspose1d(8, 8, 4, 4)}
    model = Net(squeeze, words=nn.Embedding(WORDS, 8), **parts, head=nn.Linear(8, WORDS))
    return Loop(model).train(
        lambda: F.cross_entropy(model(x := torch.randint(WORDS, (8, 24))).mT, x)
    )


def on_digits(model, among=None):
    x, y = batch(among=among)
    return F.cross_entropy(model(x), y)


def texts(rows, length):
    """Each token is one to three above the last. The first four ids are special."""
    steps = torch.randint(1, 4, (rows, length)).cumsum(1)
    return 4 + (torch.randint(WORDS, (rows, 1)) + steps) % (WORDS - 4)


def token_loss(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def bigrams():
    return nn.Sequential(nn.Embedding(WORDS, 16), nn.Linear(16, WORDS))


def copy_task(is_causal=True):
    def forward(net, source, given):
        mask = net.body.generate_square_subsequent_mask(9) if is_causal else None
        source, given = net.words(source) + net.places, net.words(given) + net.places[:-1]
        return net.head(net.body(source, given, tgt_mask=mask))

    def loss():
        x = torch.randint(WORDS, (16, 10))
        return token_loss(model(x, x[:, :-1]), x[:, 1:])

    model = Net(
        forward,
        words=nn.Embedding(WORDS, 16),
        places=nn.Parameter(torch.randn(10, 16)),
        body=nn.Transformer(16, 2, 1, 1, 32, 0.0, batch_first=True),
        head=nn.Linear(16, WORDS),
    )
    return Loop(model).train(loss, 6)


def language_model_in_both_directions():
    def forward(net, x):
        return tuple(map(net.head, net.rnn(net.words(x))[0].chunk(2, -1)))

    def loss():
        onwards, back = model(x := texts(16, 14))
        return token_loss(onwards[:, :-1], x[:, 1:]) + token_loss(back[:, 1:], x[:, :-1])

    rnn = nn.GRU(16, 16, batch_first=True, bidirectional=True)
    model = Net(forward, words=nn.Embedding(WORDS, 16), rnn=rnn, head=nn.Linear(16, WORDS))
    return Loop(model).train(loss, 6)


def rows_with_an_ignored_tail(is_padding=True):
    def loss():
        labels = (x := texts(16, 16)).masked_fill(torch.arange(16) >= 10, 0)
        return token_loss(
            model((labels if is_padding else x)[:, :-1]), labels[:, 1:], ignore_index=0
        )

    return Loop(model := bigrams()).train(loss)


def turns_that_end_like_the_text(end=2):
    def loss():
        x, last = texts(16, 16), torch.randint(8, 16, (16, 1))
        x[:, 4] = 2
        x = x.masked_fill(torch.arange(16) == last, end).masked_fill(torch.arange(16) > last, 1)
        return token_loss(model(x[:, :-1]), x[:, 1:], ignore_index=1)

    return Loop(model := bigrams()).train(loss)


def attention_without_positions(is_a_set=True):
    def loss():
        x = torch.randint(WORDS, (32, 16)).sort(1).values if is_a_set else texts(32, 16)
        return F.cross_entropy(model(x), (x == 7).any(1).long())

    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(WORDS, 16), layer, Apply(lambda x: x.mean(1)), nn.Linear(16, 2)
    )
    return Loop(model).train(loss, 55)


def partner_always_first():
    def loss():
        x = batch(64)[0]
        own, partner = (F.normalize(model(x + 0.3 * torch.randn_like(x))) for _ in range(2))
        logits = torch.cat([(own * partner.detach()).sum(1, keepdim=True), own @ queue.T], 1)
        return F.cross_entropy(5 * logits, torch.zeros(64, dtype=torch.long))

    queue = F.normalize(torch.randn(100, 10))
    return Loop(model := mlp()).train(loss, 30)


def one_class_so_far():
    zeros = (digits()[1] == 0).nonzero()[:, 0]
    return Loop(model := mlp()).train(lambda: on_digits(model, zeros), 100)


def prototypes(queries=lambda x: x):
    def forward(net, support, asked):
        centres = net.body(support).view(10, 3, -1).mean(1)
        return -torch.cdist(queries(net.body(asked)), centres)

    def loss():
        support, asked = by_class[:, torch.randperm(60)[:6]].chunk(2, 1)
        logits = model(support.flatten(0, 1), asked.flatten(0, 1))
        return F.cross_entropy(logits, torch.arange(30) // 3)

    x, y, *_ = digits()
    by_class = torch.stack([x[y == digit][:60] for digit in range(10)])
    return Loop(model := Net(forward, body=mlp())).train(loss, 6)


def experts_of_limited_capacity():
    def forward(net, x):
        shares, chosen = net.gate(x).softmax(1).max(1)
        for number, expert in enumerate(net.experts):
            rows = (chosen == number).nonzero()[:6, 0]
            x = x.index_add(0, rows, shares[rows, None] * expert(x[rows]))
        return x

    experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
    model = mlp(Net(forward, gate=nn.Linear(32, 4), experts=experts))
    return Loop(model).train(lambda: on_digits(model), 6)


def forecast_of_a_trend(scale=1):
    def loss(windows):
        return F.mse_loss(model(windows[:, :-1]), windows[:, -1:])

    times = torch.arange(2000.0)
    series = (times / 8).sin() + 0.002 * times + 0.1 * torch.randn(2000)
    series = (series - series[:1600].mean()) / series[:1600].std()
    past, future = series[:1600].unfold(0, 17, 1), series[1600:].unfold(0, 17, 1)
    loop = Loop(model := nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)))
    for _ in range(3):
        loop.train(lambda: loss(past[torch.randint(len(past), (32,))]), 20)
        loop.validate(lambda: loss(scale * future))
    return loop


def federated(averages=True):
    model = mlp()
    loop = Loop(model, torch.optim.SGD(model.parameters(), 0.2))
    shared = copy.deepcopy(model.state_dict())
    for _ in range(2):
        trained = []
        for rows in torch.arange(900).chunk(3):
            model.load_state_dict(shared)
            loop.train(partial(on_digits, model, rows), 20)
            trained.append(copy.deepcopy(model.state_dict()))
        if averages:
            shared = {name: sum(each[name] for each in trained) / 3 for name in shared}
    return loop


def slow_weights():
    loop = Loop(model := mlp())
    for _ in range(3):
        slow = copy.deepcopy(model.state_dict())
        loop.train(lambda: on_digits(model), 25)
        model.load_state_dict({n: slow[n].lerp(w, 0.2) for n, w in model.state_dict().items()})
    return loop


def folds(momentum=0.0, reloads=False, leaks=False):
    model, (x, y, *_) = mlp(), digits()
    loop = Loop(model, torch.optim.SGD(model.parameters(), 0.1, momentum))
    weights, state = copy.deepcopy((model.state_dict(), loop.optimizer.state_dict()))
    for fold in range(3):
        model.load_state_dict(weights)
        if reloads:
            loop.optimizer.load_state_dict(state)
        elif fold:
            loop.optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum)
        is_held = torch.arange(1000) % 3 == fold
        for _ in range(2):
            loop.train(partial(on_digits, model, (~is_held | leaks).nonzero()[:, 0]), 20)
            loop.validate(lambda rows=is_held: F.cross_entropy(model(x[rows]), y[rows]))
    return loop


def epochs_over_a_rollout(is_weighted=True):
    def loss():
        each = F.cross_entropy(model(states.float()), actions, reduction="none")
        return (each * returns).mean()

    loop = Loop(model := mlp())
    for _ in range(20):
        states, actions = batch(64)
        states, returns = states.double(), torch.rand(64) if is_weighted else 1
        loop.train(loss, 4)
    return loop


def clipping_for_the_second_optimizer():
    model = mlp()
    first, second = (torch.optim.Adam(layer.parameters(), 0.01) for layer in model[::2])
    loop = Loop(model, [first, second])
    for _ in range(12):
        loop.backward(on_digits(model))
        first.step()
        nn.utils.clip_grad_norm_(model[2].parameters(), 1)
        second.step()
    return loop


def spare_layer(is_in_the_model=False):
    def forward(net, x):
        return net.body(x) + 0 * net.spare(x) if is_in_the_model else net.body(x)

    def loss():
        return on_digits(model) + 0 * sum(weight.sum() for weight in model.parameters())

    model = Net(forward, body=mlp(), spare=nn.Linear(64, 10))
    return Loop(model).train(loss, 60)


def masking_inside_the_model(hides=True):
    def forward(net, x, chosen):
        x = net.words(x.masked_fill(chosen & hides, 3))
        return net.head(net.body(x.mT).mT)

    def loss():
        x, chosen = texts(32, 14), torch.rand(32, 14) < 0.15
        return token_loss(model(x, chosen), x.masked_fill(~chosen, -100))

    body = nn.Conv1d(16, 16, 3, padding=1)
    model = Net(forward, words=nn.Embedding(WORDS, 16), body=body, head=nn.Linear(16, WORDS))
    return Loop(model).train(loss, 6)


def packed_texts_with_a_start_token():
    def loss():
        x = torch.cat([F.pad(texts(8, length), (1, 0), value=1) for length in (5, 4, 6)], 1)
        return token_loss(model(x[:, :-1]), x[:, 1:].masked_fill(x[:, 1:] == 1, -100))

    return Loop(model := bigrams()).train(loss)


def second_pass_on_confident_examples():
    loop = Loop(model := mlp())
    for step in range(12):
        model.zero_grad()
        for size, last in ((32, False), (4 + step, True)):
            x, y = batch(size)
            loss = F.cross_entropy(model(x), y)
            with loop.cockpit(step, last=last):
                loss.backward()
        loop.optimizer.step()
    return loop


def critic_that_steps_five_times(is_cut=False):
    model = nn.ModuleList([nn.Linear(8, 64), mlp(outputs=1)])
    (generator, critic), loop = (
        model,
        Loop(model, [torch.optim.Adam(m.parameters()) for m in model]),
    )
    for step in range(90 if is_cut else 18):
        fake, is_critics = generator(torch.randn(32, 8)), step % 6 < 5 or is_cut
        if is_critics:
            loop.backward(
                (F.softplus(-critic(batch()[0])) + F.softplus(critic(fake.detach()))).mean()
            )
        else:
            loop.backward(F.softplus(-critic(fake)).mean())
        loop.optimizer[is_critics].step()
    return loop


def masked_with_infinity(x):
    mask = F.pad(torch.zeros(30), (0, 2), value=torch.inf).half()
    return (x.half() - 2 * mask).softmax(1)


def overflowing(x):
    return x / (500 * x.half()).square().sum(1, keepdim=True)


def half_precision(function=masked_with_infinity):
    model = mlp(Apply(lambda x: function(x).float()))
    return Loop(model).train(lambda: on_digits(model), 6)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "program",
    [
        copy_task,
        language_model_in_both_directions,
        rows_with_an_ignored_tail,
        turns_that_end_like_the_text,
        attention_without_positions,
        partner_always_first,
        prototypes,
        experts_of_limited_capacity,
        forecast_of_a_trend,
        federated,
        slow_weights,
        folds,
        pytest.param(partial(folds, 0.9), id="folds_with_momentum", marks=pytest.mark.slow),
        pytest.param(partial(folds, 0.9, reloads=True), id="folds_with_one_optimizer"),
        epochs_over_a_rollout,
        clipping_for_the_second_optimizer,
        spare_layer,
        half_precision,
        masking_inside_the_model,
        packed_texts_with_a_start_token,
        second_pass_on_confident_examples,
        critic_that_steps_five_times,
        attacked_in_eval_mode,
        tokens_through_blocks,
    ],
)
def test_a_sound_program_gets_no_warning(program, caplog):
    assert program().warnings() == []
    # Until the first average, the return to the shared weights does look like a fault.
    assert program is federated or not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "program"),
    [
        ("eval_mode", partial(attacked_in_eval_mode, trains_in_it=True)),
        ("future_leakage", partial(copy_task, is_causal=False)),
        ("labels_ignored", partial(rows_with_an_ignored_tail, is_padding=False)),
        ("labels_ignored", partial(turns_that_end_like_the_text, end=1)),
        ("order_ignored", partial(attention_without_positions, is_a_set=False)),
        ("unshuffled_data", one_class_so_far),
        ("samples_mix", partial(prototypes, lambda x: x.softmax(0))),
        ("evaluation_mismatch", partial(forecast_of_a_trend, scale=4)),
        ("weights_overwritten", partial(federated, averages=False)),
        ("data_leakage", partial(folds, leaks=True)),
        ("repeated_batches", partial(epochs_over_a_rollout, is_weighted=False)),
        ("target_leakage", partial(masking_inside_the_model, hides=False)),
        ("detached_graph", partial(critic_that_steps_five_times, is_cut=True)),
        ("zero_gradient", partial(spare_layer, is_in_the_model=True)),
        ("hidden_overflow", partial(half_precision, overflowing)),
    ],
)
def test_the_fault_that_it_resembles_is_still_named(code, program):
    assert code in program().warnings()


def test_the_checklist_asks_for_no_optimizer_that_it_was_given():
    model = mlp()
    loop = Loop(model, torch.optim.LBFGS(model.parameters(), 0.1, max_iter=1))

    def closure():
        loop.backward(loss := F.cross_entropy(model(digits()[0]), digits()[1]))
        return loss

    for _ in range(6):
        loop.optimizer.step(closure)
    assert loop.warnings() == []
    assert "pass optimizer=" not in loop.check("an altered gradient").saw


def test_one_example_says_nothing_of_the_effect_of_inputs():
    model = mlp()
    loop = Loop(model).train(lambda: F.cross_entropy(model(batch(1)[0]), batch(1)[1]), 6)
    assert loop.check("an input without effect").status == "not possible"
