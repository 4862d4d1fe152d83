"""Information that flows where it may not, or does not flow where it should."""

from typing import Any

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.progress import progress
from cockpit.diagnosis.rules.wording import finding
from cockpit.diagnosis.run import Run
from cockpit.text import counted, listed

# Of the difference between the outputs of two examples.
_PADDING_MATTERS = 0.05
_EXACT, _NEARLY_EXACT = 0.9995, 0.98


def experiments(run: Run, name: str) -> list[tuple[int, Any]]:
    """What one kind of them has seen."""
    return [(step, seen[name]) for step, seen in run.seen("flow") if seen.get(name) is not None]


def neighbours_finding(step: int, seen: dict[str, Any]) -> Finding:
    message = (
        f"Examples mix across the batch: in eval mode, changing the others of a batch of "
        f"{seen['rows']} moves the output of {seen['moved']} of the {seen['kept']} that stayed."
    )
    evidence = {"rows": seen["rows"], "moved": seen["moved"]}
    return finding("samples_mix", "error", step, seen["where"], message, **evidence)


def samples_mix(run: Run) -> Finding | None:
    for step, seen in experiments(run, "neighbours"):
        if seen["moved"]:
            return neighbours_finding(step, seen)
    for step, mixes in experiments(run, "documents"):
        if mixes:
            message = (
                "Packed examples attend to each other: positions start again within a row, but "
                "changing its first document moves the outputs of the later ones."
            )
            fix = "Use a block-diagonal mask, or an attention kernel that reads the boundaries."
            return finding("samples_mix", "warning", step, None, message, fix)
    for step, change in experiments(run, "place"):
        if change > 0:
            message = (
                "An example's output depends on its place in the batch: two copies of one differ "
                f"by {change:.0%} of what two examples do."
            )
            fix = (
                "Index positional encodings, masks and states by the axis of time, not by that of "
                "the batch. Check batch_first."
            )
            return finding("samples_mix", "error", step, None, message, fix, change=change)
    return None


def padding_leaks(run: Run) -> Finding | None:
    leaks = [pair for pair in experiments(run, "padding") if pair[1]["change"] > _PADDING_MATTERS]
    if not leaks:
        return None
    step, seen = max(leaks, key=lambda pair: pair[1]["change"])
    message = (
        f"An example's output depends on its padding: cutting off {seen['cut']} padded positions "
        f"of {seen['length']} changes it by {seen['change']:.0%} of what two examples differ by."
    )
    if seen["told"]:
        message += " The model is given a mask or the lengths, so those are not applied throughout."
    # A small model can learn to live with padding that is always as long.
    lengths = {inputs.get("length") for _, inputs in run.seen("inputs")}
    state = progress(run)
    is_stalled = state.span >= 100 and state.is_stalled(0.8)
    matters = seen["told"] or seen["attends"] or len(lengths) > 1 or is_stalled
    severity = "warning" if matters else "info"
    return finding("padding_leaks", severity, step, None, message, change=seen["change"])


def input_ignored(run: Run) -> Finding | None:
    for step, unused in experiments(run, "unused")[-1:]:
        if unused:
            message = (
                f"The model ignores {listed(unused)}: swapping its rows between the examples "
                "changes no output by a single bit."
            )
            return finding(
                "input_ignored",
                "warning",
                step,
                unused[0],
                message,
                "Pass it on to the layers that need it.",
            )
    rounds = experiments(run, "distinct")
    # A model that has learned may well give many inputs one answer, so the first round counts too.
    if not rounds or not all(8 <= s["inputs"] >= 2 * s["outputs"] for _, s in rounds):
        return None
    if (state := progress(run)).span < 50 or not state.is_stalled(0.5):
        return None
    step, seen = rounds[0]
    message = (
        f"The output does not depend on the input, for many examples: {seen['inputs']} different "
        f"ones get {counted(seen['outputs'], 'different output')}, bit for bit the same."
    )
    return finding("input_ignored", "warning", step, None, message, **seen)


def order_ignored(run: Run) -> Finding | None:
    rounds = experiments(run, "order")
    if (
        not rounds
        or any(matters for _, matters in rounds)
        or (len(rounds) < 2 and progress(run).span < 50)
    ):
        return None
    message = (
        "The model's attention cannot tell positions apart: it gives the same output for a "
        "sequence in reverse, though the order of the data is not random."
    )
    return finding("order_ignored", "warning", rounds[0][0], None, message)


def future_leakage(run: Run) -> Finding | None:
    for step, seen in experiments(run, "sight"):
        if 1 <= seen["offset"] <= seen["ahead"] and not seen["bottleneck"]:
            message = (
                "The model is not causal: a position can read its own label off the future of its "
                "input. Changing later tokens moves the prediction "
                f"{counted(seen['ahead'], 'position')} before them."
            )
            return finding(
                "future_leakage", "error", step, seen["where"], message, ahead=seen["ahead"]
            )
    return None


def target_leakage(run: Run) -> Finding | None:
    return _unmasked_tokens(run) or _telling_column(run)


def _unmasked_tokens(run: Run) -> Finding | None:
    """A bidirectional model is scored on some tokens, which it is meant not to see."""
    for step, seen in experiments(run, "sight"):
        tokens = [totals for _, totals in run.seen("tokens")][-1:]
        is_selective = bool(tokens) and tokens[0]["counted"] < 0.5 * tokens[0]["real"]
        if seen["offset"] == 0 and seen["ahead"] > 0 and is_selective and not seen["bottleneck"]:
            message = (
                "The tokens that the loss scores are not masked in the input, so the model can "
                "copy each label from its own position."
            )
            fix = "Replace those tokens with the mask token, and copy the labels before that."
            return finding("target_leakage", "error", step, "input", message, fix)
    return None


def _telling_column(run: Run) -> Finding | None:
    for step, seen in run.seen("relation")[-1:]:
        best = seen["best"]
        # The last value of a series does foretell the next.
        if best and best["explained"] >= (_EXACT if best["is_series"] else _NEARLY_EXACT):
            where = "input" if best["column"] is None else f"input column {best['column']}"
            message = (
                "The target leaks into the input: one feature alone explains "
                f"{best['explained']:.1%} of it, over {seen['rows']} examples."
            )
            evidence = {"explained": best["explained"], "rows": seen["rows"]}
            return finding("target_leakage", "warning", step, where, message, **evidence)
    return None
