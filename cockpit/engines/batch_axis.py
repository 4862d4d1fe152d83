"""Work out how many samples a batch has, and where they are in the model's output."""

import math
from typing import NamedTuple

import torch

from cockpit.capture.graph import Edge, leaf_of, operand
from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.replay import Replay
from cockpit.capture.step import CapturedStep
from cockpit.engines.layers.sites import Survey, survey
from cockpit.engines.layout import Layout, possible_layouts
from cockpit.engines.sample_axes import AxisProbe, AxisReport
from cockpit.errors import Skip

_STATED, _FIRST_AXIS, _SECOND_AXIS = range(3)
_NO_SOURCE = -1
_PICKS = ("IndexBackward", "IndexSelectBackward", "GatherBackward")
# Ranks: the outputs have the samples where the input has, or on their last axis.
_AS_THE_INPUT, _ON_FEATURES = 1, 5


class Guess(NamedTuple):
    source: int
    size: int
    time_first: bool
    layouts: list[Layout]
    axes: AxisReport | None = None
    survey: Survey | None = None
    samples_interact: bool = False
    rank: int = 0
    from_outputs: bool = False  # no input has this size
    from_a_list: bool = False  # each of its tensors is a sample
    has_rival: bool = False  # the input's other axis keeps its slices apart just as well


def size_candidates(batch: MicroBatch) -> list[int]:
    """Lengths that may be the batch size, the most likely first. Zero marks one that is absent."""
    first, *others = batch.input_shapes or [()]
    outputs = [row.shape for row in batch.rows]
    return [
        batch.stated_size or 0,
        *(*first, 0, 0)[:2],
        *(shape[0] for shape in (*others, *outputs) if shape),
        batch.listed,
    ]


def _rank(guess: Guess, replay: Replay, sizes: list[int], inputs: int) -> int | None:
    """Lower is likelier. Any divisor of the batch size keeps groups of samples apart, so the probe
    cannot rule one out, and it must come after the sizes that the outputs really have."""
    placed = [(row.shape, at.axis) for row, at in zip(replay.rows, guess.layouts, strict=True)]
    lengths = {shape[axis] for shape, axis in placed}
    on_features = any(0 < axis == len(shape) - 1 for shape, axis in placed)
    if guess.source == _STATED:
        return _ON_FEATURES if on_features else 0
    if guess.from_a_list:  # It may as well hold views or modalities, each of them a batch.
        is_alone = guess.size == 1 and any(shape[0] == 1 for shape, _ in placed)
        if not is_alone and (guess.size not in lengths or on_features):
            return None
        # Any input that is as long as the list would take the runs for single rows.
        return 0 if any(layout.runs for layout in guess.layouts) else _AS_THE_INPUT
    if guess.source in (_FIRST_AXIS, _SECOND_AXIS):
        fits = lengths <= {guess.size, sizes[_FIRST_AXIS] * sizes[_SECOND_AXIS]}
        # A first input of shape (1, T), such as positions, beside another that has T samples.
        shared = (
            guess.size == 1 and lengths != {1} and lengths <= set(sizes[_SECOND_AXIS + 1 : inputs])
        )
        if fits and not (on_features or (shared and max(len(shape) for shape, _ in placed) > 2)):
            return _AS_THE_INPUT if guess.time_first == (guess.source == _SECOND_AXIS) else 2
        if guess.source == _FIRST_AXIS and guess.size > 1 and not on_features:
            return 3 if _is_one_batch(replay.batch, lengths) else None
    if lengths != {guess.size}:
        return None
    return _ON_FEATURES if on_features else 1 if guess.source < inputs else 4


def _guesses(replay: Replay) -> list[Guess]:
    sizes = [*size_candidates(replay.batch), *(row.shape[0] for row in replay.rows[:1])]
    inputs = _SECOND_AXIS + max(len(replay.batch.input_shapes), 1)
    of_a_list = len(size_candidates(replay.batch)) - 1
    ranked: list[tuple[int, int, Guess]] = []
    for source, size in enumerate(sizes):
        for time_first in (source == _SECOND_AXIS, source != _SECOND_AXIS) if size else ():
            runs = [replay.runs_of(row) if source == of_a_list else [] for row in replay.rows]
            fits = [
                possible_layouts(row.shape, size, time_first, own)
                for row, own in zip(replay.rows, runs, strict=True)
            ]
            layouts = [layout for fit in fits if (layout := next(fit, None)) is not None]
            guess = Guess(source, size, time_first, layouts, from_outputs=source >= inputs)
            if source == of_a_list:
                guess = guess._replace(from_outputs=False, from_a_list=True)
            rank = _rank(guess, replay, sizes, inputs) if len(layouts) == len(fits) else None
            if rank is not None:
                ranked.append((rank, len(ranked), guess._replace(rank=rank)))
    distinct: dict[object, Guess] = {}
    for *_, guess in sorted(ranked):
        distinct.setdefault((guess.size, *guess.layouts), guess)
    return list(distinct.values())


