"""Whether the data or the optimizer caused a spike, and which examples and layers are in it."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor, nn

from cockpit.checks.batches.batch import Batch, StepBatches
from cockpit.diagnosis.rules.wording import layers_of
from cockpit.errors import Skip
from cockpit.log import plain
from cockpit.text import number
from cockpit.vectors import distances, floats, sample

_MOST_ROWS, _MOST_LAYERS, _ORDINARY_ROWS = 256, 3, 0.95
# The share of a spike that other rows may have too, if the data is its cause.
_SHARED = 0.25
# Once the weights have moved on, the share that the spike's own rows must still have.
_REMAINING = 0.35
_NORM_SHARED, _NORMS_KEPT = 0.2, 7

Evidence = dict[str, Any]


def _mean(losses: Tensor) -> float:
    return float(losses.nanmean())


def _mean_then(batches: Sequence[Batch]) -> float:
    terms = [batch.term.read for batch in batches if batch.term is not None]
    if len(terms) < len(batches) or None in terms:
        raise Skip("the loss is none that Cockpit knows")
    return _mean(torch.cat([read.losses for read in terms if read]))


class Calm:
    """What ordinary steps were like, from one in every few."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._steps = deque[StepBatches](maxlen=2)
        self._squares = deque[dict[Tensor, Any]](maxlen=_NORMS_KEPT)
        self._weights = deque[tuple[int, dict[Tensor, Tensor]]](maxlen=2)

    def add(self, step: StepBatches, room: float) -> None:
        for index, batch in enumerate(step.batches):
            is_kept = index == 0 and batch.can_run_again and 2 * batch.nbytes <= room
            batch.keep(copies=True) if is_kept else batch.drop_call()
        self._steps.append(step)
        self._squares.append({p: s / (step.scale or 1) ** 2 for p, s in step.squares.items()})
        if step.is_present:
            matrices = [p for p in step.squares if p.ndim > 1 and type(p) is nn.Parameter]
            self._weights.append((step.number, {p: sample(p) for p in matrices}))

    def experiment(self, spike: StepBatches, in_loss: bool) -> Evidence:
        """The same weights on rows that were ordinary a few steps ago."""
        # The update that led here was fitted to the batch just before.
        earlier = [step for step in self._steps if step.number < spike.number - 1]
        controls = [step for step in earlier if step.batches[0].can_run_again]
        if not controls:
            raise Skip("no earlier batch can be run again")
        if not in_loss:
            return self._by_gradient(spike, controls[-1])
        then = fmean(_mean_then(step.batches[:1]) for step in controls)
        # From the mean over examples to the user's loss, which may be a sum.
        factor = fmean(step.loss / _mean_then(step.batches) for step in controls)
        # Early in a run, all losses have fallen since.
        fall = max(fmean(step.usual_loss for step in controls) - spike.usual_loss, 0)
        expected = then - fall / factor
        rise = _mean_then(spike.batches) - spike.usual_loss / factor
        if not rise * factor > 0.3 * (spike.loss - spike.usual_loss):
            raise Skip("the spike is in another term of the loss")
        now = fmean(_mean(step.batches[0].losses_now(self._model)) for step in controls)
        found = {"other_loss": now * factor, "other_loss_before": then * factor}
        others = f"rows that had a loss of {number(then * factor)} a few steps earlier"
        if spike.is_present:
            is_data = now - expected < _SHARED * rise
            why = f"At the same weights, {others} have {number(now * factor)}."
        else:
            if (worst := spike.worst_batch()) is None or not worst.can_run_again:
                raise Skip("the batch was not kept")
            still = _mean(worst.losses_now(self._model))
            is_data = still - now > _REMAINING * (_mean_then([worst]) - expected)
            why = (
                f"At the weights of a later step its rows have a loss of {number(still * factor)}, "
                f"and {others} have {number(now * factor)}."
            )
        return {"cause": "data" if is_data else "optimizer", "why": why, **found}

    def _by_gradient(self, spike: StepBatches, control: StepBatches) -> Evidence:
        if not spike.is_present:
            raise Skip("the weights have moved on")
        factor = control.loss / _mean_then(control.batches)
        norm = abs(factor) * control.batches[0].gradient_norm_now(self._model)
        return {
            "cause": "optimizer" if norm > _NORM_SHARED * (spike.norm or 0) else "data",
            "why": f"At the same weights, earlier rows have a gradient norm of {number(norm)}.",
        }

    def examples(self, spike: StepBatches) -> Evidence:
        """Those beyond nearly all ordinary ones, the worst first."""
        ordinary = [losses for step in self._steps if (losses := step.losses()) is not None]
        if (losses := spike.losses()) is not None and ordinary:
            values, cut = losses, torch.cat(ordinary).nanquantile(_ORDINARY_ROWS)
        elif spike.batches and all(batch.pulls is not None for batch in spike.batches):
            values = torch.cat([b.pulls.cpu() for b in spike.batches if b.pulls is not None])
            losses, cut = None, 2 * values.median()
        else:
            return {}
        order = values.nan_to_num(-math.inf).argsort(descending=True, stable=True)
        rows = order[values[order] > cut][:_MOST_ROWS].tolist()
        ids = [name for batch in spike.batches for name in batch.ids or ()]
        return {
            "rows": rows,
            "ids": [_as_id(ids[row]) for row in rows] if len(ids) == len(values) else [],
            "row_losses": [] if losses is None else losses[rows].tolist(),
        }

    def layers(self, spike: StepBatches, by_update: bool) -> list[str]:
        """Those whose gradient, or whose recent move, is furthest above its usual size."""
        growth = self._moves(spike) if by_update and spike.is_present else {}
        growth = growth or self._gradients(spike)
        names: dict[Tensor, str] = {
            parameter: name for name, parameter in self._model.named_parameters()
        }
        grown = sorted((p for p in growth if growth[p] > 1), key=growth.__getitem__, reverse=True)
        worst = (p for p in grown if p in names and growth[p] >= growth[grown[0]] / 3)
        return layers_of(map(names.__getitem__, worst))[:_MOST_LAYERS]

    def _gradients(self, spike: StepBatches) -> dict[Tensor, float]:
        known = [p for p in spike.squares if all(p in squares for squares in self._squares)]
        tables = [spike.squares, *self._squares]
        read = iter(floats(table[p] for p in known for table in tables))
        by_tensor = {p: [next(read) for _ in tables] for p in known if self._squares}
        usual = {p: median(squares[1:]) for p, squares in by_tensor.items()}
        # A gradient that is rounding noise, such as that of a key's bias, may grow by any factor.
        least, scale = 1e-6 * sum(usual.values()) or 1.0, spike.scale or 1
        return {p: (by_tensor[p][0] / (usual[p] + least)) ** 0.5 / scale for p in usual}

    def _moves(self, spike: StepBatches) -> dict[Tensor, float]:
        if len(self._weights) < 2:
            return {}
        (first, older), (second, newer) = self._weights
        # Noisy steps add up as the root of their number.
        pace = ((spike.number - second) / (second - first)) ** 0.5
        shared = [p for p in newer if p in older]
        usual = distances((newer[p], older[p]) for p in shared)
        moves = zip(shared, distances((sample(p), newer[p]) for p in shared), usual, strict=True)
        return {p: move / (pace * before) for p, move, before in moves if pace * before > 0}


def _as_id(name: Any) -> Any:
    try:
        return plain(name)
    except TypeError:
        return str(name)
