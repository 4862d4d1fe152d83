"""Work out how many samples a batch has, and where they are in the model's output."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from cockpit.capture.replay import Replay
from cockpit.capture.step import CapturedStep
from cockpit.engines.layers.sites import Survey, survey
from cockpit.engines.layout import Layout, possible_layouts
from cockpit.engines.plan import size_candidates
from cockpit.engines.probe import Findings, Probe
from cockpit.errors import Skip

_STATED, _FIRST_AXIS, _SECOND_AXIS = range(3)


class Guess(NamedTuple):
    source: int
    size: int
    time_first: bool
    layouts: list[Layout]
    findings: Findings | None = None
    survey: Survey | None = None
    samples_interact: bool = False


def _guesses(replay: Replay) -> Iterator[Guess]:
    sizes = [*size_candidates(replay.batch), *(row.shape[0] for row in replay.rows[:1])]
    tokens = sizes[_FIRST_AXIS] * sizes[_SECOND_AXIS]
    seen = []
    for source, size in enumerate(sizes):
        for time_first in (source == _SECOND_AXIS, source != _SECOND_AXIS) if size else ():
            fits = [possible_layouts(row.shape, size, time_first) for row in replay.rows]
            layouts = [layout for fit in fits if (layout := next(fit, None)) is not None]
            lengths = {row.shape[at.axis] for row, at in zip(replay.rows, layouts, strict=False)}
            # Any divisor of the batch size keeps groups of samples apart, so few may be one.
            plausible = source <= _FIRST_AXIS or lengths <= {size, tokens}
            if len(layouts) == len(fits) and plausible and (size, layouts) not in seen:
                seen.append((size, layouts))
                yield Guess(source, size, time_first, layouts)


def _require_one_batch(replay: Replay) -> None:
    objective = replay.batch.objective
    fed_data = [call for call, links in objective.inputs.items() if not any(links)]
    shapes = [call.input_shapes[0] for call in fed_data if call.input_shapes]
    if len({shape[0] for shape in shapes}) > 1 and replay.batch.stated_size is None:
        raise Skip(
            "the loss joins forward passes on batches of different sizes; call backward once for "
            "each, or say how many samples there are with info={'batch_size': ...}"
        )


def best_guess(step: CapturedStep, replay: Replay, generator: torch.Generator) -> Guess:
    """The first guess under which the model keeps the samples apart, or the one that does best."""
    _require_one_batch(replay)
    guesses = list(_guesses(replay))
    if not guesses:
        raise Skip(
            f"no batch axis is common to the model's outputs {[r.shape for r in replay.rows]}; "
            "say how many samples there are with info={'batch_size': ...}"
        )
    if guesses[0].source == _STATED:
        guesses = [guess for guess in guesses if guess.source == _STATED]
    if guesses[0].size == 1:
        return guesses[0]

    probe, tried = Probe(replay, generator), []
    for guess in (guess for guess in guesses if guess.size > 1):
        findings = probe.run(guess.size, guess.layouts, guess.time_first)
        found = survey(replay, findings, guess.size)
        meet = bool(found.scrambled) and probe.samples_meet_in(
            found.scrambled, guess.size, guess.layouts
        )
        tried.append(guess._replace(findings=findings, survey=found, samples_interact=meet))
        if not (found.unserved or found.scrambled):
            return tried[-1]
    best = min(tried, key=lambda guess: guess.samples_interact)
    # One sequence in a time-first model. Elsewhere a second axis of length 1 is a channel.
    single = [guess for guess in guesses if guess.size == 1 and guess.source == _SECOND_AXIS]
    time_first = any(getattr(m, "batch_first", True) is False for m in step.model.modules())
    return single[0] if single and time_first and best.samples_interact else best
