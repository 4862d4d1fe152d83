"""What each check saw where it found no fault. One that could not be made raises `Skip`."""

import math
from typing import Any

import numpy as np

from cockpit.diagnosis.progress import PLATEAU, held_out_losses, progress, update_ratios
from cockpit.diagnosis.rules.flow import experiments
from cockpit.diagnosis.rules.held_out import PHASES, in_first_fold
from cockpit.diagnosis.rules.labels import is_unrelated, unevenness
from cockpit.diagnosis.rules.schedules import records_of
from cockpit.diagnosis.rules.state import new_starts
from cockpit.diagnosis.run import Run, median
from cockpit.errors import Skip
from cockpit.text import counted, listed, number

_STEPS_FOR_SPIKES = 32
_NOT_INSPECTED = "no step was inspected; that needs diagnosis=True"
_NO_UNITS = "no layer was seen to feed a known activation function directly"
_NO_EVALUATION = "no pass was named with cockpit.evaluating(step)"
_NO_SEQUENCES = "the labels are not laid out along a sequence of the input"
_NO_TENSORS = "no gradient was read by tensor, as of a sharded model"


def _is_older(run: Run) -> bool:
    return all("length" not in inputs for _, inputs in run.seen("inputs"))


def _absent(run: Run, reason: str) -> Skip:
    if not run.seen("inputs"):
        return Skip(_NOT_INSPECTED)
    return Skip("the log is of a release without this check" if _is_older(run) else reason)


def _all(run: Run, key: str, reason: str) -> list[Any]:
    if not (seen := run.seen(key)):
        raise _absent(run, reason)
    return [value for _, value in seen]


def _last(run: Run, key: str, reason: str) -> Any:
    return _all(run, key, reason)[-1]


def _no_update(run: Run) -> str:
    if run.seen("schedule"):
        return "the optimizer's step does not follow a backward pass directly, or it was replaced"
    return "no step of an optimizer was seen; pass optimizer="


def _experiment(run: Run, name: str) -> Any:
    if found := experiments(run, name):
        return found[-1][1]
    raise Skip(_last(run, "flow", "the run is too short")["skipped"].get(name, "it was not made"))


def _held_out(run: Run, kind: str) -> tuple[str, Any]:
    phase = next((phase for phase in PHASES if run.seen(f"{kind}_{phase}")), PHASES[0])
    _all(run, f"{kind}_{phase}", _NO_EVALUATION)
    if not (seen := in_first_fold(run, f"{kind}_{phase}")):
        raise Skip("training started anew before the held-out data could be compared")
    return phase, seen[-1][1]


def neighbours(run: Run) -> str:
    seen = _experiment(run, "neighbours")
    text = f"replacing the other examples of a batch of {seen['rows']} moves no output"
    return text + (", and two copies of one get one output" if experiments(run, "place") else "")


def padding(run: Run) -> str:
    seen = _experiment(run, "padding")
    change = f"moves the output by {seen['change']:.1%} of what two examples differ by"
    cut = counted(seen["cut"], "padded position")
    return f"cutting off {cut} {change if seen['change'] else 'leaves the output as it is'}"


def distinct_outputs(run: Run) -> str:
    if (seen := _experiment(run, "distinct"))["inputs"] < 2:
        raise Skip("a batch holds no two different examples")
    return (
        f"{counted(seen['inputs'], 'different example')} get {counted(seen['outputs'], 'output')}"
    )


def order_of_positions(run: Run) -> str:
    if not _experiment(run, "order"):
        raise Skip("reversing the sequences changes nothing so far, and the run is short")
    return "reversing the sequences changes the output"


def future(run: Run) -> str:
    seen = _experiment(run, "sight")
    if seen["bottleneck"] or (seen["offset"] <= 0 < seen["ahead"]):
        raise Skip("the model reconstructs its input, as an autoencoder or an encoder does")
    return "changing later tokens moves no prediction that is scored against one of them"


def telling_feature(run: Run) -> str:
    best = _last(run, "relation", "too few examples with one target each were inspected")["best"]
    if best is None:
        raise Skip("the input is no table of several numbers")
    column = "the best feature" if best["column"] is None else f"column {best['column']}"
    return f"{column} explains the most of the target: {best['explained']:.0%}"


