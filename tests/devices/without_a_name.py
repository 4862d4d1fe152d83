"""Train with each of the given private names hidden from Cockpit, and print what came of it.

PyTorch's own code still finds the name, as it would after a change of name. Each case is a fork
from before the import of Cockpit.
"""

import json
import os
import sys
import traceback
import warnings
from contextlib import nullcontext
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace

import torch
import torch._dynamo  # The optimizers import it, once for each fork otherwise.
from torch import nn


def _refuse_cockpit(name):
    frame = sys._getframe(2)
    while frame.f_globals["__name__"] == "pkgutil":
        frame = frame.f_back
    if frame.f_globals["__name__"].startswith("cockpit"):
        raise AttributeError(name)


class _Hidden:
    """An attribute of a class, or of its instances."""

    def __init__(self, owner, name):
        self.name, self.original = name, getattr(owner, name, None)

    def __get__(self, instance, owner):
        _refuse_cockpit(self.name)
        if self.original is None:
            return vars(instance)[self.name]
        return self.original.__get__(instance, owner)

    def __set__(self, instance, value):
        if self.original is None:
            vars(instance)[self.name] = value
        else:
            self.original.__set__(instance, value)


def hide(name):
    home, _, last = name.replace("GradScaler", "torch.amp.GradScaler").rpartition(".")
    if home == "Node":  # Its class cannot be changed, so only the look-up fails.
        from cockpit import internals

        node = internals._a_node()
        kept = {key: None for key in dir(node) if key != last and not key.startswith("__")}
        internals._a_node = lambda: SimpleNamespace(**kept)
        return
    owner = resolve_name(home)
    if not isinstance(owner, ModuleType):
        setattr(owner, last, _Hidden(owner, last))
        return

    class Hiding(type(owner)):
        def __getattribute__(self, attribute):
            if attribute == last:
                _refuse_cockpit(name)
            return super().__getattribute__(attribute)

    owner.__class__ = Hiding


def train(tracked):
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.ReLU(), nn.Dropout(0.1), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(9, 3))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 8.0)
    cockpit = None
    if tracked:
        from cockpit import Cockpit
        from cockpit import quantities as q

        wanted = [q.GradNorm, q.UpdateSize, q.NormTest, q.BatchSharpness]
        cockpit = Cockpit(model, None, 1, optimizer=optimizer, quantities=wanted, strict=True)
    for step in range(3):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(torch.randn(8, 2, 4)), torch.randint(3, (8,)))
        with cockpit(step) if cockpit else nullcontext():
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    if cockpit:
        cockpit.log(3, valid_loss=1.0)
        cockpit.close()
    return cockpit, [parameter.tolist() for parameter in model.parameters()]


def outcome(name, untouched):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            hide(name)
            cockpit, weights = train(tracked=True)
        except Exception:
            return {"error": traceback.format_exc()}
    return {
        "warnings": [str(w.message) for w in caught if w.category.__name__ == "CockpitWarning"],
        "values": cockpit.output.get(1, {}),
        "metrics": cockpit.metrics[3],
        "is_untouched": weights == untouched,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    _, plain = train(tracked=False)
    for hidden in sys.argv[1:]:
        if not (child := os.fork()):
            print(json.dumps({hidden: outcome(hidden, plain)}), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
