"""What the log says of the run: optimizers, batches, precision and the user's own settings."""

import dataclasses
import enum
import gc
import json
import platform
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cockpit as package
from cockpit import Cockpit, read_log
from cockpit.tracking import settings as listener

QUIET = {"quantities": [], "diagnosis": False, "strict": True}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))


def train(
    cockpit, model, optimizer, steps, rows=lambda _: 8, parts=1, clip=None, around=nullcontext
):
    for step in steps:
        optimizer.zero_grad()
        for part in range(parts):
            with around():
                loss = F.cross_entropy(
                    model(torch.randn(rows(step), 4)), torch.arange(rows(step)) % 2
                )
            with cockpit(step, last=part == parts - 1):
                (loss / parts).backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


def changes(log, key):
    return {step: row[key] for step, row in log.settings_by_step.items() if key in row}


@pytest.mark.parametrize("options", [{"quantities": "economy"}, QUIET])
@pytest.mark.parametrize("is_named", [True, False])
def test_the_log_says_what_the_run_was(tmp_path, options, is_named):
    model = network()
    model[0].bias.requires_grad_(False)
    groups = [
        {"params": [model[0].weight], "weight_decay": 10},
        {"params": model[2].parameters(), "lr": 0.5},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)
    named = optimizer if is_named else None
    cockpit = Cockpit(model, tmp_path / "a", optimizer=named, settings={"width": 6}, **options)
    train(cockpit, model, optimizer, range(9), parts=3, clip=2)
    cockpit.close()
    settings = read_log(tmp_path / "a").settings
    assert settings == cockpit.history.settings
    (described,) = settings.pop("optimizers")
    assert described["kind"] == "AdamW"
    found = [
        [g[k] for k in ("lr", "weight_decay", "betas", "parameters")] for g in described["groups"]
    ]
    assert found == [[0.01, 10, [0.9, 0.999], 24], [0.5, 0.1, [0.9, 0.999], 14]]
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    assert settings.pop("versions").items() >= {**versions, "cockpit": package.__version__}.items()
    assert settings == {
        **{"batch_size": 8, "input_shape": [4], "accumulation": 3, "clipping": 2.0, "ranks": 1},
        **{"precision": "float32", "weights_dtype": "float32", "loss_scaling": False},
        **{"model": "Sequential", "device": "cpu", "trainable": 38, "frozen": 6},
        **{"value_clipping": None, "own": {"width": 6}},
    }


def test_each_way_to_clip_is_seen_and_still_clips():
    model, utils, clip_by_value = network(), nn.utils, nn.utils.clip_grad_value_
    cockpit = Cockpit(model, **QUIET)
    with cockpit(0):
        model(torch.ones(1, 4)).sum().backward()
    clip_by_value(model.parameters(), clip_value=0.25)
    utils.clip_grads_with_norm_(model.parameters(), 2, total_norm=torch.tensor(4.0))
    utils.clip_grad_norm_(network()[0].weight, 7)  # of another model
    cockpit.close()
    settings = cockpit.history.settings
    assert (settings["clipping"], settings["value_clipping"]) == (2, 0.25)
    assert model[2].bias.grad.tolist() == pytest.approx([0.125, 0.125])


def test_the_first_update_is_enough(tmp_path):
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
    cockpit = Cockpit(model, tmp_path / "a", **QUIET)
    train(cockpit, model, optimizer, [5], clip=1)
    settings = read_log(tmp_path / "a").settings
    assert (settings["batch_size"], settings["clipping"]) == (8, 1)
    assert settings["optimizers"][0]["groups"][0]["lr"] == 0.1
    cockpit.close()


def test_a_steady_run_writes_and_reads_next_to_nothing(tmp_path, monkeypatch):
    reads, read = [], listener.hyperparameters
    monkeypatch.setattr(listener, "hyperparameters", lambda g: reads.append(1) or read(g))
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=200)
    cockpit = Cockpit(model, tmp_path / "a", **QUIET)
    for step in range(200):
        train(cockpit, model, optimizer, [step], rows=lambda step: 3 if step % 10 == 9 else 8)
        scheduler.step()
    cockpit.close()
    records = json.loads((tmp_path / "a.json").read_text())
    assert {record["step"] for record in records if "settings" in record} == {0}
    assert cockpit.history.settings["optimizers"][0]["groups"][0]["lr"] == 0.1
    assert cockpit.history.settings["batch_size"] == 8
    assert len(reads) < 25