def alignment(run: Run) -> str:
    if (offset := _last(run, "tokens", _NO_SEQUENCES)["offset"]) is None:
        raise Skip("the labels are not tokens of the model's input")
    if not experiments(run, "sight"):
        raise Skip(
            f"the labels are an input's tokens at offset {offset}, which was not put to a test"
        )
    seen = _experiment(run, "sight")
    skipped = seen["offset"] - seen["ahead"] - 1
    if skipped:
        return f"the labels are an input's tokens at offset {seen['offset']}"
    return "each position is scored against the token after the last that it sees"


def ignored(run: Run) -> str:
    if run.seen("tokens"):
        seen = _last(run, "tokens", _NO_SEQUENCES)
        text = f"the loss counts {seen['counted']:,} positions, where {seen['real']:,} are real"
        return text + (
            f"; {seen['empty_rows']} of {seen['rows']} rows have none" * bool(seen["rows"])
        )
    batches = _all(run, "labels", "the loss is no single cross-entropy")
    left_out = sum(seen["count"] for _, seen in run.seen("ignored"))
    met = {label for seen in batches for label in seen["commonest"]}
    return (
        f"of {sum(seen['count'] for seen in batches) + left_out:,} labels, {left_out:,} are "
        f"ignored; {len(met)} of the output's {batches[-1]['classes']} classes were met"
    )


def padding_counted(run: Run) -> str:
    seen = _last(run, "tokens", _NO_SEQUENCES)
    return f"{seen['padding']:,} of the {seen['counted']:,} positions that count are padding"


def relation(run: Run) -> str:
    seen = _last(run, "relation", "too few examples with one target each were inspected")
    if seen["likeness"] is None or seen["error"] is None:
        raise Skip(f"{seen['rows']} examples are too few for these targets")
    text = (
        f"the targets of similar inputs correlate by {seen['likeness']:.2f} ± {seen['error']:.2f}"
    )
    if (is_unrelated(seen) or seen["likeness"] < 2.5 * seen["error"]) and progress(run).is_stalled(
        0.9
    ):
        raise Skip(f"{text}, which shows nothing yet")
    return text


def micro_batches(run: Run) -> str:
    steps = _all(run, "micro_batches", "no step has several passes with one known loss each")
    return (
        f"over {len(steps[-1]['rows'])} micro-batches, an element weighs up to "
        f"{median([*map(unevenness, steps)]):.2f} times another; the step's loss is "
        f"{sum(steps[-1]['weights']):.3g} times their mean"
    )


def loss_input(run: Run) -> str:
    kind = _last(run, "fit", "the loss is not one known function")["kind"]
    what = "cross-entropy" if kind in ("classes", "binary") else f"{kind} loss"
    return f"the {what} gets what it expects, with one prediction for each target"


def repeats(run: Run) -> str:
    seen = _last(run, "repeats", "the run is too short, or its batches have no rows")
    text = f"{seen['again']:.0%} of a batch's examples were in the one before"
    if seen["reused"]:
        text += ", which the loop passes again itself"
    if seen["period"]:
        text += f"; the same batches come every {seen['period']}"
    return text + ("; the ranks have different ones" if run.seen("batches_of_ranks") else "")


def order(run: Run) -> str:
    batches = _all(run, "labels", "the loss has no classes")
    shares = [max(s["commonest"].values(), default=0) / max(s["count"], 1) for s in batches]
    return f"the commonest class fills {median(shares):.0%} of a typical batch"


def leakage(run: Run) -> str:
    phase, seen = _held_out(run, "overlap")
    text = f"{seen['shared']} of {seen['distinct']:,} {phase} examples are among "
    text += f"{seen['training_rows']:,} of training"
    for _, more in in_first_fold(run, f"resemblance_{phase}")[-1:]:
        shares = {"shifted": more.get("shifted"), "near": more.get("near")}
        text += "".join(f"; {v:.0%} are {k} copies" for k, v in shares.items() if v is not None)
    return text


def evaluation(run: Run) -> str:
    phase, seen = _held_out(run, "resemblance")
    parts = []
    if moments := seen.get("moments"):
        ours, theirs = ("{:.3g} ± {:.3g}".format(*moments[key]) for key in ("training", "held_out"))
        parts.append(f"the inputs are {theirs} in {phase}, and {ours} in training")
    if likeness := seen.get("likeness"):
        parts.append(
            f"labels of similar inputs correlate by {likeness['held_out']:.2f} across both"
        )
    if tokens := seen.get("tokens"):
        parts.append(f"its loss counts {tokens['counted']:,} of {tokens['real']:,} real positions")
    if not parts:
        raise Skip("the inputs are no floats, and no cross-entropy was seen")
    return "; ".join(parts)


