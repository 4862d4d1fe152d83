"""Which instruments stand where, on the primary and on the secondary screen."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from cockpit.instruments import curvature, noise
from cockpit.instruments.advice import recommendations
from cockpit.instruments.attention import AttentionByLayerGauge, AttentionGauge
from cockpit.instruments.axis import Axis
from cockpit.instruments.charts import Heading, Panel, Row, Screen
from cockpit.instruments.findings import notices
from cockpit.instruments.histograms import GradientHistogram, JointHistogram
from cockpit.instruments.instrument import Instrument, SeriesInstrument
from cockpit.instruments.layers import ActivationGauge, PerTensorGauge
from cockpit.instruments.marks import Heatmap
from cockpit.instruments.noise import GradientTestsGauge
from cockpit.instruments.palette import BLUE, GREEN, INK, PURPLE
from cockpit.instruments.performance import (
    GRADIENT_NORM,
    AccuracyGauge,
    LearningRateGauge,
    LossGauge,
)
from cockpit.instruments.readings import Readings, as_numbers
from cockpit.instruments.settling import settle
from cockpit.instruments.step_size import AlphaGauge, DistanceGauge, TrajectoryGauge
from cockpit.log.columns import parameter_count
from cockpit.log.paths import run_name
from cockpit.text import counted, listed

SCREENS = ("primary", "secondary")

_PRIMARY = (
    (AlphaGauge(), GradientTestsGauge(), curvature.TOP_EIGENVALUE),
    (DistanceGauge(), GradientHistogram(), curvature.TRACE),
    (GRADIENT_NORM, JointHistogram(), curvature.TICGauge()),
)
_LEARNING_RATE, _LOSS, _ACCURACY = LearningRateGauge(), LossGauge(), AccuracyGauge()
_ATTENTION, _ATTENTION_BY_LAYER = AttentionGauge(), AttentionByLayerGauge()
_NOISE = {
    "MeanGSNR": noise.MEAN_GSNR,
    "CABS": noise.CABS,
    "EarlyStopping": noise.EARLY_STOPPING,
    "NoiseScale": noise.NOISE_SCALE,
    "SampleInfluence": noise.TopSamplesGauge(),
}
_CURVATURE = {
    "BatchSharpness": curvature.BATCH_SHARPNESS,
    "Stability": curvature.STABILITY,
    "HessSpectrum": curvature.SpectrumGauge(),
}
_TRAJECTORY = TrajectoryGauge()
_UPDATE_RATIO = PerTensorGauge("update_ratio", "Update ratio", label="‖u‖ / ‖θ‖")
_UPDATE_SIZE = PerTensorGauge("update_size", "Update size", label="‖u‖")
_TENSOR_NORM = PerTensorGauge("grad_norm", "Gradient norm", label="‖g‖")
_TENSOR_TRACE = PerTensorGauge("trace", "Hessian trace", label="tr H")
_SHARE = Axis("share of units", "linear", ticks="percent")
_ACTIVATIONS = (
    ActivationGauge("mean", "Mean", Axis("mean", "linear")),
    ActivationGauge("std", "Spread", Axis("standard deviation")),
    ActivationGauge("dead", "Dead units", _SHARE),
    ActivationGauge("saturated", "Saturated units", _SHARE),
)
_OPTIONAL = {**_NOISE, **_CURVATURE, "UpdateRatio": _UPDATE_RATIO, "Activations": _ACTIVATIONS[0]}
_BOOKKEEPING = re.compile(r"time|epoch_count|param_groups|(param_\d+_)?(hist_2d|([xy]_)?edges)")
_TENSOR_HISTOGRAM = re.compile(r"param_(\d{1,6})_hist_2d")
_ROW_LENGTH = 3
_MOST_HISTOGRAMS = 12
_MOST_UNCLAIMED = 12
# Characters that fit under a title, and into one line across the page.
_ROOM_FOR_REMARKS, _PAGE_LINE = 110, 150
_Member = TypeVar("_Member")

_MOST_IN_A_ROW = 4


@dataclass(frozen=True)
class Slots:
    """A row before it has data."""

    instruments: Sequence[Instrument]
    widths: tuple[float, ...]
    headings: tuple[Heading, ...] = ()


def prepare_screen(name: str, run: Readings, own: Sequence[Instrument] = ()) -> Screen:
    """The screen called `name`. The user's `own` instruments go on the secondary one."""
    return prepare_frames(name, run, [run], own)[0]


