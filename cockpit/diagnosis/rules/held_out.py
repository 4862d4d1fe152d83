"""Held-out data: whether training has seen it, and whether it is fed as training data is."""

import math
from typing import Any

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.progress import held_out_losses, mean_fits, progress
from cockpit.diagnosis.rules.flow import experiments
from cockpit.diagnosis.rules.state import new_starts
from cockpit.diagnosis.rules.wording import Dated, finding
from cockpit.diagnosis.run import Run, median
from cockpit.diagnosis.thresholds import leaked_share
from cockpit.text import listed

PHASES = ("validation", "test")
_MOST_DRIFT = 5  # deviations
# Of the held-out rows.
_SHIFTED, _SHIFTED_IF_SHORT, _NEAR = 0.35, 0.6, 0.15


def _loss_covers_the_batch(run: Run) -> bool:
    """On a graph, every pass gets all nodes, and a mask in the loss makes the split."""
    fits, inputs = run.seen("fit"), run.seen("inputs")
    return bool(fits and inputs) and fits[-1][1]["rows"] >= (inputs[-1][1]["rows"] or 0)


def in_first_fold(run: Run, key: str) -> list[tuple[int, Any]]:
    """The next fold rightly trains on what the first held out."""
    end = min(new_starts(run), default=math.inf)
    # What is written at that step may hold its batch already.
    return [pair for pair in run.seen(key) if pair[0] < end]


def data_leakage(run: Run) -> Finding | None:
    for phase in PHASES:
        seen = in_first_fold(run, f"overlap_{phase}")
        # A session that resumed without its state knows fewer training rows.
        fullest = sorted(seen, key=lambda pair: -pair[1]["training_rows"])[:1]
        overlap = fullest[0][1] if fullest else None
        if overlap is None or (overlap["one_batch"] and not _loss_covers_the_batch(run)):
            continue
        if not (share := leaked_share(overlap)):
            if not overlap["one_batch"] and (found := _inexact_copies(run, phase)):
                return found
            continue
        step = next(step for step, record in seen if leaked_share(record))
        shared, distinct = overlap["shared"], overlap["distinct"]
        message = f"{shared} of {distinct} {phase} examples were in training batches too."
        if share > shared / distinct + 0.1:
            message += f" That is in a sample of the training set: about {share:.0%} may be."
        counts = {"shared": shared, "examples": distinct, "share": shared / distinct}
        dated = {name: Dated(value, dict(fullest)) for name, value in counts.items()}
        return finding("data_leakage", "error", step, phase, message, **dated)
    return None


def _inexact_copies(run: Run, phase: str) -> Finding | None:
    for step, seen in in_first_fold(run, f"resemblance_{phase}"):
        if seen["rows"] < 16:
            continue
        # Up to 40% of a text's rows hold 16 characters that open another, and 16% hold 24.
        is_short = 16 <= (seen.get("window") or 0) < 24
        if (share := seen.get("shifted", 0)) >= (_SHIFTED_IF_SHORT if is_short else _SHIFTED):
            message = (
                f"The {phase} sequences overlap the training data at another offset: {share:.0%} "
                f"of them hold the first {seen.get('window')} steps of a training sequence."
            )
            fix = "Split the documents or the series first, and cut each part into windows after."
            return finding("data_leakage", "error", step, phase, message, fix, share=share)
        if (share := seen.get("near", 0)) >= _NEAR:
            message = (
                f"{share:.0%} of the {phase} examples have a near duplicate in the training data, "
                "far closer than any other example, as if they were augmented before the split."
            )
            return finding("data_leakage", "warning", step, phase, message, share=share)
    return None


def evaluation_mismatch(run: Run) -> Finding | None:
    for phase in PHASES:
        for step, seen in run.seen(f"resemblance_{phase}")[-1:]:
            found = (
                _other_loss(run, seen) or _other_inputs(run, seen, phase) or _other_classes(seen)
            )
            if found is not None:
                first = run.seen(f"resemblance_{phase}")[0][0]
                message, fix = found
                return finding(
                    "evaluation_mismatch", "warning", min(step, first), phase, message, fix
                )
    return _other_function(run)


def _other_function(run: Run) -> Finding | None:
    """Slow running statistics catch up in time, so the last held-out loss must still show it."""
    values, state = held_out_losses(run).values, progress(run)
    for step, gap in experiments(run, "modes")[-1:]:
        if (
            gap > 0.8
            and len(values) >= 3
            and _is_scored_worse(run)
            and values[-1] > 1.5 * state.late > 0
            and not state.is_stalled(0.8)
        ):
            message = (
                "In eval mode the model computes something else than in training: on one training "
                f"batch the outputs differ by {gap:.0%} of what two examples do."
            )
            fix = (
                "Check BatchNorm's running statistics, whose momentum weighs the new batch in "
                "PyTorch, the scaling of dropout, and each branch on self.training."
            )
            return finding("evaluation_mismatch", "warning", step, None, message, fix, gap=gap)
    return None


