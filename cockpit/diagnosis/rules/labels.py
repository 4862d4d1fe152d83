"""What the labels teach: how they line up, which of them count, and how much."""

from typing import Any

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.progress import PLATEAU, held_out_losses, mean_fits, progress
from cockpit.diagnosis.rules.flow import experiments
from cockpit.diagnosis.rules.wording import Dated, finding
from cockpit.diagnosis.run import Run, median
from cockpit.text import listed

_PADDING_COUNTED, _UNEVEN = 0.15, 1.3


def _tokens(run: Run) -> tuple[int, dict[str, Any]] | None:
    """The sums so far, once they cover a few batches, with the step of the first."""
    seen = run.seen("tokens")
    return (seen[0][0], seen[-1][1]) if len(seen) >= 3 else None


def labels_misaligned(run: Run) -> Finding | None:
    if (found := _misalignment(run)) is None:
        return None
    step, message, fix = found
    return finding("labels_misaligned", "error", step, "labels", message, fix)


def _misalignment(run: Run) -> tuple[int, str, str | None] | None:
    permute = "Swap axes with permute or transpose, and flatten logits and labels in one order."
    if (first := run.usually("reshaped")) is not None:
        layer, loss = (tuple(first[1][key]) for key in ("layer", "loss"))
        message = (
            f"The last layer's output of shape {layer} reaches the loss as {loss} through a view "
            "or reshape, which scrambles classes and positions where a permute would move them."
        )
        return first[0], message, permute
    if (tokens := _tokens(run)) is not None and tokens[1]["scrambled"]:
        message = (
            "The labels are flattened in another order than the logits, one by time and the other "
            "by batch, so each position is scored against another one's label."
        )
        return tokens[0], message, permute
    for step, seen in experiments(run, "sight"):
        offset, ahead = seen["offset"], seen["ahead"]
        if offset - ahead > 1 and ahead >= 0 and seen["tokens"] and not run.seen("loss_functions"):
            message = (
                f"The labels are shifted twice: each position is scored against the token {offset} "
                "places on, so the model learns to skip a token."
            )
            return step, message, None
        if offset <= 0 and ahead == 0 and seen["context"]:
            how = "not shifted" if offset == 0 else "shifted the wrong way"
            message = (
                f"The labels are {how}: each position of this causal model is scored against a "
                "token that it was given, so it learns to copy its input."
            )
            return step, message, None
    return None


def labels_ignored(run: Run) -> Finding | None:
    found = _none_count(run) or _one_row_counts(run) or _unseen_tokens(run) or _ignored_class(run)
    if found is None:
        return None
    severity, step, message, fix = found
    return finding("labels_ignored", severity, step, "labels", message, fix)


_Ignored = tuple[str, int, str, str | None]


def _none_count(run: Run) -> _Ignored | None:
    for step, seen in run.seen("non_finite"):
        if seen.get("no_labels"):
            message = "Every label of the batch is ignored, so the mean loss divides zero by zero."
            return "error", step, message, None
    empty = [step for step, seen in run.seen("ignored") if not seen["counted"]]
    if len(empty) >= max(3, len(run.seen("inputs")) / 2):
        message = f"Every label is ignored in {len(empty)} of the inspected batches."
        return "error", empty[0], message, None
    return None


def _one_row_counts(run: Run) -> _Ignored | None:
    rows = {step: inputs["rows"] or 0 for step, inputs in run.seen("inputs")}
    steps = [
        step for step, count in run.seen("rows_scored") if count == 1 and rows.get(step, 0) >= 8
    ]
    if len(steps) < 6 or len(steps) < len(run.seen("rows_scored")) or run.seen("ignored"):
        return None
    message = f"The loss ignores all but one of the {rows[steps[0]]} examples of each batch."
    return (
        "warning",
        steps[0],
        message,
        "Check the index into the output, and add up the loop's losses with +=.",
    )


def _unseen_tokens(run: Run) -> _Ignored | None:
    if (tokens := _tokens(run)) is None:
        return None
    step, seen = tokens
    rows, empty, unseen = seen["rows"], seen["empty_rows"], seen["unseen"]
    if rows >= 16 and empty >= 0.3 * rows:
        message = f"In {empty} of {rows} sequences every label is ignored, so they teach nothing."
        return "warning", step, message, None
    if rows >= 16 and seen["cut_rows"] >= 0.9 * (rows - empty):
        message = (
            f"In {seen['cut_rows']} of {rows} sequences the loss counts the beginning and ignores "
            "the real tokens after it, as if it scored the prompt and masked the answer."
        )
        return "warning", step, message, "Mask the prompt and the padding, and keep the answer."
    if unseen is None:
        return None
    message = (
        f"Token {unseen['token']} follows a label {unseen['times']} times, and the loss ignores it "
        "each time, so the model never learns to predict it."
    )
    if unseen["ends"]:
        message += " It is the end-of-sequence (EOS) token, masked as padding: texts will not stop."
    fix = "Mask the labels by position, from the attention mask, or give padding an id of its own."
    return "warning", step, message, fix