def test_changes_have_their_steps():
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
    cockpit = Cockpit(model, **QUIET)
    train(cockpit, model, optimizer, range(13), clip=float("inf"))
    model[0].requires_grad_(False)
    old = weakref.ref(optimizer)
    optimizer = torch.optim.Adam(model.parameters())
    gc.collect()
    assert old() is None
    train(cockpit, model, optimizer, range(13, 25), rows=lambda _: 16, clip=0.5)
    cockpit.close()
    log = cockpit.history
    assert changes(log, "batch_size") == {0: 8, 13: 16}
    assert changes(log, "clipping") == {0: None, 13: 0.5}
    assert changes(log, "frozen") == {0: 0, 13: 30}
    kinds = {step: [o["kind"] for o in each] for step, each in changes(log, "optimizers").items()}
    assert kinds == {0: ["SGD"], 13: ["Adam"]}


def test_a_resumed_run_keeps_its_past_and_voids_what_it_repeats(tmp_path):
    model = network()
    for steps, decay, own in [
        (range(40), 0.1, {"a": 1}),
        (range(40, 43), 5, None),
        (range(39, 50), 10, None),
    ]:
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=decay)
        cockpit = Cockpit(model, tmp_path / "a", resume=steps[0] > 0, settings=own, **QUIET)
        train(cockpit, model, optimizer, steps)
        cockpit.close()
    log = read_log(tmp_path / "a")
    decays = {s: o[0]["groups"][0]["weight_decay"] for s, o in changes(log, "optimizers").items()}
    assert decays == {0: 0.1, 39: 10}
    assert list(log.settings_by_step[39]) == ["optimizers"]
    assert log.settings["own"] == {"a": 1}


def test_going_back_to_the_start_writes_them_again():
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
    cockpit = Cockpit(model, settings={"a": 1}, **QUIET)
    state = cockpit.state_dict()
    train(cockpit, model, optimizer, range(3))
    before = cockpit.history.settings
    cockpit.load_state_dict(state)
    train(cockpit, model, optimizer, range(3), rows=lambda _: 4)
    cockpit.close()
    assert cockpit.history.settings_by_step == {0: before | {"batch_size": 4}}


@pytest.mark.parametrize("inside", [False, True])
def test_precision_is_that_of_the_graph(inside):
    model, half = network(), partial(torch.autocast, "cpu", torch.bfloat16)
    if inside:  # as Accelerate does
        model.forward = half()(model.forward)
    cockpit = Cockpit(model, **QUIET)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train(cockpit, model, optimizer, range(1), around=nullcontext if inside else half)
    cockpit.close()
    settings = cockpit.history.settings
    assert (settings["precision"], settings["weights_dtype"]) == ("bfloat16", "float32")


def test_the_batch_of_a_model_that_takes_time_first():
    class Recurrent(nn.RNN):
        def forward(self, x):
            return super().forward(x)[0][-1]

    cockpit = Cockpit(model := Recurrent(3, 2), None, 3, quantities=[package.quantities.NormTest])
    for step in range(1, 12):
        loss = F.cross_entropy(model(torch.randn(7, 5, 3)), torch.arange(5) % 2)
        with cockpit(step):
            loss.backward()
    cockpit.close()
    assert changes(cockpit.history, "batch_size") == {1: 5}
    assert cockpit.history.settings["input_shape"] == [7, 3]