def _described(moments: dict[str, Any]) -> str:
    return f"from {moments['min']:.3g} to {moments['max']:.3g}, with an RMS of {moments['rms']:.3g}"


def scales(run: Run) -> str:
    batch = _last(run, "inputs", _NOT_INSPECTED)["batch"]
    parts = [f"the inputs range {_described(batch)}"] if batch else []
    parts += [f"the targets range {_described(seen)}" for _, seen in run.seen("targets")[-1:]]
    if not parts:
        raise Skip("neither inputs nor targets are floats")
    return "; ".join(parts)


def modes(run: Run) -> str:
    _all(run, "inputs", _NOT_INSPECTED)
    passes = sum(len(run.seen(f"evaluation_{phase}")) for phase in (*PHASES, "sanity", "unnamed"))
    text = "no trained layer runs in eval mode"
    return text + (", and none is live in evaluation" if passes else "; no evaluation was seen")


def _updates(run: Run) -> list[Any]:
    updates = [update for _, update in run.seen("update") if update["optimizer_steps"]]
    if not updates or _is_older(run):
        raise _absent(run, _no_update(run))
    return updates


def weights(run: Run) -> str:
    _updates(run)
    if run.seen("averaged"):
        return "the weights are set to averages of trained ones, as in federated learning"
    if jumps := run.seen("overwritten"):
        steps = listed(str(step) for step, _ in jumps)
        how = (
            "with a fresh optimizer" if len(new_starts(run)) == len(jumps) else "at no cost in loss"
        )
        return f"{jumps[0][1]['tensor']} jumps between updates at steps {steps}, {how}"
    return "the first and the last weight matrix make no jump between two updates"


def gradient(run: Run) -> str:
    applied = _all(run, "applied", _no_update(run))
    factor, cosine = (median([seen[key] for seen in applied]) for key in ("factor", "cosine"))
    text = f"the optimizer gets the computed gradient times {factor:#.3g}"
    bounds = [f", clipped to {seen['max_norm']:g}" for _, seen in run.seen("clipping")[-1:]]
    return f"{text}{''.join(bounds)}, at a cosine of {cosine:.3g}"


def loop(run: Run) -> str:
    updates = _all(run, "update", _NO_TENSORS)
    moved, passes = sum(u["moved"] for u in updates), median([u["passes"] for u in updates])
    each = counted(int(passes), "backward pass", "backward passes")
    return f"the weights moved in {moved} of {len(updates)} inspected steps, after {each}"


def optimizer_state(run: Run) -> str:
    _updates(run)
    if resets := run.seen("optimizer_reset"):
        return f"it starts again only at step {listed(str(step) for step, _ in resets)}"
    return "no update after the first began without it"


def schedule(run: Run) -> str:
    rates = run.rates.values
    if not len(rates):
        is_known = run.seen("schedule")
        raise Skip(
            "the optimizer has no rate" if is_known else "the rate is not known; pass optimizer="
        )
    text = f"the rate goes from {rates[0]:.3g} to {rates[-1]:.3g}, and peaks at {rates.max():.3g}"
    text = f"the rate is {rates[0]:.3g} throughout" if rates.min() == rates.max() else text
    for _, seen in records_of(run)[-1:]:
        for each in seen["schedulers"]:
            length = f" of {each['length']:,}" if each["length"] else ""
            text += f"; {each['kind']} has taken {each['position']:,}{length} steps"
            text += f" in {counted(seen['updates'], 'update')}"
    return text


def replicas(run: Run) -> str:
    return (
        f"{_last(run, 'replicas', 'there is one process')['world_size']} ranks hold equal weights"
    )


def terms(run: Run) -> str:
    records = _all(run, "terms", "the loss was not read")
    seen = records[-1]
    if seen["without_gradient"] and not seen["values"]:
        raise Skip("a term has no gradient, and its value could not be seen")
    constants = f", of which {listed(map(number, seen['values']))} has no gradient" * bool(
        seen["values"]
    )
    return f"the loss adds up {counted(seen['count'], 'term')}{constants}"


