"""The final results, as text for a terminal and as CSV."""

import csv
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cockpit.comparison.run import ACCURACIES, LOSSES
from cockpit.comparison.selection import spelled
from cockpit.comparison.settings import Setting
from cockpit.instruments.labels import counted
from cockpit.log.export import inert
from cockpit.log.printable import printable

if TYPE_CHECKING:
    from cockpit.comparison.comparisons import Comparison

_TITLES = {
    "mini_batch_loss": "Last batch loss",
    "train_loss": "Train loss",
    "valid_loss": "Valid loss",
    "test_loss": "Test loss",
    "valid_accuracy": "Valid acc.",
    "test_accuracy": "Test acc.",
}
# One long name must not push every other row off the screen.
_MOST_PADDING = 48


def format_table(comparison: "Comparison") -> str:
    """A row for each setting on show, between a headline and notes on how they were chosen."""
    shown = comparison.shown
    keys = [key for key in _TITLES if any(setting.finals(key) for setting in shown)]
    if "mini_batch_loss" in keys and all(s.finals("train_loss") for s in shown if not s.diverged):
        keys.remove("mini_batch_loss")
    tuned = {s.name for s in comparison.settings if s not in comparison.chosen}
    starred = [setting for setting in comparison.chosen if setting.name in tuned]
    rows = [
        [
            setting.label + (" *" if setting in starred else ""),
            _seeds(setting),
            *(_cell(setting, key) for key in keys),
        ]
        for setting in shown
    ]
    notes = []
    if any(len(setting.runs) - setting.diverged > 1 for setting in shown):
        notes.append("Final values: mean ± standard deviation over the seeds that did not diverge.")
    if starred:
        notes.append(f"* Chosen on the final {spelled(comparison.selection.key)}.")
    notes += comparison.selection.caveats
    headline = ": ".join(filter(None, [comparison.problem, overview(comparison.settings)]))
    table = _aligned([["Run", "Seeds", *(_TITLES[key] for key in keys)], *rows])
    blocks = [[printable(headline)], table, list(map(printable, notes))]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def overview(settings: Sequence[Setting]) -> str:
    """How many runs and settings there are, and how many runs diverged."""
    runs, diverged = sum(len(s.runs) for s in settings), sum(s.diverged for s in settings)
    text = f"{counted(runs, 'run')} of {counted(len(settings), 'setting')}"
    return f"{text}, {diverged:,} diverged" if diverged else text


def write_csv(comparisons: Iterable["Comparison"], file: str | Path) -> Path:
    """A row for every setting, shown or not, with unrounded means and standard deviations."""
    pairs = [(comparison, setting) for comparison in comparisons for setting in comparison.settings]
    keys = [
        k for k in ("mini_batch_loss", *LOSSES, *ACCURACIES) if any(s.finals(k) for _, s in pairs)
    ]
    names = list(dict.fromkeys(name for _, setting in pairs for name in setting.hyperparameters))
    titles = ["problem", "name", "chosen", "seeds", "diverged", *(f"setting/{n}" for n in names)]
    rows: list[list[Any]] = [[*titles, *(f"{k}{end}" for k in keys for end in ("", ":std"))]]
    for comparison, setting in pairs:
        is_chosen = setting in comparison.chosen
        rows.append(
            [
                *(comparison.problem, setting.name, is_chosen, len(setting.runs), setting.diverged),
                *(setting.hyperparameters.get(name) for name in names),
                *(value for key in keys for value in (setting.mean(key), setting.deviation(key))),
            ]
        )
    path = Path(file)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows(map(_csv_cell, row) for row in rows)
    return path


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return inert(value) if isinstance(value, str) else value


def _seeds(setting: Setting) -> str:
    return f"{len(setting.runs)}" + (f" ({setting.diverged} diverged)" if setting.diverged else "")


def _cell(setting: Setting, key: str) -> str:
    mean, deviation = setting.mean(key), setting.deviation(key)
    if mean is None:
        return "-"
    # A log may hold its accuracy in percent already.
    is_share = key in ACCURACIES and 0 <= mean <= 1
    text = f"{mean:.2%}" if is_share else f"{mean:#.4g}".rstrip(".")
    if deviation is None or not math.isfinite(deviation):
        return text
    return f"{text} ± {100 * deviation:.2f}" if is_share else f"{text} ± {deviation:.2g}"


def _aligned(rows: list[list[str]]) -> list[str]:
    table = [list(map(printable, row)) for row in rows]
    widths = [min(max(map(len, column)), _MOST_PADDING) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
