"""The seven tasks: how each breaks a run, and how to tell from a new run that it is repaired."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from random import Random
from typing import Any

from cockpit.drills.recipe import HEALTHY_LOOP, Config, Recipe, Statement
from cockpit.drills.repair import (
    generalises_no_better,
    learns_too_little,
    signs_of_faults,
    stopped_learning,
)
from cockpit.drills.training import TrainingHistory


@dataclass(frozen=True)
class Task:
    """One kind of fault.

    Attributes:
        draw: From a seed and a generator, the broken recipe and a sentence on what is wrong.
        falls_short: From the broken run and a new one, why that is not better enough.
    """

    difficulty: str
    diagnosis: str
    draw: Callable[[int, Random], tuple[Recipe, str]]
    falls_short: Callable[[TrainingHistory, TrainingHistory], Iterator[str]] = learns_too_little

    def broken(self, seed: int) -> tuple[Recipe, str]:
        return self.draw(seed, Random(f"{self.diagnosis} {seed}"))

    def objection(self, broken: TrainingHistory, new: TrainingHistory) -> str | None:
        """The first reason why the new run is not repaired. None if it is."""
        return next(chain(signs_of_faults(new), self.falls_short(broken, new)), None)

    def accepts(self, diagnosis: str | None, broken: TrainingHistory) -> bool:
        """A bug in the code that leaves BatchNorm in eval mode has two true names."""
        is_also_true = diagnosis == "batchnorm_eval_mode" and broken.in_eval_mode > 0
        return diagnosis == self.diagnosis or is_also_true


def _between(random: Random, low: float, high: float) -> float:
    """Log-uniform, with two digits, as a person would write it."""
    return float(f"{math.exp(random.uniform(math.log(low), math.log(high))):.2g}")


def _config(random: Random, **settings: Any) -> Config:
    """What a task leaves open varies too, within what trains well."""
    usual = {
        "hidden_dim": random.choice((40, 48, 64)),
        "learning_rate": _between(random, 0.015, 0.03),
    }
    return Config(**{**usual, **settings})


def _exploding(seed: int, random: Random) -> tuple[Recipe, str]:
    rate = _between(random, 5, 9)
    config = _config(random, learning_rate=rate, activation="leaky_relu", num_layers=1)
    return Recipe(seed, config), (
        f"At a learning rate of {rate:g} each step overshot, which made the next gradient larger. "
        "A rate near 0.02 trains well."
    )


def _vanishing(seed: int, random: Random) -> tuple[Recipe, str]:
    depth = random.randint(7, 9)
    config = _config(random, num_layers=depth, activation="sigmoid", learning_rate=0.01)
    return Recipe(seed, config), (
        f"Each of {depth} sigmoid layers shrank the gradient about fourfold, so the first ones "
        "never learned. An activation such as relu lets it through."
    )


def _leakage(seed: int, random: Random) -> tuple[Recipe, str]:
    share = _between(random, 0.6, 0.95)
    return Recipe(seed, _config(random), leaked_share=share), (
        f"{share:.0%} of the validation examples were also trained on, so the accuracy flattered "
        "the model. The patched loader gives a lower number, and a true one."
    )


def _overfitting(seed: int, random: Random) -> tuple[Recipe, str]:
    noise = _between(random, 0.38, 0.45)
    config = _config(
        random, num_layers=3, hidden_dim=160, learning_rate=0.005, scheduler_step_size=15
    )
    return Recipe(seed, config, optimizer="adam", label_noise=noise), (
        f"A wide network memorised a small training set, in which {noise:.0%} of the labels are "
        "wrong. Weight decay, dropout or early stopping holds it back."
    )


def _from_checkpoint(seed: int, random: Random) -> Recipe:
    config = _config(random, batch_norm=True, dropout=0.1)
    return Recipe(seed, config, stale_variance=_between(random, 60, 120))


def _frozen_norm(seed: int, random: Random) -> tuple[Recipe, str]:
    return replace(_from_checkpoint(seed, random), norm_frozen=True), (
        "The script was right, but the model kept BatchNorm in eval mode even after model.train(), "
        "so it normalised with the statistics of other data. fix_model_mode releases it."
    )


def _code_bug(seed: int, random: Random) -> tuple[Recipe, str]:
    recipe, swapped = _from_checkpoint(seed, random), HEALTHY_LOOP.swapped
    plain = Recipe(seed, _config(random, dropout=0.1, learning_rate=_between(random, 0.03, 0.05)))
    bugs = [
        (
            replace(recipe, loop=swapped(Statement.TRAIN, Statement.EVAL)),
            "The loop called model.eval() where model.train() belongs, so BatchNorm normalised "
            "with the statistics of other data.",
        ),
        (
            replace(plain, loop=swapped(Statement.LOSS, Statement.DETACHED_LOSS)),
            "The loss was detached from the model, so no weight got a gradient, not even a small "
            "one. requires_grad_() only hid the error.",
        ),
        (
            replace(plain, inplace_dropout=True),
            "Dropout overwrote in place the output that ReLU's backward pass needs. Every backward "
            "pass raised, and the loop suppressed the error.",
        ),
        (
            replace(plain, loop=swapped(Statement.ZERO_GRAD)),
            "The loop never called optimizer.zero_grad(), so each step took the sum of all "
            "gradients so far.",
        ),
    ]
    # In turn, so that any four seeds in a row meet all four.
    return bugs[seed % len(bugs)]


def _collapsing_rate(seed: int, random: Random) -> tuple[Recipe, str]:
    gamma = _between(random, 0.01, 0.05)
    config = _config(random, learning_rate=0.01, scheduler_step_size=1, scheduler_gamma=gamma)
    return Recipe(seed, config), (
        f"The scheduler multiplied the learning rate by {gamma:g} after every epoch, so learning "
        "ended with the first. Raise scheduler_gamma or scheduler_step_size."
    )


TASKS = {
    "task_001": Task("easy", "lr_too_high", _exploding),
    "task_002": Task("easy", "vanishing_gradients", _vanishing),
    "task_003": Task("medium", "data_leakage", _leakage, stopped_learning),
    "task_004": Task("medium", "overfitting", _overfitting, generalises_no_better),
    "task_005": Task("hard", "batchnorm_eval_mode", _frozen_norm),
    "task_006": Task("hard", "code_bug", _code_bug),
    "task_007": Task("hard", "scheduler_misconfigured", _collapsing_rate),
}
# Sorted, since the order of the tasks would tell which is which.
DIAGNOSES = sorted(task.diagnosis for task in TASKS.values())
