import copy
import io
import math
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cockpit import Cockpit, CockpitWarning, read_log
from cockpit.checks.monitor import Monitor, NanCase, announcer
from cockpit.diagnosis import Finding, FindingError, diagnose
from cockpit.diagnosis.sizes import tensor_sizes
from tests.diagnosis import programs
from tests.diagnosis.training import Apply, Training, digits, mlp, validating


def test_a_finding_is_announced_once(caplog):
    heard = []
    run = Training(body=programs.never_clearing, on_finding=heard.append).train()
    assert [finding.code for finding in heard] == ["zero_grad_missing"]
    run.train().findings()
    assert len(heard) == 1
    assert [(r.name, r.levelname) for r in caplog.records] == [("cockpit.diagnosis", "ERROR")]


def test_raising_leaves_the_step_complete():
    run = Training(body=programs.never_clearing, on_finding="raise", track_interval=1)
    with pytest.raises(FindingError, match="zero_grad_missing") as raised:
        run.train()
    assert raised.value.finding.code == "zero_grad_missing"
    assert run.step in run.cockpit.output
    run.cockpit.close()


def test_breakpoint(monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(1))
    Training(body=programs.never_clearing, on_finding="breakpoint").train().findings()
    assert stops == [1]


def test_a_stall_is_held_back_until_the_end():
    heard = []
    run = Training(optimizer=programs.sgd(1e-5), on_finding=heard.append).train(60)
    assert heard == run.cockpit.history.findings == []
    run.cockpit.close()
    assert [finding.code for finding in heard] == ["lr_too_low"]


def test_a_finding_that_no_longer_holds_is_withdrawn(tmp_path):
    run = Training(
        logpath=tmp_path / "run", body=programs.stepping_every_fourth, optimizer=programs.sgd(1e-6)
    ).train(40)
    assert [finding.code for finding in run.cockpit.diagnose()] == ["lr_too_low"]
    run.optimizer.param_groups[0]["lr"] = 0.5
    assert run.train(120).findings() == []
    assert read_log(tmp_path / "run").findings == []


@pytest.mark.parametrize(
    "options", [{"on_finding": "stop"}, {"on_finding": 3}, {"rules": print}, {"rules": [1]}]
)
def test_wrong_options(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Cockpit(mlp(), **options)


def test_own_rules_are_in_the_log(tmp_path):
    def watches_accuracy(log):
        if accuracies := log.series("accuracy").values:
            yield Finding("too_good", "warning", evidence={"accuracy": accuracies[-1]})

    run = Training(logpath=tmp_path / "run", rules=[watches_accuracy]).train(3)
    run.cockpit.log(3, accuracy=1.0)
    expected = [Finding("too_good", "warning", evidence={"accuracy": 1.0})]
    assert run.findings() == diagnose(tmp_path / "run") == expected
    assert diagnose(tmp_path / "run", [watches_accuracy]) == expected


@pytest.mark.parametrize(
    "rule", [lambda log: 1 / 0, lambda log: "bad", lambda log: Finding("a", "info", where=3)]
)
def test_a_rule_that_fails_warns_once(rule):
    with pytest.warns(CockpitWarning, match="passes over the rule") as warned:
        assert Training(rules=[rule], strict=False).train(4).findings() == []
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("model", "where"),
    [
        (lambda: mlp(nn.Identity(), Apply(lambda x: x.add_(1)), activation=nn.Tanh), "3"),
        (lambda: mlp(nn.Dropout(0.1, inplace=True)), "2"),
    ],
)
def test_autograds_inplace_error_passes_and_is_explained(model, where):
    run = Training(model=model, on_finding="raise")
    with pytest.raises(RuntimeError, match="modified by an inplace") as raised:
        run.train()
    assert type(raised.value) is RuntimeError
    (finding,) = run.findings()
    assert (finding.code, finding.where, finding.evidence["saved_by"]) == (
        "inplace_modification",
        where,
        "1",
    )


