"""How the model is joined to its loss, and the mode that it runs in."""

from typing import Any

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.rules.wording import finding, layers_of
from cockpit.diagnosis.run import Run
from cockpit.text import listed

_KINDS = {"dropout": "dropout", "batch_norm": "batch normalisation"}
# Unnamed passes this far apart are no part of the training step.
_EVALUATION_GAP = 5


def _usually(run: Run, key: str) -> tuple[int, Any] | None:
    """The first sighting, if there is one on most of the inspections since."""
    seen = run.seen(key)
    inspections = [step for step, _ in run.seen("inputs") if seen and step >= seen[0][0]]
    return seen[0] if seen and len(seen) >= 0.8 * len(inspections) else None


def double_softmax(run: Run) -> Finding | None:
    if (first := _usually(run, "probabilities_as_logits")) is None:
        return None
    step, seen = first
    message = (
        f"The output of a {seen['given']} goes into {seen['loss']}, which does not expect "
        "probabilities. The loss cannot fall far, and its gradients are too small."
    )
    evidence = {"given": seen["given"], "loss": seen["loss"], "keys": ["mini_batch_loss"]}
    return finding("double_softmax", "error", step, "loss", message, **evidence)


def loss_broadcast(run: Run) -> Finding | None:
    # A shape may equal the batch size by chance, but then not in every batch.
    if (first := _usually(run, "broadcast")) is None:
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
