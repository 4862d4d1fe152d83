"""What the docs' code blocks take for granted: a model, its data, a Cockpit and a saved run."""

import runpy
import shutil
import sys
from collections import OrderedDict
from contextlib import closing
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from cockpit import Cockpit, CockpitPlotter, read_log
from cockpit.cli import main
from cockpit.data import load_digits
from tools.public import ROOT

digits = cache(load_digits)
# The factor on the inputs of the saved run's last batch.
_SPIKE = -100.0


def training():
    torch.manual_seed(0)
    layers = OrderedDict(flat=nn.Flatten(), fc=nn.Linear(64, 16), relu=nn.ReLU())
    model = nn.Sequential(OrderedDict(**layers, head=nn.Linear(16, 10)))
    return model, nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), lr=0.1)


def save_run(folder):
    """Leaves `runs/a` with its worst spike, and a first NaN beside it."""
    for name, steps, factor in (("runs/a", 64, _SPIKE), ("lost", 2, torch.nan)):
        model, lossfunc, optimizer = training()
        with closing(Cockpit(model, folder / name, 32, optimizer=optimizer)) as cockpit:
            for step in range(steps):
                rows = torch.arange(32) + 32 * (step % 8)
                x, y = digits().train.images[rows], digits().train.labels[rows]
                optimizer.zero_grad()
                loss = lossfunc(model(x * factor if step == steps - 1 else x), y)
                with cockpit(step):
                    loss.backward()
                optimizer.step()
            cockpit.log(steps, valid_loss=0.5)
    (folder / "lost.nan.pt").rename(folder / "runs" / "a.nan.pt")


def common():
    """Anew for each block. The Cockpit has seen step 0, and `loss` awaits its backward pass."""
    model, lossfunc, optimizer = training()
    rows = {name: (s.images[:96], s.labels[:96]) for name, s in digits()._asdict().items()}
    loader, valid_loader = (DataLoader(TensorDataset(*rows[k]), 32) for k in ("train", "valid"))
    x, y = next(iter(loader))
    cockpit = Cockpit(model, optimizer=optimizer, quantities=[])
    with cockpit(0):
        lossfunc(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
    logits = model(x)
    losses = nn.functional.cross_entropy(logits, y, reduction="none")

    def evaluate(model):
        with torch.no_grad():
            return lossfunc(model(rows["valid"][0]), rows["valid"][1]).item()

    def train():
        model, lossfunc, optimizer = training()
        for x, y in loader:
            optimizer.zero_grad()
            lossfunc(model(x), y).backward()
            optimizer.step()

    return {
        **{"torch": torch, "Cockpit": Cockpit, "CockpitPlotter": CockpitPlotter},
        **{"model": model, "lossfunc": lossfunc, "optimizer": optimizer, "cockpit": cockpit},
        **dict.fromkeys(("loader", "train_loader", "batches", "micro_batches"), loader),
        **{"valid_loader": valid_loader, "x": x, "y": y, "images": x, "labels": y, "n": len(y)},
        **{"logits": logits, "losses": losses, "loss": losses.mean(), "step": 1, "epoch": 0},
        "rate": 0.1,
        **{"evaluate": evaluate, "train": train, "log": read_log("runs/a")},
    }


def _extending(names):
    return {"Gain": type("Gain", (torch.autograd.Function,), {})}


def _lightning(names):
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.lossfunc, self.optimizer = training()

        def training_step(self, batch):
            return self.lossfunc(self.model(batch[0]), batch[1])

        validation_step = training_step

        def configure_optimizers(self):
            return self.optimizer

    short = {"max_epochs": 1, "logger": False, "accelerator": "cpu"}
    return {"module": Module(), "Trainer": lambda **options: Trainer(**short, **options)}


def _transformers(names):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 16}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=1))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (8, 6))]
    args = TrainingArguments("trainer", max_steps=2, report_to=[], use_cpu=True)
    return {"Trainer": Trainer, "model": model, "args": args, "train": rows, "valid": rows}


def _preflight(names):
    import pandas

    frame = pandas.DataFrame(torch.randn(60, 3).numpy(), columns=["area", "age", "price"])
    return {"frame": frame, "train_frame": frame[:40], "test_frame": frame[40:]}


def _probes(names):
    return {"batches": iter(names["loader"]), "deep": names["model"]}


def _problems(names):
    parts = ("train", "valid", "test")
    return {f"{v}_{p}": torch.randn(32, n) for p in parts for v, n in (("x", 8), ("y", 1))}


def _suspects(names):
    batches = [(x, y, torch.arange(32) + 32 * i) for i, (x, y) in enumerate(names["loader"])]
    images = digits().train.images[:256]
    return {"batches": batches, "images": torch.cat([images, _SPIKE * images])}


def _tracking(names):
    checkpoint = {"cockpit": names["cockpit"].state_dict()}
    return {"checkpoint": checkpoint, "scaler": torch.amp.GradScaler("cpu")}


def _comparison(names):
    if not Path("results").exists():
        for rate in ("0.1", "0.3"):
            options = f"--lr {rate} --num-epochs 1 --track-interval 50 --quantities economy"
            assert main(f"run digits_mlp --optimizer SGD {options}".split()) == 0
        with patch.object(sys, "argv", ["18", "--steps", "10"]):
            runpy.run_path(str(ROOT / "examples" / "18_compare.py"), run_name="__main__")
    return {}


def _script(names):
    shutil.copy(ROOT / "examples" / "tutorial.py", "train.py")
    return {}


# What single pages take for granted beside that.
BY_PAGE = {
    "README.md": _script,
    "extending.md": _extending,
    "lightning.md": _lightning,
    "preflight.md": _preflight,
    "probes.md": _probes,
    "problems.md": _problems,
    "suspects.md": _suspects,
    "sweeps-and-comparison.md": _comparison,
    "tracking.md": _tracking,
    "transformers.md": _transformers,
}
