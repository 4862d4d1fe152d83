"""Models that take the targets and compute their own loss."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cockpit import preflight
from cockpit.checks.preflight import check_baseline, check_sample_mixing
from tests.preflight.programs import Net, alarms, batches, loader, mlp, program, table, tokens

TEXT = tokens(length=9)[0]
X, Y = TEXT[:, :-1], TEXT[:, 1:]
Output = namedtuple("Output", ["logits", "loss"])


def logits_of(m, x):
    hidden = m.embed(x)
    return m.head(torch.cat([hidden, F.pad(hidden, (0, 0, 1, -1))], -1))


def loss_of(logits, y):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


def language_model(forward, mixes=False):
    head = mlp(32, 32, 12, activation=nn.GELU)
    head = head.insert(0, nn.Softmax(0)) if mixes else head
    return Net(forward, embed=nn.Embedding(12, 16), head=head)


def returning(told, untold=lambda logits: logits):
    def forward(m, idx, targets=None):
        logits = logits_of(m, idx)
        return untold(logits) if targets is None else told(logits, loss_of(logits, targets))

    return forward


def required(m, x, t):
    return (logits := logits_of(m, x)), loss_of(logits, t)


def optional(m, x, following=None):
    return (None, None) if following is None else required(m, x, following)


def after_a_mask(m, x, mask=None, labels=None):
    if mask is not None:  # An `assert` would put all of pytest within the model's reach.
        raise ValueError("the targets were passed as a mask")
    return optional(m, x, labels)


def keyword_only(m, x, *, targets=None):
    return optional(m, x, targets)


def hits(logits):
    return (logits.argmax(-1) == 0).float().mean()


# The model's forward, and how a loop takes the loss from its output.
FORMS = {
    "last position": (returning(lambda o, c: (o, c), lambda o: (o[:, -1:], None)), lambda o: o[1]),
    "flat logits": (
        returning(lambda o, c: (o.flatten(0, 1), c), lambda o: (o, None)),
        lambda o: o[1],
    ),
    "no logits": (returning(lambda o, c: (None, c), lambda o: (o, None)), lambda o: o[1]),
    "loss alone": (returning(lambda o, c: c), lambda o: o),
    "loss first": (returning(lambda o, c: (c, o), lambda o: (o,)), lambda o: o[0]),
    "loss with an axis": (returning(lambda o, c: (c[None], o), lambda o: (o,)), lambda o: o[0]),
    "metric first": (returning(lambda o, c: (o, hits(o), c)), lambda o: o[2]),
    "dict": (returning(lambda o, c: {"scores": o, "lm_loss": c}), lambda o: o["lm_loss"]),
    "total among terms": (
        returning(lambda o, c: {"half_loss": c / 2, "total_loss": c}),
        lambda o: o["total_loss"],
    ),
    "object": (returning(lambda o, c: SimpleNamespace(loss=c, logits=o)), lambda o: o.loss),
    "named tuple": (returning(Output, lambda o: Output(o, None)), lambda o: o.loss),
    "required": (required, lambda o: o[1]),
    "unusual name": (optional, lambda o: o[1]),
    "after a mask": (after_a_mask, lambda o: o[1]),
    "keyword only": (keyword_only, lambda o: o[1]),
}
NANO = FORMS["last position"][0]


def lossfunc_of(kind, pick):
    picks = {"picks": pick, "picks, given targets": lambda o, y: pick(o)}
    return {"none": None, "criterion": nn.CrossEntropyLoss(), **picks}[kind]


@pytest.mark.sampled(13)
@pytest.mark.parametrize("kind", ["none", "criterion", "picks", "picks, given targets"])
@pytest.mark.parametrize("name", FORMS)
def test_the_loss_is_the_models_own(name, kind):
    forward, pick = FORMS[name]
    model = language_model(forward)
    result = check_baseline(model, lossfunc_of(kind, pick), [(X, Y)])
    shares = Y.flatten().bincount().double() / Y.numel()
    assert result.values == pytest.approx(
        {
            "initial_loss": loss_of(logits_of(model, X), Y).item(),
            "baseline_loss": -(shares * shares.log()).sum().item(),
        }
    ), result
    assert ("lossfunc=None" in str(result)) == (kind == "criterion")


@pytest.mark.parametrize("lossfunc", [None, F.cross_entropy, lambda o, y: o[1]])
@pytest.mark.parametrize(
    "batch",
    [(X, Y, torch.arange(256)), {"labels": Y, "idx": X}, {"y": Y, "x": X}],
    ids=["index", "by name", "other names"],
)
def test_the_targets_are_found_in_any_batch(batch, lossfunc):
    model = language_model(NANO)
    result = check_baseline(model, lossfunc, [batch])
    assert result.values.get("initial_loss") == pytest.approx(model(X, Y)[1].item()), result


@pytest.mark.sampled(7)
@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_mixing_is_seen_with_or_without_logits_beside_the_loss(name, mixes):
    result = check_sample_mixing(language_model(FORMS[name][0], mixes), None, loader(X, Y))
    assert result.status == ("error" if mixes else "passed"), result


def test_logits_of_the_scored_positions_alone_are_not_taken_for_rows():
    def forward(m, x, labels=None):
        logits = logits_of(m, x)
        if labels is None:
            return logits
        return (kept := logits[labels >= 0]), F.cross_entropy(kept, labels[labels >= 0])

    labels = Y[:4].clone()
    labels[2:] = -100
    assert check_sample_mixing(
        language_model(forward), None, loader(X[:4], labels, shuffle=False)
    ).ok


@pytest.mark.parametrize("mixes", [False, True])
def test_a_model_that_only_ever_returns_its_loss_is_judged_by_its_last_layer(mixes):
    model = language_model(lambda m, x, y: required(m, x, y)[1], mixes)
    result = check_sample_mixing(model, None, loader(X, Y))
    assert result.status == ("error" if mixes else "passed"), result


def test_a_lossfunc_that_fits_comes_before_the_models_loss():
    model = language_model(FORMS["loss first"][0])
    result = check_baseline(model, lambda o, y: 2 * loss_of(o[0], y), [(X, Y)])
    assert result.values["initial_loss"] == pytest.approx(2 * model(X, Y)[0].item())


def test_the_last_position_is_not_broadcast_over_the_targets():
    def forward(m, x, targets=None):
        return (
            (m.net(x)[:, -1:], None)
            if targets is None
            else (m.net(x), F.mse_loss(m.net(x), targets))
        )

    model, (x, y) = Net(forward, net=mlp(4, 1)), (t.unflatten(0, (32, 8)) for t in table())
    result = check_baseline(model, F.mse_loss, [(x, y)])
    assert result.values["initial_loss"] == pytest.approx(model(x, y)[1].item())


def test_a_side_loss_does_not_hide_a_lossfunc_that_fails():
    def forward(m, x, mask=None):
        return (output := m.net(x)), output.square().mean()

    data = [(table()[0], torch.full((256,), 7))]
    report = preflight(*program(Net(forward, net=mlp(4, 3)), F.cross_entropy, data))
    assert not report.ok and "the loss raised" in report.failure


@pytest.mark.parametrize("lossfunc", [None, F.cross_entropy])
def test_a_label_out_of_range_is_named_though_the_model_meets_it(lossfunc):
    report = preflight(*program(language_model(NANO), lossfunc, [(X, Y * 0 + 12)]))
    assert "Target 12 is out of bounds" in report.failure


def test_a_model_with_a_loss_of_its_input_alone_gets_no_labels():
    model = Net(lambda m, x: (m.net(x), F.mse_loss(m.net(x), x)), net=mlp(4, 4))
    result = check_baseline(model, None, [table()])
    assert result.values["initial_loss"] == pytest.approx(model(table()[0])[1].item())


def test_a_choice_among_several_losses_is_noted():
    model = language_model(returning(lambda o, c: (o, c, c.exp())))
    result = check_baseline(model, None, [(X, Y)])
    assert result.values["initial_loss"] == pytest.approx(model(X, Y)[1].item())
    assert "returns 2 numbers that could be its loss" in str(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lossfunc"), [("last position", F.cross_entropy), ("no logits", None)]
)
def test_every_check_runs_and_a_sound_model_gets_no_warning(name, lossfunc):
    arguments = program(language_model(FORMS[name][0]), lossfunc, batches(X, Y))
    report = preflight(*arguments, [(X.flip(1)[:8], Y[:8])], max_seconds=None)
    assert alarms(report) == [] and report.ok
    assert report.skipped.keys() <= {"target_leakage", "memorising"}, report
    assert len(report.notes) == (lossfunc is not None)
