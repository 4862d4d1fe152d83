"""One finding for all spikes of a run."""

from collections import Counter
from typing import Any

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.progress import growth_of_the_task, has_one_target, mean_fits, progress
from cockpit.diagnosis.rules.wording import Dated, finding
from cockpit.diagnosis.run import Run, median
from cockpit.text import counted, listed, number, one_line

# Beyond this many times the threshold, chance is no explanation however long the run.
_GRAVE = 2.0
_CAUSES = {"data": "the data", "optimizer": "the optimizer", "unknown": "an unknown cause"}
_FIXES = {
    "optimizer": "Look at what changed the update just before: the learning rate, or a reloaded "
    "optimizer state. If nothing did, add gradient clipping or lower Adam's beta2.",
    "unknown": "Replay the batch, and compare its loss with that of another at the same weights.",
}

Spike = tuple[int, dict[str, Any]]


def _rise(spike: Spike) -> float:
    return float(spike[1]["loss"] - spike[1]["usual_loss"])


def _is_a_fault(run: Run, step: int, spike: dict[str, Any]) -> bool:
    """Sound runs have spikes too: at a warm restart, a new task or new targets."""
    if spike.get("size", 0) < _GRAVE:
        return False
    if spike["cause"] == "optimizer":
        if any(0 <= step - at <= 1 for at, _ in run.seen("overwritten")):
            return False  # Another rule knows whether that was meant, as for a new fold.
        if "rate" in spike:
            return bool(spike["rate"] > _GRAVE * spike.get("highest_rate", 0))
        return bool(spike["loss"] > progress(run).start)
    rise = spike["loss"] - spike["usual_loss"]
    passes = median(run.losses.between(step + 1, step + 3)) - spike["usual_loss"] < rise / 2
    has_labels = bool(run.seen("labels"))
    return spike["cause"] == "data" and passes and (has_labels or rise > 3 * progress(run).start)


def _culprits(spike: dict[str, Any]) -> str:
    names = [one_line(name, 60) for name in spike.get("ids") or spike.get("rows") or ()]
    if not names:
        return ""
    kind = "example" if spike.get("ids") else "row"
    place = f" of rank {spike['rank']}" if spike.get("rank") else ""
    return f" Worst {kind}{'s' * (len(names) > 1)}{place}: {listed(names, 5)}."


def loss_spikes(run: Run) -> Finding | None:
    spikes = [spike for spike in run.spikes if spike[0] < run.first_nan]
    if not spikes:
        return None
    has_a_fixed_task = mean_fits(run) or run.seen("labels")
    is_judged = has_a_fixed_task and not has_one_target(run) and growth_of_the_task(run) == 1
    faults = [spike for spike in spikes if is_judged and _is_a_fault(run, *spike)]
    step, worst = max(spikes, key=_rise)
    causes = Counter(spike["cause"] for _, spike in spikes)
    by_cause = listed(f"{n} from {_CAUSES[cause]}" for cause, n in causes.most_common())
    steps = [at for at, _ in spikes]
    summary = f"{counted(len(spikes), 'spike')}, {by_cause}. The worst, at step {step}, is from"
    message = (
        f"{summary if len(spikes) > 1 else f'A spike at step {step} is from'} "
        f"{_CAUSES[worst['cause']]}: a loss of {number(worst['loss'])} where "
        f"{number(worst['usual_loss'])} was usual. {one_line(worst.get('why') or '')}"
    ) + _culprits(worst)
    case_step, case = (run.seen("spike_case") or [(step, {"file": None})])[-1]
    if case["file"]:
        message += f" The batch of step {case_step} is in {one_line(case['file'])}."
    return finding(
        "loss_spikes",
        "warning" if faults else "info",
        steps[0],
        None,
        message,
        _FIXES.get(worst["cause"]),
        steps=steps,
        causes=dict(causes),
        **{key: Dated(worst.get(key) or None, [step]) for key in ("loss", "rows", "ids", "layers")},
        file=case["file"],
        keys=["mini_batch_loss", "grad_norm"],
    )
