"""The cells and notes of the table of final results, for the terminal and for the dashboard."""

import math
from collections.abc import Mapping, Sequence

from cockpit.comparison.discovery import results_of
from cockpit.comparison.run import ACCURACIES
from cockpit.comparison.settings import Selection, Setting, spelled
from cockpit.instruments import Readings
from cockpit.text import as_of

TITLES = {
    "mini_batch_loss": "Last batch loss",
    "train_loss": "Train loss",
    "valid_loss": "Valid loss",
    "test_loss": "Test loss",
    "valid_accuracy": "Valid acc.",
    "test_accuracy": "Test acc.",
}
SPREAD = "Final values: mean ± standard deviation over the seeds that did not diverge."


def result_keys(shown: Sequence[Setting]) -> list[str]:
    """The columns. The last batch's loss is only a stand-in for the training loss."""
    keys = [key for key in TITLES if any(setting.finals(key) for setting in shown)]
    if "mini_batch_loss" in keys and all(s.finals("train_loss") for s in shown if not s.diverged):
        keys.remove("mini_batch_loss")
    return keys


def result_cells(setting: Setting, keys: Sequence[str]) -> list[str]:
    """The number of seeds, and then the final value of each of `keys`."""
    diverged = f" ({setting.diverged} diverged)" if setting.diverged else ""
    return [f"{len(setting.runs)}{diverged}", *(_cell(setting, key) for key in keys)]


def has_spread(shown: Sequence[Setting]) -> bool:
    return any(len(setting.finals(key)) > 1 for setting in shown for key in TITLES)


def winners(settings: Sequence[Setting], selection: Selection) -> list[Setting]:
    """The chosen settings whose optimizer had others to choose from."""
    tuned = {setting.name for setting in settings if setting not in selection.chosen}
    return [setting for setting in selection.chosen if setting.name in tuned]


def criterion(selection: Selection) -> str:
    return f"Chosen on the final {spelled(selection.key)}."


def old_results(run: Readings) -> dict[str, float]:
    """The step of each value that a log last had well before its end."""
    lasts = {key: series.steps[-1] for key, series in results_of(run).items()}
    return {key: step for key, step in lasts.items() if not run.is_recent(step)}


def ages_text(seeds: Sequence[Mapping[str, float]], keys: Sequence[str]) -> str:
    """The oldest of the `old_results` of a setting's seeds, for each of `keys` that has one."""
    steps = {key: [old[key] for old in seeds if key in old] for key in keys}
    return ", ".join(f"{TITLES[key].lower()} {as_of(min(at))}" for key, at in steps.items() if at)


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
