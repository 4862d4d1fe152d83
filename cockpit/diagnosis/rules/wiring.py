"""How the model is joined to its loss, and the mode that it runs in."""

import numpy as np

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.progress import has_one_target, mean_fits, progress, update_ratios
from cockpit.diagnosis.rules.flow import experiments
from cockpit.diagnosis.rules.wording import Dated, finding, layers_of
from cockpit.diagnosis.run import Run, median
from cockpit.text import listed

_KINDS = {"dropout": "dropout", "batch_norm": "batch normalisation"}
# Unnamed passes this far apart are no part of the training step.
_EVALUATION_GAP = 5


def double_softmax(run: Run) -> Finding | None:
    if (first := run.usually("probabilities_as_logits")) is None:
        return None
    step, seen = first
    message = (
        f"The output of a {seen['given']} goes into {seen['loss']}, which does not expect "
        "probabilities. The loss cannot fall far, and its gradients are too small."
    )
    evidence = {"given": seen["given"], "loss": seen["loss"], "keys": ["mini_batch_loss"]}
    return finding("double_softmax", "error", step, "loss", message, **evidence)


def not_log_probabilities(run: Run) -> Finding | None:
    if len(hidden := [pair for pair in run.seen("terms") if pair[1].get("positive")]) >= 2:
        step, seen = hidden[0][0], hidden[0][1]["positive"]
        message = (
            f"{seen['loss']} takes log-probabilities, and is given values up to "
            f"{seen['largest']:.3g}: probabilities or raw logits."
        )
        return finding(
            "not_log_probabilities",
            "error",
            step,
            "loss",
            message,
            "Apply log_softmax to its first argument.",
        )
    if (first := run.usually("not_log_probabilities")) is None:
        return None
    step, seen = first
    given = "raw logits, with no log_softmax"
    if seen["axis"] is not None:
        given = f"a log_softmax over the wrong axis, dim={seen['axis']}"
    message = (
        f"The negative log-likelihood is given {given}: the probabilities of an example's "
        f"classes add up to {seen['total']:.3g}, and not to 1."
    )
    return finding("not_log_probabilities", "error", step, "loss", message, total=seen["total"])


def target_range(run: Run) -> Finding | None:
    if len(seen := run.seen("target_range")) < 2:
        return _out_of_reach(run)
    step, (low, high) = seen[0]
    message = (
        f"The targets of a binary cross-entropy range from {low:.3g} to {high:.3g}, outside "
        "[0, 1], so the loss has no floor."
    )
    return finding("target_range", "error", step, "target", message, min=low, max=high)


def _out_of_reach(run: Run) -> Finding | None:
    if (first := run.usually("bounded")) is None or len(run.seen("bounded")) < 3:
        return None
    step, activation, outside = first[0], first[1]["activation"], first[1]["outside"]
    if outside is None and has_one_target(run):
        return None  # The bound is its opponent's.
    message = f"The output layer ends in a {activation}, "
    if outside is None:
        message += "which bounds the logits: the loss cannot fall far, and some get no gradient."
    else:
        message += f"and {outside:.0%} of the targets lie outside its range."
    fix = f"Remove that {activation}" + (
        "." if outside is None else ", or scale the targets to fit."
    )
    return finding("target_range", "warning", step, "loss", message, fix, outside=outside)


def constant_loss(run: Run) -> Finding | None:
    steps, losses = run.losses
    # The surrogate of a policy gradient is zero at each step, and rightly so.
    if len(losses) < 20 or not np.ptp(losses) < 1e-5 * abs(losses[0]) > 1e-7:
        return None
    moves = [seen["moved"] for _, seen in run.seen("update")]
    if not (moves and all(moves[1:]) and median([*update_ratios(run, slice(24)).values()]) > 1e-5):
        return None
    if any(seen["later"] and seen["again"] == 1 for _, seen in run.seen("repeats")):
        return None  # One batch may have converged.
    message = (
        f"The loss is {losses[0]:.5g} at every step, whatever the batch, while the weights move. "
        "Its terms cancel, as when the model serves as its own reference or target."
    )
    return finding("constant_loss", "warning", steps[0], "loss", message, keys=["mini_batch_loss"])


def loss_broadcast(run: Run) -> Finding | None:
    # A shape may equal the batch size by chance, but then not in every batch.
    if (first := run.usually("broadcast")) is None:
        return None
    step, seen = first
    prediction, result = seen["prediction"], seen["result"]
    message = (
        f"The loss broadcasts a prediction of shape {tuple(prediction)} to {tuple(result)}, so "
        "each prediction is compared with every target."
    )
    shapes = {"prediction_shape": prediction, "broadcast_shape": result}
    return finding("loss_broadcast", "error", step, "loss", message, **shapes)


