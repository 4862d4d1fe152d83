"""Which overlays stand where on the page of a comparison."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from cockpit.comparison import gauges
from cockpit.comparison.differences import Differences
from cockpit.comparison.gaps import Gap
from cockpit.comparison.overlays import (
    Contender,
    alpha_panel,
    histogram_panel,
    metric_panel,
    series_panel,
)
from cockpit.comparison.settings import Selection, Setting, by_name, overview, rank, spelled
from cockpit.instruments import (
    Axis,
    Band,
    Chart,
    Panel,
    Points,
    Screen,
    SeriesInstrument,
)
from cockpit.instruments.charts import Heading, Milestones, Row
from cockpit.instruments.marks import Mark
from cockpit.instruments.palette import BLUE, GREEN, INK, PURPLE
from cockpit.instruments.performance import GRADIENT_NORM
from cockpit.instruments.screens import flow, long_remarks
from cockpit.instruments.settling import settle


def tuning_panel(
    settings: Sequence[Setting], key: str, contenders: Sequence[Contender]
) -> Panel | None:
    """A line for each optimizer, through its best setting at each rate. None without a sweep."""
    styles = {contender.setting.name: contender for contender in reversed(contenders)}
    sweeps = {name: _best_by_rate(own, key) for name, own in by_name(settings).items()}
    sweeps = {name: sweep for name, sweep in sweeps.items() if sweep and name in styles}
    if not any(len(sweep) > 1 for sweep in sweeps.values()):
        return None
    if not any(setting.finals(key) for sweep in sweeps.values() for setting in sweep.values()):
        return None
    marks: list[Mark] = []
    crosses: list[Points] = []
    for name, sweep in sweeps.items():
        color, rates = styles[name].color, np.array(list(sweep))
        finals = [setting.finals(key) or [np.nan] for setting in sweep.values()]
        low, median, high = np.array([np.quantile(seeds, [0, 0.5, 1]) for seeds in finals]).T
        known = np.isfinite(median)
        marks += [
            Band(rates[known], low[known], high[known], color=color, opacity=0.17),
            styles[name].line(rates[known], median[known], name),
            Points(rates[known], median[known], color=color),
        ]
        if (diverged := rates[[setting.diverged > 0 for setting in sweep.values()]]).size:
            crosses.append(Points(diverged, diverged, color=color, symbol="cross", size=5))
    is_accuracy = key == "valid_accuracy"
    y = Axis(scale="linear", ticks="percent") if is_accuracy else Axis()
    y = y.fitted(np.concatenate([[*m.low, *m.high] for m in marks if isinstance(m, Band)]), 0.14)
    # Crosses stand at the bad end of the axis, in a row for each optimizer.
    bad, good = y.forward(y.ends if is_accuracy else y.ends[::-1])
    for row, cross in enumerate(crosses):
        height = y.inverse(bad + (good - bad) * (0.035 + 0.05 * row))
        marks.append(replace(cross, y=np.full(len(cross.x), height)))
    chart = Chart(marks, Axis("learning rate", "log"), y)
    return Panel(f"Final {spelled(key)}", (chart,), remarks=("× diverged",) if crosses else ())


def _best_by_rate(settings: Sequence[Setting], key: str) -> dict[float, Setting]:
    worst_first = sorted(settings, key=lambda setting: rank(setting, key), reverse=True)
    best = {rate: setting for setting in worst_first if (rate := setting.learning_rate)}
    return dict(sorted(best.items()))


_ROW_LENGTH = 4


def comparison_screen(
    problem: str,
    settings: Sequence[Setting],
    shown: Sequence[Setting],
    selection: Selection,
    contenders: Sequence[Contender],
    found: Differences,
) -> Screen:
    """The tables of what differs, and every instrument for which some run has data."""
    with np.errstate(all="ignore"):
        tuning = tuning_panel(settings, selection.key, contenders)
        groups = [
            (heading, [settle([panel])[0] for panel in panels if panel is not None])
            for heading, panels in _groups(contenders, tuning, found)
        ]
    rows = [
        Row(tuple(panels), (1,) * len(panels), tuple(headings))
        for panels, headings in flow(groups, _ROW_LENGTH)
    ]
    return Screen(
        "comparison",
        problem or "Comparison",
        overview(settings),
        tuple(rows or [Row((Panel("No data", message="These logs hold nothing to draw."),), (1,))]),
        (
            *_footnotes(settings, shown, selection, contenders),
            *long_remarks(p for r in rows for p in r.panels),
        ),
        tuple(contender.legend_key for contender in contenders),
        tables=found.tables,
    )


def _groups(
    contenders: Sequence[Contender], tuning: Panel | None, found: Differences
) -> list[tuple[Heading, list[Panel | None]]]:
    def overlaid(*instruments: SeriesInstrument) -> list[Panel | None]:
        return [series_panel(instrument, contenders) for instrument in instruments]

    def metric(key: str) -> Panel | None:
        return metric_panel(key, contenders)

    performance = [
        _with_partings(series_panel(gauges.MINI_BATCH_LOSS, contenders), found),
        metric("train_loss"),
        metric("valid_loss"),
        metric("valid_accuracy") or metric("train_accuracy"),
        metric("test_accuracy") or metric("test_loss"),
    ]
    step_size = [alpha_panel(contenders), *overlaid(gauges.DISTANCE, gauges.UPDATE_SIZE)]
    step_size.append(series_panel(gauges.LEARNING_RATE, contenders, smooth=False))
    gradients = [*overlaid(GRADIENT_NORM), histogram_panel(contenders), *overlaid(*gauges.NOISE)]
    layers = [gauges.WEIGHT_NORM, *_layers_that_differ(found)]
    runs = [readings for contender in contenders for readings in contender.readings.values()]
    return [
        (Heading("Performance", INK), performance),
        (Heading("Weights and layers", INK), [series_panel(g, contenders, False) for g in layers]),
        (Heading("Step size", BLUE), step_size),
        (Heading("Gradients", GREEN), gradients),
        (Heading("Curvature", PURPLE), overlaid(*gauges.CURVATURE)),
        (Heading("Your own", INK), overlaid(*gauges.users_own(runs))),
        (Heading("Tuning", INK), [tuning]),
    ]


def _with_partings(panel: Panel | None, found: Differences) -> Panel | None:
    if panel is None or not panel.charts:
        return panel
    marks = []
    for contrast in found.contrasts:
        first, apart = contrast.parting.first_difference, contrast.parting.separation
        at = partial(Milestones, color=contrast.color, across=True)
        if first is not None and contrast.parting.starts_alike:
            marks.append(at(np.array([first.step]), "first difference", symbol="diamond"))
        if apart is not None:
            marks.append(at(np.array([apart.step]), "beyond the noise", symbol="square"))
    return replace(panel, charts=(replace(panel.charts[0], milestones=marks),))


def _layers_that_differ(found: Differences) -> list[SeriesInstrument]:
    """They fill the row of the weights' norm. The last place is a gradient's, if one differs."""

    def ranked(gaps: Iterable[Gap]) -> list[SeriesInstrument]:
        by_size = sorted(gaps, key=lambda gap: -gap.size)
        return list({gap.title: gap.gauge for gap in by_size}.values())

    weights = ranked(gap for contrast in found.contrasts for gap in contrast.weights)
    gradients = ranked(gap for contrast in found.contrasts for gap in contrast.gradients)
    return [*weights[: _ROW_LENGTH - 1 - bool(gradients)], *gradients][: _ROW_LENGTH - 1]


def _footnotes(
    settings: Sequence[Setting],
    shown: Sequence[Setting],
    selection: Selection,
    contenders: Sequence[Contender],
) -> list[str]:
    runs = [run for contender in contenders for run in contender.setting.runs]
    reading = []
    if len(runs) > len(contenders):
        reading.append("A line is the median over seeds, and its band their range.")
    if any(run.diverged for run in runs):
        reading.append("A thin line that ends in × or leaves the chart is a seed that diverged.")
    if any(run.log_file for run in runs):
        reading.append("Quantities with many steps are moving averages.")
        reading.append("The bands of mini-batch loss and gradient norm hold every value.")
    else:
        reading.append("These runs have no Cockpit logs, so there are no instruments.")
    footnotes = [" ".join(reading)]
    if len(shown) < len(settings):
        criterion = spelled(selection.key)
        footnotes.append(f"Each optimizer's setting was chosen on the final {criterion}.")
    if left_out := shown[len(contenders) :]:
        labels = "; ".join(setting.label for setting in left_out)
        footnotes.append(f"Not drawn, for lack of colours ({len(left_out)}): {labels}")
    return [*footnotes, *selection.caveats]