def test_neither_a_closure_nor_a_second_loss_is_accumulation():
    optimizer = torch.optim.LBFGS((model := network()).parameters(), max_iter=3)
    cockpit, x = Cockpit(model, **QUIET), torch.randn(8, 4)

    def closure():
        optimizer.zero_grad()
        output = model(x)
        with cockpit(0):
            output.square().mean().backward(retain_graph=True)
            output.abs().mean().backward()
        return output.square().mean()

    optimizer.step(closure)
    cockpit.close()
    settings = cockpit.history.settings
    assert (settings["accumulation"], settings["optimizers"][0]["kind"]) == (1, "LBFGS")


class Client:
    def __repr__(self):
        return "Client(key='SECRET')"

    __str__ = __repr__


@dataclasses.dataclass
class Options:
    depth: int = 3
    login: str = dataclasses.field(default="SECRET", repr=False)


def test_odd_values_neither_crash_nor_leak(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "SECRET")
    monkeypatch.setattr("sys.argv", ["train.py", "--key=SECRET"])
    loop = []
    loop += [loop, loop]
    odd = {
        "client": (Client(), "<Client>"),
        "function": (network, "<network>"),
        "bound": (partial(print, "SECRET"), "<partial>"),
        "tensor": (torch.tensor([0.5, 2.0], requires_grad=True), [0.5, 2.0]),
        "large": (torch.zeros(100), "<Tensor>"),
        "meta": (torch.zeros(1, device="meta"), "<unreadable>"),
        "numpy": (np.float32(0.25), 0.25),
        "dtype": (torch.bfloat16, "bfloat16"),
        "choice": (enum.Enum("Choice", {"FAST": "SECRET"}).FAST, "FAST"),
        "bytes": (b"SECRET", "<bytes>"),
        "complex": (1j, "<complex>"),
        "huge": (10**400, "<int>"),
        "infinite": (float("inf"), float("inf")),
        "set": ({"b", "a"}, ["a", "b"]),
        "hfToken": ("SECRET", "<hidden>"),
        "wandb": ({"API_KEY": "SECRET", 3: 4}, {"API_KEY": "<hidden>", "3": 4}),
        "max_tokens": (512, 512),
        "tokenizer": ("gpt2", "gpt2"),
    }
    given, expected = ({key: pair[i] for key, pair in odd.items()} for i in (0, 1))
    group = given | {
        "folder": Path("/home/SECRET"),
        "loop": loop,
        Client(): 1,
        "options": Options(),
    }
    own = given | {"data": Path("data/a"), "options": Options(), "loop": loop}
    own["url"] = "https://me:SECRET@example.org/data?signature=SECRET"
    model = network()
    optimizer = torch.optim.SGD([{"params": model.parameters(), **group}], torch.tensor(0.5))
    cockpit = Cockpit(model, tmp_path / "a", settings=own, **QUIET)
    train(cockpit, model, optimizer, range(2))
    cockpit.close()
    assert "SECRET" not in (tmp_path / "a.json").read_text()
    settings = read_log(tmp_path / "a").settings
    assert settings["optimizers"][0]["groups"][0].items() >= (expected | {"lr": 0.5}).items()
    expected |= {"data": "data/a", "options": {"depth": 3}, "url": "https://example.org/data"}
    assert settings["own"].items() >= expected.items()


def test_settings_must_be_a_dict(tmp_path):
    with pytest.raises(TypeError, match=r"settings= must be a dict.*got Client"):
        Cockpit(network(), tmp_path / "a", settings=Client())
    assert not list(tmp_path.iterdir())


def test_a_log_without_the_record_gives_what_diagnosis_saw(tmp_path):
    optimizer = torch.optim.Adam((model := network()).parameters(), 0.02)
    cockpit = Cockpit(model, tmp_path / "a", optimizer=optimizer, quantities=[])
    train(cockpit, model, optimizer, range(5), parts=2, clip=3)
    cockpit.close()
    records = json.loads((tmp_path / "a.json").read_text())
    (tmp_path / "b.json").write_text(json.dumps([r for r in records if "settings" not in r]))
    assert read_log(tmp_path / "b").settings == {
        "optimizers": [{"kind": "Adam", "groups": [{"lr": 0.02}]}],
        **{"batch_size": 8, "accumulation": 2, "clipping": 3},
        **{"weights_dtype": "float32", "trainable": 44},
    }