def _ignored_class(run: Run) -> _Ignored | None:
    seen = [pair for pair in run.seen("ignored") if pair[1]["index"] is not None]
    if len(seen) < 3:
        return None
    rows = {step: inputs["rows"] for step, inputs in run.seen("inputs")}
    examples = [s for step, s in seen if s["count"] + s["counted"] == rows.get(step)]
    ignored, kept = (sum(s[key] for s in examples) for key in ("count", "counted"))
    if (tokens := _tokens(run)) is not None:
        ignored, kept = tokens[1]["untagged"], tokens[1]["counted"]
    if ignored < 8 or ignored < 0.05 * (ignored + kept):
        return None
    index, share = seen[0][1]["index"], ignored / (ignored + kept)
    message = (
        f"ignore_index={index} is also a real class: the loss ignores {share:.0%} "
        "of the labels that are not padding, so the model never learns that class."
    )
    return "warning", seen[0][0], message, "Mark what is to be ignored with -100, the default."


def padding_in_loss(run: Run) -> Finding | None:
    if (tokens := _tokens(run)) is None:
        return None
    step, seen = tokens
    if not seen["padding"] >= _PADDING_COUNTED * seen["counted"] > 0:
        return None
    share = seen["padding"] / seen["counted"]
    token = "" if seen["pad"] is None else f" (pad token {seen['pad']})"
    message = (
        f"{share:.0%} of the positions that the loss counts are padding{token}, which is trivial "
        "to predict. The loss looks better than the model is."
    )
    evidence = {"share": Dated(share, dict(run.seen("tokens"))), "pad": seen["pad"]}
    return finding("padding_in_loss", "warning", step, "labels", message, **evidence)


def is_unrelated(seen: dict[str, Any]) -> bool:
    likeness, error = seen["likeness"], seen["error"]
    return likeness is not None and error is not None and likeness < 2.5 * error < 0.15


def labels_unrelated(run: Run) -> Finding | None:
    state, relations = progress(run), run.before_nan("relation")
    if state.span < PLATEAU or not relations or not is_unrelated(seen := relations[-1][1]):
        return None
    # Neighbours say nothing of some tasks, so the model must have found nothing either.
    held_out, fits = held_out_losses(run).values, mean_fits(run)[-8:]
    baseline = median([fit["baseline"] for _, fit in fits])
    if len(held_out) >= 2:
        # What the model makes of noise moves that loss by a few percent either way.
        has_failed = held_out.min() >= 0.93 * baseline and state.to_baseline < 1.05
    else:
        has_failed = 0.9 <= state.to_baseline <= 1.1 and seen["is_whole_input"]
    if not has_failed:
        return None
    message = (
        f"Inputs and labels look unrelated, as if shuffled apart. Among {seen['rows']} training "
        "examples, similar inputs share a label no more often than any two do, and the "
        f"{'held-out' if len(held_out) >= 2 else 'training'} loss is that of a constant guess."
    )
    evidence = {key: Dated(seen[key], [relations[-1][0]]) for key in ("likeness", "error", "rows")}
    return finding(
        "labels_unrelated", "warning", run.losses.steps[0], "labels", message, **evidence
    )


def unevenness(seen: dict[str, Any]) -> float:
    """The most that one element weighs in a micro-batch, over the least."""
    each = [w / n for w, n in zip(seen["weights"], seen["rows"], strict=False) if n and w > 0]
    return max(each) / min(each) if each else 1.0


def uneven_accumulation(run: Run) -> Finding | None:
    steps = run.before_nan("micro_batches")
    # Other weights than equal ones were chosen by somebody.
    means = [
        (s, seen)
        for s, seen in steps
        if 0 < max(seen["weights"], default=0) <= 1.02 * min(seen["weights"])
    ]
    if len(means) < max(3, 0.8 * len(steps)):
        return None
    ratio, (step, first) = median([unevenness(seen) for _, seen in means]), means[0]
    # Two passes, of which one has a fixed size, are two tasks: labelled and unlabelled examples.
    sizes = zip(*(seen["rows"] for _, seen in means), strict=False)
    is_split = len(first["rows"]) > 2 or all(len(set(each)) > 1 for each in sizes)
    if ratio >= _UNEVEN and is_split:
        step, worst = max(means, key=lambda pair: unevenness(pair[1]))
        message = (
            "Under gradient accumulation each micro-batch takes its own mean, though they count "
            f"{listed(map(str, worst['rows']), 6)} tokens or examples. One typically weighs up to "
            f"{ratio:.1f} times as much as another."
        )
        return finding(
            "uneven_accumulation", "warning", step, "loss", message, ratio=Dated(ratio, dict(means))
        )
    count, total = len(first["rows"]), sum(first["weights"])
    # An inspection may begin in the middle of a window, and then sees fewer.
    is_twice = all(
        len(s["rows"]) == count and abs(sum(s["weights"]) * count - 1) < 0.02 for _, s in means
    )
    if first["kind"] == "classes" and is_twice:
        message = (
            f"Under gradient accumulation the loss is divided twice by the {count} micro-batches, "
            f"so the gradient is {count} times too small."
        )
        fix = "Divide once. Accelerate, Lightning and the Trainer do it themselves."
        return finding("uneven_accumulation", "warning", step, "loss", message, fix, total=total)
    return None
