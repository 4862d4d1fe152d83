"""Find out by trial how the user's loop gets a loss from the model and a batch."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.checks.experiments import main_tensor
from cockpit.checks.preflight.layout import BatchLayout, layouts, losses_in
from cockpit.errors import Skip, reason_of

if TYPE_CHECKING:
    from cockpit.checks.preflight.subject import Trial

Trials = Callable[[BatchLayout], AbstractContextManager["Trial"]]

_UNUSED = (
    "lossfunc does not fit what the model returns, so the checks use the loss that the model "
    "computes from the targets. lossfunc=None asks for that."
)
_SEVERAL = (
    "The model returns {} numbers that could be its loss, and the checks use the first. To choose, "
    "pass a lossfunc such as lambda output: output[-1]."
)


@dataclass(frozen=True)
class Call:
    """One forward pass and its loss.

    Attributes:
        failure: Why there is no loss. Empty if there is one.
        has_output: Whether the model returned.
        prediction: The output's main tensor, if that is more than a number.
        loss: As the model or `lossfunc` returns it, which may be with axes.
        notes: What was assumed.
    """

    layout: BatchLayout
    failure: str = ""
    has_output: bool = False
    prediction: Tensor | None = None
    loss: Tensor | None = None
    notes: tuple[str, ...] = ()

    @property
    def shape(self) -> torch.Size | None:
        return None if self.prediction is None else self.prediction.shape

    @property
    def is_reduced(self) -> bool:
        return self.loss is not None and self.loss.numel() == 1


def find_call(trials: Trials, model: nn.Module, lossfunc: Any, batch: Any) -> Call:
    """The likeliest call that gives a loss; else the one that got furthest."""
    readings = layouts(batch, model)
    told = [reading.telling(model) for reading in readings]
    if lossfunc is None:
        return _first_to_work(trials, batch, ([layout] for layout in told))
    plain = _first_to_work(trials, batch, (reading.scorings(lossfunc) for reading in readings))
    for layout in told:
        # While the plain call works, an optional argument of another name is left alone.
        is_likely = plain.failure or layout.target_as or not plain.layout.targets
        if not (layout.tells and is_likely):
            continue
        own = _call(trials, layout, batch)
        if own.failure and not own.has_output and plain.failure and layout.target_as:
            return replace(plain, failure=f"{plain.failure}; given the targets, {own.failure}")
        if own.failure or not (layout.target_as or _scores_the_targets(trials, own, batch)):
            continue
        # A criterion that takes only the logits may run on them by a chance of their shape.
        scorings = [each for each in layout.scorings(lossfunc) if not each.unwraps]
        picked = _first_to_work(trials, batch, [scorings])
        # Without the targets, the logits may be of the last position, or stand in the loss's place.
        is_whole = own.shape in (None, plain.shape) and plain.is_reduced >= picked.is_reduced
        if is_whole and plain.layout.targets and not plain.failure:
            return plain
        return replace(own, notes=(_UNUSED, *own.notes)) if picked.failure else picked
    return plain


def _first_to_work(trials: Trials, batch: Any, groups: Iterable[Iterable[BatchLayout]]) -> Call:
    """The layouts of a group call the model alike."""
    failed: list[Call] = []
    for group in groups:
        for layout in group:
            if not (call := _call(trials, layout, batch)).failure:
                return call
            failed.append(call)
            if not call.has_output:
                break
    return max(failed, key=lambda call: call.has_output)


def _call(trials: Trials, layout: BatchLayout, batch: Any) -> Call:
    has_output = False
    try:
        with trials(layout) as trial:
            prepared = trial.prepared(batch)
            output, has_output = trial.predict(prepared), True
            scored = trial.unreduced(output, prepared)
            main = main_tensor(output) if tensors_in(output) else None
            prediction = None if main is None or main.numel() == 1 else main.detach()
            choices = len(losses_in(output)) if layout.scoring == "own" else 1
            notes = (_SEVERAL.format(choices),) * (choices > 1)
            return Call(layout, "", True, prediction, scored.detach(), notes)
    except Skip:
        raise
    except Exception as error:
        stage = "the loss" if has_output else "the model"
        return Call(layout, f"{stage} raised {reason_of(error)}", has_output)


def _scores_the_targets(trials: Trials, call: Call, batch: Any) -> bool:
    """Whether other targets change the loss and not the prediction, unlike a mask or an input."""
    targets = set(map(id, call.layout.target_tensors(batch).values()))
    mixed = map_tensors(batch, lambda tensor: tensor.roll(1) if id(tensor) in targets else tensor)
    other = _call(trials, call.layout, mixed)
    if other.loss is None or call.loss is None or other.loss.equal(call.loss):
        return False
    one, another = call.prediction, other.prediction
    if one is None or another is None:
        return True
    return one.shape == another.shape and torch.allclose(one, another, 1e-3, 1e-5, True)