def test_a_loss_without_a_graph():
    run = Training(lossfunc=lambda output, y: F.cross_entropy(output, y).detach())
    with pytest.raises(RuntimeError, match="does not require grad"):
        run.train()
    assert [finding.code for finding in run.findings()] == ["detached_graph"]


@pytest.mark.parametrize(
    ("breaks", "origin"),
    [
        (lambda x: x.log(), {"kind": "forward", "where": "3", "operation": None}),
        (
            lambda x: x.where(x < 99, (-x - 1).sqrt()),
            {"kind": "backward", "where": "3", "operation": "SqrtBackward0"},
        ),
    ],
)
def test_the_first_nan_can_be_replayed(breaks, origin, tmp_path):
    (tmp_path / "run.nan.pt").write_text("an earlier run's")
    run = Training(logpath=tmp_path / "run", model=lambda: mlp(nn.Dropout(0.3), Apply(lambda x: x)))
    run.train(17)  # the next step is an ordinary one
    weights, outputs = copy.deepcopy(run.model.state_dict()), []
    run.model[3].function = breaks
    run.model[2].register_forward_hook(lambda _m, _x, output: outputs.append(output))
    batch = run.train(1).batch
    (finding,) = run.train(3).findings()
    assert (finding.code, finding.step, finding.where) == ("non_finite", 17, "3")
    assert (tmp_path / "run.nan.pt").read_text() == "an earlier run's"

    case = NanCase.load(tmp_path / finding.evidence["file"])
    assert case.step == run.cockpit.first_nan.step == 17
    assert torch.equal(case.args[0], batch[0])
    torch.testing.assert_close(case.weights, dict(weights), rtol=0, atol=0)
    assert case.origin(run.model.eval()) == origin
    case.replay(run.model)
    assert torch.equal(outputs[-1], outputs[0])


def test_a_file_that_is_no_nan_case(tmp_path):
    torch.save(mlp(), tmp_path / "model.pt")
    torch.save({}, tmp_path / "empty.pt")
    with pytest.raises(ValueError, match="more than tensors"):
        NanCase.load(tmp_path / "model.pt")
    with pytest.raises(ValueError, match="not a NaN case"):
        NanCase.load(tmp_path / "empty.pt")


def test_observed_numbers_against_float64():
    run = Training(
        optimizer=programs.sgd(0.1), model=lambda: programs.filled(mlp(), {"0.bias": -1})
    ).train(3)
    twin = copy.deepcopy(run.model).double()
    x, y = run.train(1).batch
    loss = F.cross_entropy(twin(x.double()), y)
    gradients = torch.autograd.grad(loss, list(twin.parameters()))
    log = run.train(1).cockpit.history
    sizes = tensor_sizes(log)
    for (name, weight), gradient in zip(twin.named_parameters(), gradients, strict=True):
        found = [sizes[key][name][3] for key in ("weight_norms", "gradient_norms", "update_ratios")]
        length, slope = weight.detach().norm().item(), gradient.norm().item()
        assert found == pytest.approx([length, slope, 0.1 * slope / length], rel=1e-4)
    assert log.observations[3]["fit"]["loss"] == pytest.approx(loss.item(), rel=1e-6)
    assert log.observations[3]["inputs"]["batch"]["rms"] == pytest.approx(x.square().mean().sqrt())
    assert log.vitals["loss"].values == run.losses


def test_overflow_under_a_scaler_is_no_fault():
    scaler = torch.amp.GradScaler("cpu", 2.0**26)

    def body(run, loss):
        run.optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            run.backward(scaler.scale(loss()))
        scaler.step(run.optimizer)
        scaler.update()

    run = Training(body=body, scaler=scaler).train(30)
    assert run.findings() == []
    observations = run.cockpit.history.observations
    assert not math.isfinite(sum(observations[0]["gradient_norms"]))
    assert run.cockpit.history.vitals["loss"].values == run.losses


