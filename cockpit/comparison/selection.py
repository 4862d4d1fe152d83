"""The choice of each optimizer's setting. It sees validation data, and nothing else."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cockpit.arguments import one_of
from cockpit.comparison.settings import Setting, by_name
from cockpit.text import counted

CRITERIA = {"accuracy": "valid_accuracy", "loss": "valid_loss"}


@dataclass(frozen=True)
class Selection:
    """The outcome of tuning.

    Attributes:
        key: What decided: "valid_accuracy" or "valid_loss".
        chosen: The best setting of each optimizer for which one can be named, the best first.
        caveats: What the reader should know about the choice.
    """

    key: str
    chosen: tuple[Setting, ...]
    caveats: tuple[str, ...]


def select(settings: Sequence[Setting], by: str | None = None) -> Selection:
    """Choose by the final validation "accuracy" or "loss"; by default the first, if it is there."""
    has_accuracy = any(setting.finals("valid_accuracy") for setting in settings)
    key = CRITERIA[one_of(by or ("accuracy" if has_accuracy else "loss"), "criterion", CRITERIA)]
    chosen: list[Setting] = []
    caveats: list[str] = []
    for name, candidates in by_name(settings).items():
        if len(candidates) == 1:
            chosen += candidates
        elif all(setting.diverged == len(setting.runs) for setting in candidates):
            caveats.append(f"{name}: every setting diverged, so none is chosen.")
        elif any(key not in run.final for s in candidates for run in s.runs if not run.diverged):
            caveats.append(f"{name}: some runs have no {spelled(key)}, so no setting is chosen.")
        else:
            # A setting with one lucky seed must not beat the mean of one that was run ten times.
            seeds = set.intersection(*({run.seed for run in s.runs} for s in candidates))
            chosen.append(min(candidates, key=lambda s: rank(_on_seeds(s, seeds), key)))
            caveats += _caveats(chosen[-1], candidates, len(seeds), key)
    return Selection(key, tuple(sorted(chosen, key=lambda s: rank(s, key))), tuple(caveats))


def rank(setting: Setting, key: str) -> tuple[float, float, float]:
    """Lower is better: the share of diverged seeds, then `key`, then the validation loss."""

    def badness(key: str) -> float:
        mean = setting.mean(key)
        if mean is None or math.isnan(mean):
            return math.inf
        return -mean if key == "valid_accuracy" else mean

    # Rounded, or the order of a sum would settle a tie in accuracy.
    score = round(badness(key), 9) if key == "valid_accuracy" else badness(key)
    return setting.diverged / len(setting.runs), score, badness("valid_loss")


def spelled(key: str) -> str:
    """A key such as "valid_loss" in words."""
    split, _, measure = key.rpartition("_")
    words = {"train": "training", "valid": "validation", "mini_batch": "mini-batch"}
    return f"{words.get(split, split)} {measure}"


def _on_seeds(setting: Setting, seeds: set[int | None]) -> Setting:
    return Setting(tuple(run for run in setting.runs if run.seed in seeds)) if seeds else setting


def _caveats(best: Setting, candidates: list[Setting], shared_seeds: int, key: str) -> list[str]:
    caveats = []
    if 0 < shared_seeds < max(len(setting.runs) for setting in candidates):
        caveats.append(f"chosen on the {counted(shared_seeds, 'seed')} that all settings share")
    rates = {rate for setting in candidates if (rate := setting.learning_rate)}
    if len(rates) > 2 and best.learning_rate in (min(rates), max(rates)):
        end = "smallest" if best.learning_rate == min(rates) else "largest"
        caveats.append(f"the best learning rate is the {end} that was tried")
    if key == "valid_loss" and len({str(s.hyperparameters.get("l2_reg")) for s in candidates}) > 1:
        caveats.append("the losses include the L2 penalty, which favours a small l2_reg")
    return [f"{best.name}: {caveat}." for caveat in caveats]