def reached(run: Run) -> str:
    if not (inspections := run.by_tensor("gradient_norms", slice(-4, None))):
        raise Skip(_NO_TENSORS if run.seen("inputs") else _NOT_INSPECTED)
    names, norms = inspections[-1].table["names"], [i.by_name() for i in inspections]
    without = [name for name in names if not any(each.get(name, 0) > 0 for each in norms)]
    text = (
        f"{len(names) - len(without)} of {counted(len(names), 'trainable tensor')} get a gradient"
    )
    still = [name for _, seen in run.seen("still")[-1:] for name in seen if name not in without]
    text += f"; none reaches {listed(without)}" * bool(without)
    return text + f"; {listed(still)} stood still" * bool(still)


def head(run: Run) -> str:
    seen = _experiment(run, "head")
    name = f"layer {seen['name']}" if seen["name"] else "it"
    state = "frozen" + ", as initialised" * seen["untrained"] if seen["frozen"] else "trainable"
    return f"{name} is {state}; {seen['trainable']:.1%} of the weights are trainable"


def precision(run: Run) -> str:
    dtypes = sorted(set(_last(run, "tensors", _NO_TENSORS)["dtypes"]))
    shares = [i.values for i in run.by_tensor("unchanged_shares", slice(-1, None))]
    most = np.fmax.reduce(np.concatenate([[0], *shares]))
    text = (
        f"the weights are {listed(dtypes)}; at most {most:.0%} of a tensor missed the last update"
    )
    lost = [name for _, seen in run.seen("optimizer") for name in seen["lost"]]
    return text + f"; the dtype cannot hold {listed(lost)}" * bool(lost)


def sizes(run: Run) -> str:
    if not (inspections := run.by_tensor("weight_norms")):
        raise Skip(_NO_TENSORS if run.seen("inputs") else _NOT_INSPECTED)
    first, last = (np.sqrt(np.nansum(i.values**2)) for i in (inspections[0], inspections[-1]))
    return f"their norm went from {first:.3g} to {last:.3g}"


def units(run: Run) -> str:
    layers = _last(run, "units", _NO_UNITS)
    shares = {
        name: max(layer.get("dead", 0), layer.get("saturated", 0)) for name, layer in layers.items()
    }
    if not shares:
        raise Skip(_NO_UNITS)
    worst = max(shares, key=shares.__getitem__)
    if not shares[worst]:
        return "none is dead or saturated"
    return f"the most are dead or saturated after layer {worst}: {shares[worst]:.0%}"


def depth(run: Run) -> str:
    for inspection in run.by_tensor("gradient_norms", slice(-1, None)):
        if len(norms := inspection.values[inspection.matrices & (inspection.values > 0)]):
            return (
                f"the weight matrices' gradients range from {norms.min():.2g} to {norms.max():.2g}"
            )
    raise Skip(_NO_TENSORS if run.seen("inputs") else _NOT_INSPECTED)


def rate(run: Run) -> str:
    if math.isnan(ratio := median([*update_ratios(run, slice(-60, None)).values()])):
        raise Skip("no update was measured")
    return f"a step changes the weights by {ratio:.1g} of their size"


def finite(run: Run) -> str:
    if not (count := len(run.all_losses.steps)):
        raise Skip("the log holds no loss")
    return f"the loss and the gradient are finite at {counted(count, 'step')}"


def spikes(run: Run) -> str:
    if not run.seen("inputs") or _is_older(run) or progress(run).span < _STEPS_FOR_SPIKES:
        raise _absent(run, "the run is too short to know its usual loss")
    return f"{counted(len(run.spikes), 'spike')} in {counted(len(run.losses.steps), 'step')}"


def learning(run: Run) -> str:
    state = progress(run)
    text = f"the loss went from {state.start:.3g} to {state.late:.3g}"
    if math.isnan(state.to_baseline):
        raise Skip("a constant guess's loss is not known" + f"; {text}" * bool(state.span))
    text += f", {state.to_baseline:.2f} times that of a constant guess"
    if state.is_stalled(0.94):
        raise Skip(
            f"{'the run is too short' if state.span < PLATEAU else 'it may yet fall'}; {text}"
        )
    return text


def generalisation(run: Run) -> str:
    steps, values = held_out_losses(run)
    if len(values) < 5:
        raise Skip("fewer than five held-out losses were logged")
    best = f"{values.min():.3g} at step {steps[values.argmin()]:.0f}"
    text = f"the held-out loss is {values[-1]:.3g}, and was best with {best}"
    if values[-1] > 1.5 * values.min() and progress(run).is_stalled(0.8):
        raise Skip(f"the training loss is high as well; {text}")
    return text