def test_a_scale_that_overflows_the_loss_is_no_fault():
    scaler = torch.amp.GradScaler("cpu", 2.0**127)

    def body(run, loss):
        run.optimizer.zero_grad()
        run.backward(scaler.scale(loss() * 8))
        scaler.step(run.optimizer)
        scaler.update()

    assert Training(body=body, scaler=scaler).train(20).findings() == []


def test_hooks_do_not_follow_the_model_and_go_on_closing():
    run = Training().train(3)
    assert not copy.deepcopy(run.model)._forward_pre_hooks
    torch.save(run.model, saved := io.BytesIO())
    assert b"cockpit" not in saved.getvalue()
    engine = torch.autograd._engine_run_backward
    run.train(1).cockpit.close()
    assert torch.autograd._engine_run_backward is engine
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in run.model.modules())
    assert not run.optimizer._optimizer_step_pre_hooks | run.optimizer._optimizer_step_post_hooks


def test_a_sound_model_is_run_again_in_two_rounds_of_experiments_only(sandboxes):
    run = Training().train(2)
    assert not sandboxes
    first_round = len(run.train(10) and sandboxes)
    assert 0 < first_round <= 5
    run.train(400).findings()
    assert first_round < len(sandboxes) <= 2 * first_round + 1


def test_reviews_read_a_linear_number_of_rows(monkeypatch):
    rows = []
    monkeypatch.setattr(
        announcer, "built_in_findings", lambda log: rows.append(len(log.metrics)) or []
    )
    monitor = Monitor.alone(model := nn.Linear(1, 1), announce=True)
    for step in range(3000):
        with monitor.tracker.block(step):
            model.bias.sum().backward()
        monitor.log.add({"step": step, "metrics": {"valid_loss": 1.0}})
        monitor.logged(step)
    assert 3000 < sum(rows) < 25 * 3000


def test_a_leak_is_found_after_resuming(tmp_path):
    first = Training(logpath=tmp_path / "run", data=programs.leaking(100)).train()
    torch.save(first.cockpit.state_dict(), tmp_path / "state.pt")
    first.cockpit.close()
    second = Training(logpath=tmp_path / "run", data=programs.leaking(100), resume=True)
    second.cockpit.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    second.step = first.step
    validating("test")(second)
    assert [(f.code, f.where) for f in second.findings()] == [("data_leakage", "test")]


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.criterion = mlp(), nn.CrossEntropyLoss()


def keywords():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 8, "vocab_size": 16}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    return model, lambda x, _y: model(input_ids=(t := x[:, 18:26].long() % 16), labels=t).loss


def called(model, wrapper=None):
    return model, lambda x, y: F.cross_entropy((wrapper or model)(x), y)


def by_parts():
    model = Parts()
    return model, lambda x, y: model.criterion(model.net(x), y)


def compiled():
    model = mlp(nn.Dropout(0.1))
    return called(model, torch.compile(model, backend="aot_eager", fullgraph=True))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("clears", [True, False])
@pytest.mark.parametrize(
    "build",
    [
        by_parts,
        lambda: called(torch.jit.script(mlp())),
        lambda: called(nn.Sequential(nn.LazyLinear(10))),
        pytest.param(compiled, marks=pytest.mark.slow),
        pytest.param(keywords, marks=pytest.mark.slow),
    ],
)
def test_other_kinds_of_model(build, clears):
    torch.manual_seed(0)
    (model, loss_of), (x, y, *_) = build(), digits()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    monitor = Monitor.alone(model, optimizer, strict=True)
    for step in range(12):
        if clears:
            optimizer.zero_grad()
        loss = loss_of(x[step::30], y[step::30])
        with monitor.tracker.block(step):
            loss.backward()
        optimizer.step()
    assert [finding.code for finding in monitor.diagnose()] == (
        [] if clears else ["zero_grad_missing"]
    )
    assert not any("unobserved" in row for row in monitor.log.observations.values())
    assert monitor.log.observations[8]["fit"]["kind"] == "classes"
