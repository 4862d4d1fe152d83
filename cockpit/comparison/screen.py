"""Which overlays stand where on the page of a comparison."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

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
    curvature,
    noise,
    total_norm,
)
from cockpit.instruments.charts import Heading, Row
from cockpit.instruments.marks import Mark
from cockpit.instruments.palette import BLUE, GREEN, INK, PURPLE
from cockpit.instruments.performance import GRADIENT_NORM, VitalGauge
from cockpit.instruments.screens import flow, long_remarks, unclaimed_instruments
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
_MOST_OF_THE_USERS = 8

_MINI_BATCH_LOSS = VitalGauge("loss", "mini_batch_loss", "Mini-batch loss")
_LEARNING_RATE = VitalGauge("learning_rate", "learning_rate", "Learning rate")
_DISTANCE = SeriesInstrument("d2init", "Distance from start", label="‖θ − θ₀‖", reduce=total_norm)
_UPDATE_SIZE = SeriesInstrument("update_size", "Update size", label="‖u‖", reduce=total_norm)
_NOISE = (
    SeriesInstrument("norm_test", "Norm test", label="noise / ‖g‖"),
    SeriesInstrument("inner_product_test", "Inner product test", label="noise / ‖g‖"),
    SeriesInstrument("orthogonality_test", "Orthogonality test", label="noise / ‖g‖"),
    *(noise.NOISE_SCALE, noise.MEAN_GSNR, noise.CABS, noise.EARLY_STOPPING),
)
_CURVATURE = (
    *(curvature.TOP_EIGENVALUE, curvature.TRACE),
    SeriesInstrument("tic_diag", "TIC (diagonal)"),
    SeriesInstrument("tic_trace", "TIC (trace)"),
    *(curvature.BATCH_SHARPNESS, curvature.STABILITY),
)


def comparison_screen(
    problem: str,
    settings: Sequence[Setting],
    shown: Sequence[Setting],
    selection: Selection,
    contenders: Sequence[Contender],
) -> Screen:
    """Every instrument for which some run has data."""
    with np.errstate(all="ignore"):
        tuning = tuning_panel(settings, selection.key, contenders)
        groups = [
            (heading, [settle([panel])[0] for panel in panels if panel is not None])
            for heading, panels in _groups(contenders, tuning)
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
    )


def _groups(
    contenders: Sequence[Contender], tuning: Panel | None
) -> list[tuple[Heading, list[Panel | None]]]:
    def overlaid(*instruments: SeriesInstrument) -> list[Panel | None]:
        return [series_panel(instrument, contenders) for instrument in instruments]

    def metric(key: str) -> Panel | None:
        return metric_panel(key, contenders)

    performance = [
        *overlaid(_MINI_BATCH_LOSS),
        metric("train_loss"),
        metric("valid_loss"),
        metric("valid_accuracy") or metric("train_accuracy"),
        metric("test_accuracy") or metric("test_loss"),
    ]
    step_size = [alpha_panel(contenders), *overlaid(_DISTANCE, _UPDATE_SIZE)]
    step_size.append(series_panel(_LEARNING_RATE, contenders, smooth=False))
    gradients = [*overlaid(GRADIENT_NORM), histogram_panel(contenders), *overlaid(*_NOISE)]
    return [
        (Heading("Performance", INK), performance),
        (Heading("Step size", BLUE), step_size),
        (Heading("Gradients", GREEN), gradients),
        (Heading("Curvature", PURPLE), overlaid(*_CURVATURE)),
        (Heading("Your own", INK), overlaid(*_users_own(contenders))),
        (Heading("Tuning", INK), [tuning]),
    ]


def _users_own(contenders: Sequence[Contender]) -> list[SeriesInstrument]:
    found = {
        instrument.title: instrument
        for contender in contenders
        for readings in contender.readings.values()
        for instrument in unclaimed_instruments(readings)
        if isinstance(instrument, SeriesInstrument)
    }
    return list(found.values())[:_MOST_OF_THE_USERS]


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
