"""How the final validation result depends on the learning rate."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cockpit.comparison.contenders import Contender
from cockpit.comparison.selection import rank, spelled
from cockpit.comparison.settings import Setting, by_name
from cockpit.instruments import Axis, Band, Chart, Panel, Points
from cockpit.instruments.marks import Mark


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