def _is_one_batch(batch: MicroBatch, lengths: set[int]) -> bool:
    """Otherwise several inputs are joined in the outputs, and the first one tells little."""
    fed_data = [call for call in batch.calls if not any(batch.objective.inputs[call])]
    sizes = [call.input_shapes[0][0] for call in fed_data if call.input_shapes]
    if batch.listed > 1 and sum(s[0] for s in batch.input_shapes[: batch.listed]) in lengths:
        return False
    return len(sizes) < 2 or (len(set(sizes)) == 1 and sum(sizes) not in lengths)


def _has_no_batch_axis(replay: Replay, guess: Guess | None) -> bool:
    """Whether the call was on one sample as it is, so that the guess has found its features."""
    if not replay.batch.input_shapes or any(len(row.shape) > 1 for row in replay.rows):
        return False
    takes_vectors = all(len(shape) == 1 for shape in replay.batch.input_shapes)
    if guess is None or (guess.from_outputs and takes_vectors):
        return takes_vectors or replay.batch.focus is not None
    if guess.survey is None or not (takes_vectors or guess.from_outputs):
        return False
    places = (
        (site.layouts.get(0), Edge(replay.nodes[site.node], 0)) for site in guess.survey.sites
    )
    return any(at and edge.shape[: at.axis + 1] == (1, guess.size) for at, edge in places)


def _is_a_rival(other: Guess, guess: Guess) -> bool:
    sources = {other.source, guess.source}
    return sources == {_FIRST_AXIS, _SECOND_AXIS} and other.rank == _AS_THE_INPUT and other.size > 1


def _require_tokens_in_place(replay: Replay, guess: Guess, axes: AxisReport) -> None:
    """Runs of tokens that were sorted or picked keep apart too, but are not the samples."""
    sizes = size_candidates(replay.batch)
    tokens = sizes[_FIRST_AXIS] * sizes[_SECOND_AXIS]
    if guess.source not in (_STATED, _FIRST_AXIS, _SECOND_AXIS) or tokens <= guess.size:
        return
    for node, layouts in axes.apart.items():
        if node.name().startswith(_PICKS) and 0 in layouts:
            source = operand(node, 0)
            has_tokens = tokens in (source.shape[0], math.prod(source.shape[:2]))
            is_in_runs = Edge(node, 0).shape[layouts[0].axis] != guess.size
            if (
                has_tokens
                and is_in_runs
                and source.node in axes.mixed
                and leaf_of(source.node) is None
            ):
                raise Skip(
                    "the model sorts or picks among the tokens of all samples before its last "
                    "layer, which hides whose they are; leave that layer out with `parameters=`"
                )


def best_guess(step: CapturedStep, replay: Replay, generator: torch.Generator) -> Guess:
    """The first guess under which the model keeps the samples apart, or the one that does best."""
    guesses, stated = _guesses(replay), replay.batch.stated_size
    if stated is not None:
        # A size that fits nothing, as on a short last batch, gives way to that of the input.
        as_stated = [guess for guess in guesses if guess.size == stated]
        guesses = as_stated or [guess for guess in guesses if guess.source == _FIRST_AXIS]
    single = Guess(_NO_SOURCE, 1, False, [Layout(0)] * len(replay.rows))
    if stated is None and _has_no_batch_axis(replay, guesses[0] if guesses else None):
        return single
    if not guesses:
        raise Skip(
            f"no batch axis is common to the model's outputs {[r.shape for r in replay.rows]}; "
            "give each an axis for the samples, or call the model once for each batch"
        )
    if guesses[0].size == 1:
        return guesses[0]

    probe, mixed_at_first = AxisProbe(replay, generator), 0
    tried: list[Guess] = []
    for guess in (guess for guess in guesses if guess.size > 1):
        # The classes of a last layer are always kept apart, so they need a reason to be tried.
        if guess.rank == _ON_FEATURES and not all(earlier.samples_interact for earlier in tried):
            continue
        axes = probe.run(guess.size, guess.layouts, guess.time_first)
        # A less likely guess has to explain more of the graph than the likeliest.
        if tried and len(axes.mixed) >= mixed_at_first:
            continue
        mixed_at_first = mixed_at_first if tried else len(axes.mixed)
        _require_tokens_in_place(replay, guess, axes)
        found = survey(replay, axes, guess.size)
        meet = bool(found.scrambled) and probe.samples_meet_in(
            found.scrambled, guess.size, guess.layouts
        )
        tried.append(guess._replace(axes=axes, survey=found, samples_interact=meet))
        if stated is None and _has_no_batch_axis(replay, tried[-1]):
            return single
        if not (found.unserved or found.scrambled):
            rivals = (g for g in guesses if _is_a_rival(g, guess))
            mixed = (probe.run(g.size, g.layouts, g.time_first).mixed for g in rivals)
            return tried[-1]._replace(has_rival=any(len(m) <= len(axes.mixed) for m in mixed))
    best = min(tried, key=lambda guess: guess.samples_interact)
    # One sequence in a time-first model. Elsewhere a second axis of length 1 is a channel.
    sequence = [guess for guess in guesses if guess.size == 1 and guess.source == _SECOND_AXIS]
    time_first = any(getattr(m, "batch_first", True) is False for m in step.model.modules())
    return sequence[0] if sequence and time_first and best.samples_interact else best
