"""Run quantities so that one's failure costs only its own value."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from cockpit.draws import draws_apart
from cockpit.engines.answers import Answers, Need
from cockpit.engines.needs import Direction
from cockpit.engines.notes import Note
from cockpit.errors import OutOfTime
from cockpit.log import plain
from cockpit.log.records import decode
from cockpit.meter import SAMPLES
from cockpit.quantities.base import (
    Entries,
    Quantity,
    Step,
    TwoStepQuantity,
    UpdateQuantity,
    as_need,
    is_built_in,
)
from cockpit.tracking.budget import account_of
from cockpit.tracking.log_sink import Results
from cockpit.vectors import Vector

Optimizers = Collection[Any]
# These are the same whichever samples a step has seen.
WHOLE_WITHOUT_SAMPLES = ("time", "params", "d2init", "update_size", "update_ratio")


def follows_update(quantity: Quantity) -> bool:
    return isinstance(quantity, (UpdateQuantity, TwoStepQuantity))


class Start(NamedTuple):
    """The first end of a two-step quantity."""

    measured: Any
    note: Note


class PendingUpdate(NamedTuple):
    """An update whose first end has been measured, waiting for the next step."""

    step: int
    names: list[str]
    update: Direction
    starts: dict[str, Start]

    def beside(self, parameters: Collection[Tensor]) -> "PendingUpdate":
        """A checkpoint may have been loaded to another device."""
        pairs = list(zip(self.update.vector, parameters, strict=True))
        if any(part.device != parameter.device for part, parameter in pairs):
            self.update.vector = Vector(part.to(parameter.device) for part, parameter in pairs)
        return self


@contextmanager
def _view(answers: Answers, quantity: Quantity, optimizers: Optimizers) -> Iterator[Step]:
    with answers.engines.meter(account_of(quantity.key)):
        per_sample, ranks = quantity.wants.sample_gradients, answers.ranks
        view = Step(answers, optimizers, per_sample, quantity.works_on_shards)
        if quantity.key not in WHOLE_WITHOUT_SAMPLES:
            view.accumulated_note = Note.of(partial=ranks.partial, estimate=ranks.drifted)
        with nullcontext() if is_built_in(quantity) else draws_apart(answers.step.devices):
            yield view


def _enter(results: Results, key: str, view: Step, compute: Callable[[], Any]) -> bool:
    try:
        value = view.ranks.section(key, compute, shared=True)
        entries = plain(dict(value) if isinstance(value, Entries) else {key: value})
        decode({"step": results.step, "values": entries})  # raises for what a log cannot hold
    except Exception as error:
        results.skip(key, error)
        return False
    results.values |= entries
    results.measured.add(key)
    # Bin edges are exact whatever their counts are.
    for name in (name for name in entries if not name.endswith("edges")):
        note = view.accumulated_note
        if isinstance(value, Entries) and name in value.exact:
            note = note._replace(methods=note.methods - {"estimate"}, stderr=None)
        if record := note.as_record():
            results.notes[name] = record
    return True


def sweep(answers: Answers, quantities: Sequence[Quantity], also: Iterable[Need] = ()) -> None:
    """Take the statistics that these quantities need, and some further ones, together."""
    with answers.engines.meter(SAMPLES):
        answers.prepare([*(as_need(need) for q in quantities for need in q.needs), *also])


def evaluate_step(
    answers: Answers, quantities: Sequence[Quantity], optimizers: Optimizers
) -> Results:
    results = Results(answers.step.number)
    sweep(answers, quantities)
    for quantity in quantities:
        for choice in filter(None, (quantity, quantity.fallback)):
            with _view(answers, choice, optimizers) as view:
                if _enter(results, choice.key, view, partial(choice.compute, view)):
                    results.errors.pop(quantity.key, None)
                    results.measured.add(quantity.key)
                    break
            if isinstance(error := results.errors[choice.key], OutOfTime):
                results.skip(quantity.key, error)  # With more time, its fallback would serve.
    return results


def evaluate_update(
    answers: Answers, quantities: Sequence[Quantity], optimizers: Optimizers, update: Direction
) -> tuple[Results, PendingUpdate | None]:
    results, starts = Results(answers.step.number), {}
    for quantity in quantities:
        with _view(answers, quantity, optimizers) as view:
            if isinstance(quantity, UpdateQuantity):
                _enter(results, quantity.key, view, partial(_of_update, quantity, view, update))
            elif isinstance(quantity, TwoStepQuantity):
                try:
                    measure = partial(_one_end, quantity, view, update)
                    measured = answers.ranks.section(quantity.key, measure)
                except Exception as error:
                    results.skip(quantity.key, error)
                else:
                    starts[quantity.key] = Start(measured, view.accumulated_note)
    pending = PendingUpdate(results.step, answers.step.names, update, starts)
    return results, pending if starts else None


def evaluate_pending(
    answers: Answers,
    quantities: Sequence[TwoStepQuantity],
    optimizers: Optimizers,
    pending: PendingUpdate,
) -> Results:
    results = Results(pending.step)
    for quantity in quantities:
        start = pending.starts[quantity.key]
        with _view(answers, quantity, optimizers) as view:
            view.accumulated_note |= start.note
            _enter(results, quantity.key, view, partial(_both_ends, quantity, view, start, pending))
    return results


def _of_update(quantity: UpdateQuantity, view: Step, update: Direction) -> Any:
    return quantity.compute_update(view, view.shown(update.vector))


def _one_end(quantity: TwoStepQuantity, view: Step, update: Direction) -> Any:
    vector = view.shown(update.vector)
    return quantity.measure(view, update if vector is update.vector else Direction(vector))


def _both_ends(quantity: TwoStepQuantity, view: Step, start: Start, pending: PendingUpdate) -> Any:
    end = _one_end(quantity, view, pending.update)
    return quantity.combine(start.measured, end, view.shown(pending.update.vector))