def _other_loss(run: Run, seen: dict[str, Any]) -> tuple[str, str] | None:
    fix = "Compute the loss of training and of evaluation with one function."
    ours, theirs = next((t for _, t in run.seen("tokens")[-1:]), None), seen.get("tokens")
    if seen.get("probabilities") and not run.seen("probabilities_as_logits"):
        return "Evaluation applies a softmax before the cross-entropy, and training does not.", fix
    if seen["lacks"] and (masks := [name for name in seen["lacks"] if "mask" in name]):
        message = f"Training gives the model {listed(masks)}, and evaluation does not."
        if ours is not None and ours["pad"] is not None:
            return message, "Pass the same arguments in both."
    if ours is None or theirs is None:
        return None
    if ours["source"] == theirs["source"] and ours["offset"] == 1 != theirs["offset"]:
        message = (
            "Evaluation shifts the labels otherwise than training: it scores each position against "
            f"the token {theirs['offset']} places on, and training against the next."
        )
        return message, fix
    shares = [totals["padding"] / max(totals["counted"], 1) for totals in (ours, theirs)]
    if shares[0] < 0.02 and shares[1] >= 0.15:
        message = (
            f"{shares[1]:.0%} of the positions that evaluation counts are padding, which the loss "
            "of training ignores."
        )
        return message, fix
    return None


def _is_scored_worse(run: Run) -> bool | None:
    """Whether the held-out loss has been well above the training loss at every evaluation."""
    steps, values = held_out_losses(run)
    fits = mean_fits(run)
    if not len(values) or not fits:
        return None
    # The losses of the steps may be sums, or have further terms.
    logged = dict(zip(*run.losses, strict=True))
    unit = median([fit["loss"] / logged[step] for step, fit in fits if logged.get(step)])
    training = [unit * median(run.losses.between(0.85 * step - 3, step)) for step in steps]
    ratios = [value / loss for value, loss in zip(values, training, strict=True) if loss > 0]
    return median(ratios[:4]) > 1.25 if ratios else None


def _is_a_later_period(run: Run, seen: dict[str, Any], std: float) -> bool:
    """A series drifts to another level, while other preprocessing would change its steps too."""
    ours, theirs = seen.get("steps") or (math.inf, 0)
    return bool(run.seen("targets")) and ours < 0.7 * std and ours / 2.5 < theirs < 2.5 * ours


def _other_inputs(run: Run, seen: dict[str, Any], phase: str) -> tuple[str, str] | None:
    if not (moments := seen.get("moments")) or not moments["training"][1] > 0:
        return None
    (mean, std), (held_mean, held_std) = moments["training"], moments["held_out"]
    factor = max(held_std / std, std / held_std) if held_std > 0 else math.inf
    offset, is_worse = abs(held_mean - mean) / std, _is_scored_worse(run)
    if offset < _MOST_DRIFT and _is_a_later_period(run, seen, std):
        return None
    # Augmentation, noise and drift change the inputs too, but do no such harm.
    is_gross, is_clear = factor > 2.5 or offset > 1.5, factor > 1.5 or offset > 0.5
    if factor > 10 or (is_clear if is_worse else is_gross and is_worse is None):
        message = (
            f"The {phase} inputs are preprocessed otherwise, or come from another distribution: "
            f"their mean is {held_mean:.3g} and their deviation {held_std:.3g}, against {mean:.3g} "
            f"and {std:.3g} in training."
        )
        return message, "Normalise both with the same transform, and the training set's statistics."
    if is_worse and seen.get("column_shift", 0) > 0.5:
        message = (
            f"The {phase} inputs are preprocessed otherwise, or come from another distribution: "
            f"their features' means lie {seen['column_shift']:.1f} deviations from training's."
        )
        return message, "Check the order of channels, axes and columns, and how each is scaled."
    return None


def _other_classes(seen: dict[str, Any]) -> tuple[str, str] | None:
    likeness = seen.get("likeness")
    if not likeness or likeness["training"] < 0.25:
        return None
    if likeness["held_out"] + 2 * likeness["error"] > 0.5 * likeness["training"]:
        return None
    message = (
        "The held-out labels mismatch those of training: similar inputs share a label within the "
        f"training set (correlation {likeness['training']:.2f}), and hardly across the two sets "
        f"({likeness['held_out']:.2f})."
    )
    return message, "Use one mapping from classes to numbers, and keep labels with their inputs."
