"""Why one run is worse than another: three tables, for the terminal, the picture and the page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cockpit.comparison.gaps import Gap, layer_gaps, quantity_gaps, unlike_layers
from cockpit.comparison.gauges import GRADIENTS, WEIGHT_NORM, WEIGHTS
from cockpit.comparison.overlays import Contender
from cockpit.comparison.parting import NAMES, FirstDifference, Parting, parting
from cockpit.comparison.recorded import UNKNOWN, differing_settings, is_recorded
from cockpit.comparison.settings import Setting, distinct_text
from cockpit.instruments import Readings
from cockpit.instruments.charts import Table
from cockpit.text import counted, listed, number, one_line

_MOST_SETTINGS, _MOST_SIDE_BY_SIDE, _LONGEST_NAME = 30, 6, 80
# So many quantities, layers' weights and layers' gradients are listed for each run.
_AMONG_FEW, _AMONG_MANY, _FEW = (5, 3, 2), (2, 1, 0), 2


@dataclass(frozen=True, eq=False)
class Contrast:
    """One run, or the seeds of one setting, against the reference.

    Attributes:
        quantities: Those that differ beyond the noise, the most different first.
        weights: The same for the layers' weight norms, and `gradients` for their gradient norms.
        unlike_layers: Those that cannot be compared, for their name or their shape.
    """

    label: str
    color: str
    parting: Parting
    quantities: Sequence[Gap]
    weights: Sequence[Gap]
    gradients: Sequence[Gap]
    unlike_layers: Sequence[str]


@dataclass(frozen=True, eq=False)
class Differences:
    """What tells runs apart. The first of `labels` is the reference.

    Attributes:
        settings: By name, a text for each of `labels`. Only those that differ.
        contrasts: For each of the others that has a log.
        older: The labels whose logs are too old to record their settings.
    """

    labels: Sequence[str]
    settings: dict[str, list[str]]
    contrasts: Sequence[Contrast]
    older: Sequence[str]

    @property
    def tables(self) -> tuple[Table, ...]:
        if not self.contrasts:
            return ()
        return _settings_table(self), _parting_table(self), _gaps_table(self)


def differences(contenders: Sequence[Contender]) -> Differences:
    """Against the first that has a log. The seeds of a lone setting are set against each other."""
    sides = _seeds_of(contenders[0]) if len(contenders) == 1 else list(contenders)
    sides.sort(key=lambda side: not _logs(side))
    labels = [one_line(side.setting.label, _LONGEST_NAME) for side in sides]
    with np.errstate(all="ignore"):
        others = [pair for pair in zip(labels[1:], sides[1:], strict=True) if _logs(pair[1])]
        contrasts = [_contrast(label, side, sides[0]) for label, side in others]
    older = [n for n, s in zip(labels, sides, strict=True) if not all(map(is_recorded, _logs(s)))]
    settings = differing_settings([side.readings for side in sides]) if len(sides) > 1 else {}
    return Differences(labels, settings, contrasts, older)


def _seeds_of(contender: Contender) -> list[Contender]:
    seeds = list(contender.readings.items())[:_MOST_SIDE_BY_SIDE]
    return [
        replace(
            contender,
            setting=Setting((replace(run, name=f"seed {run.seed}"),)),
            readings={run: readings},
        )
        for run, readings in seeds
    ]


def _logs(side: Contender, seeds: Sequence[int | None] = ()) -> list[Readings]:
    """Those of `seeds` first. Seeds that diverged count only where all did."""
    runs = [run for run, readings in side.readings.items() if readings.steps]
    runs = [run for run in runs if not run.diverged] or runs
    return [side.readings[run] for run in sorted(runs, key=lambda run: run.seed not in seeds)]


def _contrast(label: str, side: Contender, reference: Contender) -> Contrast:
    shared = [run.seed for run in side.readings if run.seed in {r.seed for r in reference.readings}]
    own, other = _logs(side, shared), _logs(reference, shared)
    by_layer = (layer_gaps(own, other, kind) for kind in (WEIGHTS, GRADIENTS))
    found = parting(own, other), quantity_gaps(own, other), next(by_layer), next(by_layer)
    return Contrast(label, side.color, *found, unlike_layers(own[0], other[0]))


def _settings_table(found: Differences) -> Table:
    names, notes = list(found.settings), []
    if not names:
        notes.append("None of those that the logs record. Pass settings={...} to add your own.")
    if left_out := names[_MOST_SETTINGS:]:
        notes.append(f"Also {listed(left_out, 8)}.")
    rows = [("Setting", *found.labels)]
    rows += [(one_line(n, _LONGEST_NAME), *found.settings[n]) for n in names[:_MOST_SETTINGS]]
    if any(UNKNOWN in row for row in rows[1:]):
        notes.append(f"{UNKNOWN} is not recorded, or does not apply.")
    if found.older:
        notes.append(f"Only some settings are known of older logs: {listed(found.older)}.")
    if len(found.labels) > max(_MOST_SIDE_BY_SIDE, len(names)) and names:
        rows = list(zip(("Run", *found.labels), *rows[1:], strict=True))
    return Table("Settings that differ", rows[0], tuple(rows[1:]), notes=tuple(notes))


def _parting_table(found: Differences) -> Table:
    reference = found.labels[0]
    rows = [
        ("" if place else contrast.label, sentence)
        for contrast in found.contrasts
        for place, sentence in enumerate(_sentences(contrast.parting, reference))
    ]
    return Table("Where the runs part", ("Run", f"Against {reference}"), tuple(rows))


def _sentences(found: Parting, reference: str) -> Iterator[str]:
    if found.shared is None:
        yield "They have no loss at a step that both have reached."
        return
    start, end = found.shared
    if found.is_identical:
        yield f"Identical from step {start:,} to {end:,}."
    elif (first := found.first_difference) is not None and found.starts_alike:
        yield from _exactly(first)
    elif first is not None and found.same_weights:
        yield "They start from the same weights, but with another batch, forward pass or loss."
    elif first is not None:
        yield "They differ from the start, as two seeds or two models do."
    if (rates := found.rates) is not None:
        group = rates.vital.removeprefix("learning_rate").replace("_", " of group ")
        yield f"The learning rate{group} differs from step {rates.step:,}: {_against(rates)}."
    if (apart := found.separation) is not None:
        how = f"The {NAMES[apart.vital]} is {'higher' if apart.is_higher else 'lower'}"
        until = "on" if apart.until is None else f"to {apart.until:,}"
        yield f"{how} beyond the noise from about step {apart.step:,} {until}."
    for step, whose in zip(found.non_finite, ("Its loss", f"The loss of {reference}"), strict=True):
        if step is not None:
            yield f"{whose} is not finite from step {step:,}."
    if not (found.is_identical or apart or found.non_finite != (None, None)):
        yield (
            f"Neither loss nor gradient norm parts beyond the noise, up to step {end:,}."
            if found.can_tell
            else "They share too few steps to tell a difference from noise."
        )


def _exactly(first: FirstDifference) -> Iterator[str]:
    same = first.same_until
    start = "The same first loss" if same is None else f"Identical up to step {same:,}"
    yield f"{start}. They part at step {first.step:,}: {NAMES[first.vital]} {_against(first)}."
    if first.visible_from is None:
        yield "That gap never reaches 1%."
    elif first.visible_from != first.step:
        yield f"That gap reaches 1% at step {first.visible_from:,}."


def _against(first: FirstDifference) -> str:
    return " against ".join(distinct_text(value, first.values) for value in first.values)


def _gaps_table(found: Differences) -> Table:
    counts = _AMONG_FEW if len(found.contrasts) <= _FEW else _AMONG_MANY
    rows, notes, alike, is_alone = [], [], [], len(found.contrasts) == 1
    for contrast in found.contrasts:
        quantities = [g for i, g in enumerate(contrast.quantities) if _is_listed(g, i, counts[0])]
        gaps = [*quantities, *contrast.weights[: counts[1]], *contrast.gradients[: counts[2]]]
        rows += [_row(gap, "" if is_alone else f"{contrast.label}: ") for gap in gaps]
        alike += [] if gaps else [contrast.label]
        if unlike := contrast.unlike_layers:
            count = counted(len(unlike), "layer is", "layers are")
            notes.append(f"{contrast.label}: {count} not the same in both: {listed(unlike)}.")
    if alike:
        notes.insert(
            0, f"Nothing that both logs hold differs beyond the noise: {listed(alike, 6)}."
        )
    if any(cell.startswith("~") for row in rows for cell in row[1:]):
        notes.append("~ marks an estimate.")
    if rows:
        notes.append("These are late steps that both runs have. Over several, the median counts.")
    other = found.contrasts[0].label if is_alone else "That run"
    columns = "Quantity", found.labels[0], other, "Factor", "Steps"
    return Table("What differs most", columns, tuple(rows), 4, tuple(notes))


def _is_listed(gap: Gap, place: int, most: int) -> bool:
    """The weights' norm has no noise, so a small factor in it says as much as a large one."""
    return place < most or gap.gauge is WEIGHT_NORM


def _row(gap: Gap, prefix: str) -> tuple[str, ...]:
    mark, (first, last) = "~" * gap.is_estimate, gap.steps
    steps = f"{first:,}" if first == last else f"{first:,} to {last:,}"
    values = (mark + number(value) for value in (gap.reference, gap.value))
    title = one_line(gap.title, _LONGEST_NAME) + " (few values)" * gap.is_doubtful
    return prefix + title, *values, number(gap.factor), steps