def prepare_frames(
    name: str, run: Readings, moments: Sequence[Readings], own: Sequence[Instrument] = ()
) -> list[Screen]:
    """The screen at several moments of `run`, with the same layout and axes in each."""
    plan, footnotes = plan_screen(name, run, own)
    frames: list[list[Row]] = [[] for _ in moments]
    for slots in plan:
        settled = [settle([i.panel(moment) for moment in moments]) for i in slots.instruments]
        rows = [Row(p, slots.widths, slots.headings) for p in zip(*settled, strict=True)]
        height = _height(rows[-1])
        for frame, row in zip(frames, rows, strict=True):
            frame.append(replace(row, height=height))
    footnotes += long_remarks(panel for row in frames[-1] for panel in row.panels)
    advice = recommendations(run) if name == "primary" else ()
    return [
        Screen(
            name,
            run_name(run.log.path),
            _subtitle(moment),
            tuple(rows),
            tuple(footnotes),
            notices=notices(moment) if name == "primary" else (),
            advice=tuple(replace(each, is_shown=moment.has_reached(None)) for each in advice),
        )
        for moment, rows in zip(moments, frames, strict=True)
    ]


def plan_screen(
    name: str, run: Readings, own: Sequence[Instrument] = ()
) -> tuple[list[Slots], list[str]]:
    """The rows of a screen and its footnotes, with no instrument prepared yet."""
    if name not in SCREENS:
        raise ValueError(f"There is no screen {name!r}. Choose from: {', '.join(SCREENS)}.")
    return (_primary(run), []) if name == "primary" else _secondary(run, own)


def _primary(run: Readings) -> list[Slots]:
    columns = (
        Heading("Step size", BLUE),
        Heading("Gradients", GREEN),
        Heading("Curvature", PURPLE),
    )
    plan = [Slots(row, (1, 1, 1), () if i else columns) for i, row in enumerate(_PRIMARY)]
    performance = (_LOSS, _ACCURACY) if _ACCURACY.is_relevant(run) else (_LOSS,)
    headings: tuple[Heading, ...] = (
        Heading("Hyperparameters", INK),
        Heading("Performance", INK, len(performance)),
    )
    last: list[Instrument] = [_LEARNING_RATE, *performance]
    if _ATTENTION.has_data(run):
        last, headings = [*last, _ATTENTION], (*headings, Heading("Attention", PURPLE))
    return [*plan, Slots(last, (1, 2) if len(last) == 2 else (1,) * len(last), headings)]


def _secondary(run: Readings, own: Sequence[Instrument]) -> tuple[list[Slots], list[str]]:
    """Rows for the instruments that have data, and footnotes on the others."""

    def tracked(instruments: Iterable[Instrument]) -> list[Instrument]:
        return [instrument for instrument in instruments if instrument.keys[0] in run]

    updates = tracked([_UPDATE_RATIO]) or [g for g in [_UPDATE_SIZE] if g.is_relevant(run)]
    norms, traces = ([g] if g.is_relevant(run) else [] for g in (_TENSOR_NORM, _TENSOR_TRACE))
    activations = [gauge for gauge in _ACTIVATIONS if gauge.is_relevant(run)]
    unclaimed = unclaimed_instruments(run, own)
    groups: list[tuple[Heading, Sequence[Instrument]]] = [
        (Heading("Your own", INK), [*own, *unclaimed[:_MOST_UNCLAIMED]]),
        (Heading("Gradient noise", GREEN), tracked(_NOISE.values())),
        (Heading("Curvature", PURPLE), tracked(_CURVATURE.values())),
        (Heading("Trajectory", BLUE), tracked([_TRAJECTORY])),
        (Heading("Per tensor", BLUE), [*norms, *updates, *traces]),
        (Heading("Activations", INK), activations or tracked(_ACTIVATIONS[:1])),
        (Heading("Attention", PURPLE), tracked([_ATTENTION_BY_LAYER])),
    ]
    plan = [Slots(row, (1,) * len(row), tuple(over)) for row, over in flow(groups, _ROW_LENGTH)]
    footnotes = _absences(run, own)
    if left_out := unclaimed[_MOST_UNCLAIMED:]:
        footnotes.append(f"Also in the log: {', '.join(i.title for i in left_out)}.")
    return [*plan, *_tensor_histograms(run)], footnotes


def _tensor_histograms(run: Readings) -> list[Slots]:
    matches = filter(None, map(_TENSOR_HISTOGRAM.fullmatch, run.logged_keys))
    tensors = sorted({int(match[1]) for match in matches})
    if not tensors:
        return []
    text = "Gradient against parameter, per tensor"
    if len(tensors) > _MOST_HISTOGRAMS:
        text += f" ({_MOST_HISTOGRAMS} of {len(tensors)}, evenly spaced)"
        picks = np.linspace(0, len(tensors) - 1, _MOST_HISTOGRAMS).round().astype(int)
        tensors = [tensors[pick] for pick in picks]
    names = [parameter["name"] for parameter in run.log.parameters_at(run.steps[-1])]
    gauges = [
        JointHistogram(t, str(names[t]) if t < len(names) else f"tensor {t}") for t in tensors
    ]
    return [
        Slots(row, (1,) * len(row), () if index else (Heading(text, GREEN, len(row)),))
        for index, row in enumerate(evenly(gauges, 2 * _ROW_LENGTH))
    ]