def detached_graph(run: Run) -> Finding | None:
    for step, lacks_graph in run.seen("loss_without_graph"):
        if lacks_graph:
            message = "The loss has no graph: it is not computed from any trainable weight."
            return finding("detached_graph", "error", step, "loss", message)
    seen, inspections = dict(run.seen("cut_off")), run.by_tensor("gradient_norms", slice(-3, None))
    if len(inspections) < 2 or not all(seen.get(inspection.step) for inspection in inspections):
        return None
    # What ever had a gradient is routed around, or frozen by now, unless nothing has one any more.
    everything = len(seen[inspections[-1].step]) == len(inspections[-1].values)
    learned = {
        name
        for inspection in run.by_tensor("gradient_norms", slice(-200, None))
        for name, norm in inspection.by_name().items()
        if norm > 0
    }
    still = set(run.seen("still")[-1][1] if run.seen("still") else ())
    cut = [n for n in seen[inspections[-1].step] if everything or (n not in learned and n in still)]
    if not cut:
        return None
    layers = layers_of(cut)
    if everything:
        where, message = "loss", "No weight of the model gets a gradient from the loss."
    else:
        where = layers[-1]
        message = (
            f"No gradient reaches {listed(layers)}, though the output depends on those weights. "
            f"The graph is cut after {where}."
        )
    step = min(step for step, names in seen.items() if cut[0] in names)
    return finding("detached_graph", "error", step, where, message, tensors=cut, keys=["grad_norm"])


def detached_term(run: Run) -> Finding | None:
    noted = [(step, seen["values"]) for step, seen in run.before_nan("terms") if seen["values"]]
    if len(noted) < 3 or len({len(values) for _, values in noted}) > 1:
        return None
    for values in zip(*(values for _, values in noted), strict=True):
        if len(set(values)) == len(values) and max(values) - min(values) > 1e-5 * max(
            map(abs, values)
        ):
            message = (
                "A term of the loss is detached: it changes from step to step "
                f"({', '.join(f'{value:.4g}' for value in values)}), but no gradient leaves it, so "
                "it trains nothing."
            )
            dated = Dated(list(values), dict(noted))
            return finding("detached_term", "warning", noted[0][0], "loss", message, values=dated)
    return None


def frozen_head(run: Run) -> Finding | None:
    state, fits = progress(run), mean_fits(run)[:3]
    for step, head in experiments(run, "head")[-1:]:
        # A language model's is frozen under any adapter, and a pretrained one knows its task.
        is_new = head["frozen"] and head["untrained"] and not experiments(run, "sight")
        knew_nothing = all(fit["loss"] > 0.9 * fit["baseline"] for _, fit in fits)
        # A body that learns as a whole can serve any head.
        left = 0.8 if head["trainable"] > 0.5 else 0.3
        if is_new and knew_nothing and state.span >= 50 and state.to_baseline >= left:
            message = (
                f"The output layer {head['name']} is frozen at its random initial weights, and "
                f"only {head['trainable']:.1%} of the model is trainable. The loss is still "
                f"{state.to_baseline:.2f} times that of a constant guess."
            )
            first = run.seen("inputs")[0][0] if run.seen("inputs") else step
            evidence = {"trainable": head["trainable"], "keys": ["mini_batch_loss"]}
            return finding("frozen_head", "warning", first, head["name"], message, **evidence)
    return None


def _about_modes(code: str, step: int, layers: dict[str, str], template: str) -> Finding:
    kinds = sorted(set(layers.values()))
    message = template.format(kinds=listed(_KINDS.get(k, k) for k in kinds), layers=listed(layers))
    where = next(iter(layers))
    return finding(code, "warning", step, where, message, kinds=kinds, layers=list(layers))


def eval_mode(run: Run) -> Finding | None:
    seen = [(step, layers) for step, layers in run.seen("in_eval") if layers]
    if len(seen) < 2:
        return None
    template = "Training runs with {kinds} in eval mode, in {layers}."
    return _about_modes("eval_mode", *seen[0], template)


def train_mode_in_eval(run: Run) -> Finding | None:
    phases = ("validation", "test", "sanity")
    named = [
        pair for phase in phases for pair in run.seen(f"evaluation_{phase}") if pair[1]["live"]
    ]
    unnamed = [pair for pair in run.seen("evaluation_unnamed") if pair[1]["live"]]
    scored = [pair for pair in unnamed if pair[1]["scored"]]
    spaced = [pair for pair in unnamed if (pair[1]["gap"] or 0) >= _EVALUATION_GAP]
    seen = named + scored + (spaced if len(spaced) >= 2 else [])
    if not seen:
        return None
    step, record = min(seen, key=lambda pair: pair[0])
    template = "Evaluation runs with {kinds} in training mode, in {layers}."
    return _about_modes("train_mode_in_eval", step, record["live"], template)
