"""How often a planted spike gets its cause and its rows, and how often a sound step gets one."""

import argparse
import logging
from collections import Counter
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from benchmarks.small_runs import REPORT, TUNE, Run
from cockpit import Cockpit

_HALVES = {"report": REPORT, "tune": TUNE}
_CAUSES = {"labels": "data", "inputs": "data", "rate": "optimizer", "state": "optimizer"}
_FIRST, _APART, _SOUND_STEPS = 200, 120, 5000
# The loss shows what the optimizer did some steps later.
_DELAY, _STEPS_OF_A_JUMP = 8, 2
_BEFORE, _DEVIATIONS = 64, 6


def _corrupt(kind: str, x: Tensor, y: Tensor) -> list[int]:
    """A quarter of the rows, in place."""
    rows = torch.randperm(len(x))[: len(x) // 4]
    if kind == "inputs" and x.is_floating_point():
        x[rows] = 20 * x.std() * torch.randn_like(x[rows])
    elif kind == "inputs":  # Junk text is its own target.
        junk = torch.randint(int(x.max()) + 1, (len(rows), x.shape[1] + 1))
        x[rows], y[rows] = junk[:, :-1], junk[:, 1:]
    elif not y.is_floating_point():
        classes = int(y.max()) + 1
        y[rows] = (y[rows] + torch.randint(1, classes, y[rows].shape)) % classes
    else:
        y[rows] = 1 - y[rows] if y.min() == 0 else y[rows] + 5 * torch.randn_like(y[rows])
    return rows.tolist()


def _spoil(optimizer: torch.optim.Optimizer) -> None:
    """State that belongs to other gradients: second moments of far smaller ones, or momentum of
    far larger ones."""
    for state in optimizer.state.values():
        for name in state.keys() & {"exp_avg_sq", "square_avg"}:
            state[name].mul_(1e-4)
        if "momentum_buffer" in state:
            buffer = state["momentum_buffer"]
            buffer.copy_(50 * buffer.flatten()[torch.randperm(buffer.numel())].view_as(buffer))


def spikes_of(run: Run, kind: str | None, at: list[int], steps: int, **options: Any) -> Any:
    """The events by step, the corrupt rows by step, and the losses."""
    (x, y), model, planted = run.data(), run.model(), {}
    optimizer = run.optimizer(model.parameters())
    cockpit, group = Cockpit(model, optimizer=optimizer, **options), optimizer.param_groups[0]
    rate, is_whole = group["lr"], lambda rows: kind is None or len(rows) == run.batch_size
    for step, rows in enumerate(islice(filter(is_whole, run.batches(len(x))), steps)):
        inputs, targets = x[rows], y[rows]
        if step in at and kind in ("labels", "inputs"):
            planted[step] = _corrupt(kind, inputs, targets)
        elif step in at and kind == "state":
            _spoil(optimizer)
        has_jumped = kind == "rate" and any(0 <= step - s < _STEPS_OF_A_JUMP for s in at)
        group["lr"] = 30 * rate if has_jumped else rate
        optimizer.zero_grad()
        loss = run.lossfunc(model(inputs), targets)
        with cockpit(step):
            loss.backward()
        optimizer.step()
    cockpit.close()
    log = cockpit.history
    events = {event["step"]: event["data"] for event in log.events if event["event"] == "spike"}
    return events, planted, torch.tensor(log.vitals["loss"].values)


def _stands_out(losses: Tensor, step: int) -> bool:
    """By a rule of its own, since not every fault moves the loss."""
    before, after = losses[step - _BEFORE : step], losses[step : step + _DELAY + 1]
    return bool(after.max() > before.mean() + _DEVIATIONS * before.std())


def _planted(run: Run, kind: str, seed: int, **options: Any) -> Counter[str]:
    """Bad rows come four times in a run. The optimizer's faults may end it, so each has its own."""
    is_data, tally = _CAUSES[kind] == "data", Counter[str]()
    times = [_FIRST + _APART * index for index in range(4)]
    for at in [times] if is_data else [[step] for step in times[:2]]:
        torch.manual_seed(seed + at[0])
        events, planted, losses = spikes_of(run, kind, at, at[-1] + 2 * _DELAY, **options)
        for step in at:
            when = [step] if is_data else range(step + 1, step + _DELAY + 1)
            found = next((events[s] for s in when if s in events), {})
            named, rows = set(found.get("rows", ())), set(planted.get(step, ()))
            is_right, is_seen = found.get("cause") == _CAUSES[kind], _stands_out(losses, step)
            tally.update(planted=1, found=bool(found), right=is_right)
            tally.update(visible=is_seen, visible_right=is_seen and is_right)
            tally.update(corrupt=len(rows), named=len(named), hits=len(named & rows))
    return tally


def _line(tally: Counter[str]) -> str:
    text = f"{tally['found']} of {tally['planted']} found, {tally['right']} with the right cause"
    text += f" ({tally['visible_right']} of the {tally['visible']} that moved the loss)"
    rows = f"; {tally['hits']} of {tally['corrupt']} corrupt rows among {tally['named']} named"
    return text + rows * bool(tally["corrupt"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.spikes", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--half", choices=list(_HALVES), default="report")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sound-steps", type=int, default=_SOUND_STEPS, metavar="N")
    parser.add_argument("--quick", action="store_true", help="track no quantity")
    arguments = parser.parse_args()
    options: dict[str, Any] = {"quantities": []} if arguments.quick else {}
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    total = Counter[str]()
    for name in arguments.names or _HALVES[arguments.half]:
        run = _HALVES[arguments.half][name]
        keeps_state = run.optimizer([torch.zeros(1)]).defaults.get("momentum", 1) != 0
        for kind in (kind for kind in _CAUSES if keeps_state or kind != "state"):
            total += (tally := _planted(run, kind, arguments.seed, **options))
            print(f"{name:17} {kind:7} {_line(tally)}", flush=True)
        torch.manual_seed(arguments.seed)
        events, *_ = spikes_of(run, None, [], arguments.sound_steps, **options)
        total.update(false=len(events), steps=arguments.sound_steps)
        print(f"{name:17} sound   spikes at the steps {list(events)}", flush=True)
    print(f"In all: {_line(total)}; {total['false']} spikes in {total['steps']:,} sound steps")


if __name__ == "__main__":
    main()
