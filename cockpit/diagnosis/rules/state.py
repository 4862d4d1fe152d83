"""What must carry over from step to step: the weights, the gradient and the optimizer's state."""

import math
from typing import Any

import numpy as np

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.progress import progress, update_ratios
from cockpit.diagnosis.rules.wording import Dated, finding
from cockpit.diagnosis.run import Run, median
from cockpit.text import listed


def _setback(run: Run, step: int) -> tuple[float, float] | None:
    """The typical loss before and from a step on, if a good part of the progress is lost there."""
    before, after = run.losses.between(step - 12, step - 1), run.losses.between(step, step + 3)
    if min(len(before), len(after)) < 3:
        return None
    then, now = median(before), median(after)
    noise, gained = 1.5 * median(abs(before - then)), progress(run).start - then
    is_lost = now - then > max(2.5 * noise, 0.15 * gained) and gained > 0
    return (then, now) if is_lost else None


def new_starts(run: Run) -> list[int]:
    """With other weights and a fresh optimizer, another fold, client or round begins."""
    resumes, resets = dict(run.seen("resumed")), dict(run.seen("optimizer_reset"))
    return [
        step
        for step, seen in run.seen("overwritten")
        if step not in resumes and (step in resets or seen.get("new_optimizer"))
    ]


def weights_overwritten(run: Run) -> Finding | None:
    resumes, starts = dict(run.seen("resumed")), new_starts(run)
    jumps = [] if run.seen("averaged") else run.before_nan("overwritten")
    jumps = [(step, seen) for step, seen in jumps if step not in starts]
    jumps += [(step, seen) for step in resumes if (seen := _lost_at_a_resume(run, step))]
    returns = [pair for pair in jumps if pair[1]["back_to"] is not None]
    is_stuck = len(returns) >= 3 and progress(run).is_stalled(0.9)
    for step, seen in jumps:
        if (setback := _setback(run, step)) is None and not is_stuck:
            continue
        message = "The weights are overwritten outside the optimizer"
        message += f", by {seen['share']:.0%} of their size"
        if seen["back_to"] is not None:
            message += f", and reset to those of step {seen['back_to']}"
        if setback is not None:
            message += f". The loss goes back from {setback[0]:.3g} to {setback[1]:.3g}"
        message += "."
        fix = None
        if step in resumes:
            fix = (
                "Load the model's state_dict() on resuming, and read what strict=False leaves out."
            )
            message += " The run resumed there, and they were not restored from the checkpoint."
        elif len(jumps) > 1:
            message += f" They jump at steps {listed(str(at) for at, _ in jumps)}."
        evidence = {"share": seen["share"], "back_to": seen["back_to"], "keys": ["mini_batch_loss"]}
        return finding(
            "weights_overwritten", "warning", step, seen["tensor"], message, fix, **evidence
        )
    return None


def _lost_at_a_resume(run: Run, step: int) -> dict[str, Any] | None:
    """Another process has only the norms to go by, which a new model's are near again."""
    norms = run.by_tensor("weight_norms")
    before, after = [n for n in norms if n.step < step], [n for n in norms if n.step >= step]
    if len(before) < 2 or not after or before[0].table["names"] != after[0].table["names"]:
        return None
    if len(before[-1].values) != len(after[0].values):
        return None
    first, last, now = before[0].values, before[-1].values, after[0].values
    jump, grown = np.linalg.norm(now - last), np.linalg.norm(last - first)
    if not (jump > 0.5 * grown and np.linalg.norm(now - first) < jump):
        return None
    return {"tensor": None, "share": float(jump / np.linalg.norm(last)), "back_to": None}


def optimizer_reset(run: Run) -> Finding | None:
    jumps, resumes = dict(run.seen("overwritten")), dict(run.seen("resumed"))
    resets = [(step, seen) for step, seen in run.seen("optimizer_reset") if step not in jumps]
    for step, seen in resets:
        kinds = [known["kind"] for at, known in run.seen("optimizer") if at < step]
        is_new_stage = any(at == step for at, _ in _changes_of_tensors(run))
        if step in resumes and seen["kind"] in kinds and not is_new_stage:
            message = (
                f"The run resumed without the state of its optimizer, so {seen['kind']} starts "
                "again with no moments."
            )
            fix = "Save optimizer.state_dict() in the checkpoint, and load it after the weights."
            return finding("optimizer_reset", "warning", step, None, message, fix)
    if len(resets) < 3 or run.seen("averaged"):
        return None
    step, seen = resets[0]
    how = "is made anew" if seen["is_new"] else "has its state cleared"
    message = (
        f"The optimizer {how} at steps {listed(str(at) for at, _ in resets)}, so {seen['kind']} "
        "loses its moments each time."
    )
    return finding("optimizer_reset", "warning", step, None, message)


