"""Train a copy for a few steps under the observers and rules that watch a real run."""

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from cockpit.checks.monitor import Monitor
from cockpit.checks.preflight.optimizers import optimizer_for
from cockpit.checks.preflight.result import Result
from cockpit.checks.preflight.sample import repeated
from cockpit.checks.preflight.subject import Subject, Trial
from cockpit.errors import Skip, reason_of
from cockpit.text import counted, number
from cockpit.threads import replaced

_STEPS, _FEWEST_STEPS, _EVALUATED = 60, 12, 8
# The other codes concern the user's loop, or have a check that sees more: all rows, or all rates.
_CODES = frozenset(
    {
        "bad_init",
        "dead_units",
        "constant_loss",
        "data_leakage",
        "detached_graph",
        "detached_term",
        "double_softmax",
        "eval_mode",
        "evaluation_mismatch",
        "frozen_head",
        "future_leakage",
        "hidden_overflow",
        "inplace_modification",
        "input_ignored",
        "labels_ignored",
        "labels_misaligned",
        "loss_broadcast",
        "non_finite",
        "not_in_optimizer",
        "not_log_probabilities",
        "optimizer_precision",
        "order_ignored",
        "padding_in_loss",
        "padding_leaks",
        "samples_mix",
        "saturated_units",
        "target_leakage",
        "target_range",
        "unshuffled_data",
        "updates_lost",
        "vanishing_gradients",
        "weights_collapse",
        "zero_gradient",
    }
)


def check_training(
    model: nn.Module,
    lossfunc: Callable[..., Any] | None,
    train_loader: Iterable[Any],
    optimizer: Optimizer,
    *,
    max_grad_norm: float | None = None,
    max_seconds: float | None = 120,
) -> Result:
    """Train a copy for 60 steps, and diagnose the model, the graph and the order of the data.

    The arguments are those of `preflight`.
    """
    subject = Subject(model, lossfunc, train_loader, optimizer, None, max_grad_norm, max_seconds)
    return subject.run(Result("training"), rehearsal, None, 1.0)


def rehearsal(subject: Subject, rate: float | None, time_share: float, result: Result) -> None:
    """At `rate`, or at the optimizer's own."""
    is_late = subject.timer(time_share)
    losses: list[float] = []
    failure = ""
    with subject.trial() as trial:
        optimizer = optimizer_for(trial.copies, subject.optimizer, rate)
        monitor = Monitor.alone(trial.model, optimizer)
        with closing(monitor), closing(monitor.tracker) as tracker:
            for step, batch in enumerate(_across_the_epoch(subject)):
                try:
                    losses.append(trial.step(optimizer, batch, partial(tracker.block, step)))
                except Exception as error:
                    failure = f"step {step} of training raised {reason_of(error)}"
                if failure or is_late():
                    break
            if not failure and subject.valid is not None:
                with suppress(Exception):  # The checks of that loader say what is wrong with it.
                    _evaluate(trial, monitor, subject.valid.batches, len(losses) - 1)
            found = monitor.diagnose(fold=False)
    # The steps are those of a copy, and would mislead.
    result.findings = [replace(finding, step=None) for finding in found if finding.code in _CODES]
    early = [f.code for f in found if f.code in _CODES and f.severity != "info" and not f.step]
    result.values = {"losses": losses, "failure": failure, "from_the_start": early}
    if failure:
        raise Skip(failure)
    if len(losses) < _FEWEST_STEPS:
        raise Skip(f"max_seconds left time for {counted(len(losses), 'step')} only")
    at_rate = "" if rate is None else f" at a rate of {number(rate)}"
    result.summary = f"in {len(losses)} steps{at_rate} the loss goes from {number(losses[0])} to "
    result.summary += number(losses[-1])


def _evaluate(trial: Trial, monitor: Monitor, batches: list[Any], step: int) -> None:
    spread = batches[:: 1 + len(batches) // _EVALUATED]
    trial.model.eval()
    is_evaluating = replaced(monitor.tracker.recorder, "evaluating", True)
    with is_evaluating, monitor.evaluating(step, "validation"), torch.no_grad():
        loss = fmean(float(trial.loss(batch)) for batch in spread)
    monitor.tracker.sink.add({"step": step, "metrics": {"valid_loss": loss}})
    monitor.logged(step)


def _across_the_epoch(subject: Subject) -> list[Any]:
    """In the loader's order, and with gaps, so that sorted data shows more than its first class."""
    usable = set(map(id, subject.usable_batches))
    batches = [batch for batch in subject.train.batches if id(batch) in usable]
    stride = max(len(batches) // _FEWEST_STEPS, 1)
    spread = [batch for start in range(stride) for batch in batches[start::stride]]
    return [*repeated(spread, _STEPS - 1), batches[-1]]  # A short last batch may crash a model.