def unclaimed_instruments(run: Readings, own: Sequence[Instrument] = ()) -> list[Instrument]:
    """An instrument for each numeric key that no other instrument shows."""
    instruments: list[Instrument] = []
    for key in _without_instrument(run.logged_keys, run, own):
        if run.series(key):
            instruments.append(SeriesInstrument(key))
        elif (last := as_numbers(run.column(key)[1][-1])) is not None and last.ndim == 1:
            instruments.append(PerTensorGauge(key))
    return instruments


def _without_instrument(keys: list[str], run: Readings, own: Sequence[Instrument]) -> list[str]:
    standing: list[Instrument] = [_LOSS, _ACCURACY, _TRAJECTORY, *_OPTIONAL.values(), *own]
    standing += [_ATTENTION, *(instrument for row in _PRIMARY for instrument in row)]
    claimed = {key for i in standing for key in i.keys} | set(_LEARNING_RATE.shown_keys(run))
    return [key for key in keys if key not in claimed and not _BOOKKEEPING.fullmatch(key)]


def _absences(run: Readings, own: Sequence[Instrument]) -> list[str]:
    absent = {name: i.keys[0] for name, i in _OPTIONAL.items() if i.keys[0] not in run}
    others = _without_instrument(run.skipped_keys, run, own)[:_MOST_UNCLAIMED]
    absent |= {key: key for key in others}
    if _ATTENTION.keys[0] in run.skipped_keys:  # A model without attention misses nothing.
        absent["AttentionLogits"] = _ATTENTION.keys[0]
    reasons = {name: run.skip_reason(key) for name, key in absent.items()}
    notes = [f"{name} was skipped: {reason}" for name, reason in reasons.items() if reason]
    if untracked := [name for name, reason in reasons.items() if not reason]:
        notes.append(f"Not tracked: {', '.join(untracked)}.")
    return notes


def long_remarks(panels: Iterable[Panel]) -> list[str]:
    """Footnotes with the reasons that have no room under the titles of their panels."""
    titles = defaultdict(list)
    for panel in panels:
        if len(" · ".join(panel.remarks)) > _ROOM_FOR_REMARKS:
            for remark in panel.remarks:
                if ": " in remark:
                    titles[remark].append(panel.title)
    return [f"{listed(dict.fromkeys(some), 12)}, {remark}" for remark, some in titles.items()]


def _height(row: Row) -> float:
    """More room for a lone plane or a map of many layers, and less for mere messages."""
    charts = [chart for panel in row.panels for chart in panel.charts]
    if not charts:
        longest = max(len(panel.message) for panel in row.panels)
        lines = math.ceil(longest * len(row.panels) / _PAGE_LINE)
        return float(np.clip(0.2 + lines / 12, 0.45, 1.2))
    if len(row.panels) == 1 and any(chart.square for chart in charts):
        return 2.0
    layers = [len(c.y.names) for c in charts if any(isinstance(m, Heatmap) for m in c.marks)]
    return float(np.clip(0.4 + max(layers, default=0) / 18, 1, 1.7))


def _subtitle(run: Readings) -> str:
    if not (steps := run.steps):
        return "no steps"
    parts = [f"steps {steps[0]:,} to {steps[-1]:,}" if len(steps) > 1 else f"step {steps[0]:,}"]
    if (epochs := run.series("epoch_count")) and abs(epochs.values[-1]) < 1e9:
        parts.append(f"epoch {epochs.values[-1]:,g}")
    if 0 < (size := parameter_count(run.log.parameters_at(steps[-1]))) < 1e18:
        parts.append(counted(size, "parameter"))
    return "  ·  ".join(parts)


def flow(
    groups: Iterable[tuple[Heading, Sequence[_Member]]], length: int
) -> list[tuple[list[_Member], list[Heading]]]:
    """Small groups share a row of about `length`, and large ones take several. None has a gap."""
    rows: list[tuple[list[_Member], list[Heading]]] = []
    for heading, members in groups:
        taken = len(rows[-1][0]) if rows and rows[-1][1] else _MOST_IN_A_ROW
        # Rather a tight row than a lone panel across the page.
        room = _MOST_IN_A_ROW if taken == 1 else length
        if members and taken + len(members) <= room:
            rows[-1][0].extend(members)
            rows[-1][1].append(replace(heading, span=len(members)))
            continue
        for index, part in enumerate(evenly(members, length)):
            rows.append((part, [] if index else [replace(heading, span=len(part))]))
    return rows


def evenly(members: Sequence[_Member], most: int) -> list[list[_Member]]:
    """The fewest rows of at most `most`, with lengths as equal as can be."""
    if not members:
        return []
    rows = np.array_split(np.arange(len(members)), math.ceil(len(members) / most))
    return [[members[index] for index in row] for row in rows]