def _changes_of_tensors(run: Run) -> list[tuple[int, Any]]:
    tables = run.seen("tensors")
    pairs = zip(tables, tables[1:], strict=False)  # noqa: RUF007
    return [now for then, now in pairs if then[1] != now[1]]


def gradient_altered(run: Run) -> Finding | None:
    applied = run.before_nan("applied")[:24]
    if len(applied) < 3:
        return None
    scales = dict(run.seen("loss_scale"))
    sizes = {
        i.step: math.sqrt(np.nansum(i.values**2))
        for i in run.by_tensor("gradient_norms", slice(60))
    }
    factor, cosine = (median([seen[key] for _, seen in applied]) for key in ("factor", "cosine"))
    scale = median([scales.get(step, 1) for step, _ in applied])
    norm = median([seen["factor"] * sizes.get(step, math.nan) for step, seen in applied])
    unscalings = [seen["factor"] * scales.get(step, 1) for step, seen in applied]
    lead = f"The optimizer applies {factor:.2g} times the gradient that was computed"
    if scale >= 8 and abs(factor / scale - 1) < 0.1:
        message = f"{lead}: it still carries the loss scale, and is never unscaled."
        fix = "Call scaler.step(optimizer) and scaler.update(), not optimizer.step()."
    elif scale >= 64 and all(abs(each - 1) < 0.01 for each in unscalings):
        message = f"{lead}: it is unscaled twice, by the loss scale of {scale:.0f}."
        fix = "Leave the unscaling to the scaler."
    elif scale >= 64 and factor < 0.05 and norm < 0.02:
        message = (
            f"{lead}, with a norm of {norm:.2g}: it is clipped while it still carries the loss "
            f"scale of {scale:.0f}, and unscaled after that."
        )
        fix = "Call scaler.unscale_(optimizer) before clipping."
    elif factor < 1e-3 and norm < 1e-3:
        message, fix = f"{lead}: it is clipped or scaled down to a norm of {norm:.2g}.", None
    elif cosine < -0.99 and progress(run).span >= 20 and progress(run).remaining > 1.05:
        message, fix = (
            "The optimizer applies the opposite of the gradient, and the loss rises.",
            None,
        )
    else:
        return None
    evidence = {"factor": Dated(factor, dict(applied)), "loss_scale": scale if scale > 1 else None}
    return finding("gradient_altered", "error", applied[0][0], None, message, fix, **evidence)


def clipping_misplaced(run: Run) -> Finding | None:
    # A bound that nothing reaches serves to read the norm.
    seen = [pair for pair in run.before_nan("clipping") if pair[1]["max_norm"] < 1e3]
    if len(seen) < 3 or any(clipping["in_time"] for _, clipping in seen):
        return None
    # After one optimizer's step is before the next one's.
    if any((update["optimizer_steps"] or 0) > 1 for _, update in run.seen("update")):
        return None
    step, max_norm = seen[0][0], seen[0][1]["max_norm"]
    message = (
        f"Gradient clipping has no effect: the gradient is clipped to {max_norm:g} after the "
        "optimizer's step, or before the backward pass."
    )
    return finding("clipping_misplaced", "warning", step, None, message, max_norm=max_norm)


def optimizer_precision(run: Run) -> Finding | None:
    for step, seen in run.seen("optimizer"):
        kind, dtype, lost = seen["kind"], seen["dtype"], seen["lost"]
        is_huge = any(ratio >= 0.25 for ratio in update_ratios(run, slice(8)).values())
        if "eps" in lost and (run.first_nan <= step + 50 or is_huge):
            message = (
                f"{kind}'s epsilon of {lost['eps']:g} underflows in {dtype}, as do the squared "
                "gradients beside it, so the update divides by next to nothing."
            )
            evidence = {"eps": lost["eps"], "dtype": dtype}
            return finding("optimizer_precision", "error", step, "eps", message, **evidence)
        if "beta2" in lost and (1 - lost["beta2"]) * progress(run).span >= 1:
            message = (
                f"{kind}'s beta2 of {lost['beta2']:g} is lost to rounding in {dtype}: its second "
                "moment never decays, so the steps shrink as the run goes on."
            )
            fix = "Keep the weights and the optimizer's state in float32, or lower beta2 to 0.99."
            evidence = {"beta2": lost["beta2"], "dtype": dtype}
            return finding(
                "optimizer_precision", "warning", step, "beta2", message, fix, **evidence
            )
    return None
