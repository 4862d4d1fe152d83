"""What the tests of both callbacks share: the plain loop that they must agree with."""

import numpy as np
import torch

from cockpit import Cockpit
from cockpit import quantities as q


def quantities(curvature=True):
    sparse = [kind(4) for kind in (q.HessTrace, q.HessMaxEV)] if curvature else []
    return [*(x for x in q.configuration("economy") if x.key != "time"), *sparse]


def plain_loop(
    model, optimizer, windows, loss_of, *, clip=None, scaler=None, scheduler=None, **own
):
    """`loss_of(batch, window)` is a micro-batch's share of the loss."""
    own.setdefault("quantities", quantities())
    cockpit = Cockpit(model, None, 1, optimizer=optimizer, scaler=scaler, **own)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step, window in enumerate(windows):
        optimizer.zero_grad()
        for index, batch in enumerate(window):
            loss = loss_of(batch, window)
            with cockpit(step, last=index == len(window) - 1):
                scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
        if scheduler:
            scheduler.step()
    cockpit.close()
    return cockpit.history


def in_windows(batches, size, epochs=1):
    return [batches[i : i + size] for i in range(0, len(batches), size)] * epochs


def assert_same_values(log, expected, tolerance=1e-9, but=()):
    assert sorted(log.steps) == sorted(expected.steps)
    for step, row in expected.steps.items():
        assert set(log.steps[step]) == set(row), (step, log.notes.get(step))
        for key in row.keys() - set(but):
            floor = tolerance * np.nan_to_num(np.abs(row[key]), posinf=0).max()
            found = log.steps[step][key]
            np.testing.assert_allclose(
                found, row[key], tolerance, floor, err_msg=f"{key} at {step}"
            )
    assert log.series("learning_rate") == expected.series("learning_rate")


def events(log, kind):
    return [{"step": e["step"], **e["data"]} for e in log.events if e["event"] == kind]


def codes(findings):
    return [finding.code for finding in findings if finding.severity != "info"]


def hooks_on(model):
    modules = list(model.modules())
    return [
        h for m in modules for h in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())
    ]
