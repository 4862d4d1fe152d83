"""The numbers that the model is given, their order, and their split."""

import math
from collections import Counter
from typing import Any

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.rules.wording import Dated, finding
from cockpit.diagnosis.run import Run, median
from cockpit.diagnosis.thresholds import leaked_share, off_scale


def _typical(batches: list[dict[str, Any]]) -> dict[str, float]:
    keys = ("mean", "rms", "column_rms", "min", "max")
    return {key: median([batch[key] for batch in batches]) for key in keys}


def _dated(numbers: dict[str, float], inspections: list[tuple[int, Any]]) -> dict[str, Dated]:
    return {name: Dated(value, dict(inspections)) for name, value in numbers.items()}


def _scale(batches: list[dict[str, Any]]) -> str | None:
    size = _typical(batches)
    squares = [(b["rms"] - b["mean"]) * float(b["rms"] + b["mean"]) for b in batches]
    std = math.sqrt(max(median(squares), 0))
    return off_scale(max(size["rms"], size["column_rms"]), std, size["min"], size["max"])


def _describe(what: str, size: dict[str, float]) -> str:
    return (
        f"The {what} range from {size['min']:.3g} to {size['max']:.3g}, with a root mean square of "
        f"{size['rms']:.3g}, where about 1 is best."
    )


def input_scale(run: Run) -> Finding | None:
    inspections = run.seen("inputs")[:24]
    if not inspections or (len(inspections) < 3 and run.first_nan > inspections[-1][0]):
        return None
    raw = [inspection["batch"] for _, inspection in inspections if inspection["batch"]]
    layers: dict[str, list[Any]] = {}
    for _, inspection in inspections:
        for name, moments in inspection["first_layers"].items():
            layers.setdefault(name, []).extend([moments] if moments else [])
    # Behind frozen layers, the first trainable one sees features, whose scale nobody chose.
    raw_scale = _scale(raw) if raw else None
    if inspections[0][1]["frozen_layers"] and raw_scale is None:
        return None
    judged = layers or {"": raw}
    scales = {name: _scale(seen) if seen else None for name, seen in judged.items()}
    name = next((name for name, scale in scales.items() if scale == "large"), None)
    if name is None and set(scales.values()) != {"small"}:
        return None
    name = next(iter(scales)) if name is None else name
    batches = raw if raw_scale else judged[name]
    size, where = _typical(batches), "input"
    message = _describe("inputs" if raw_scale else f"inputs of {name}", size)
    stands_out = size["column_rms"] > 2 * size["rms"] and scales[name] == "large"
    if stands_out and batches[-1]["column"] is not None:
        where = f"input column {batches[0]['column']}"
        message += f" Column {batches[0]['column']} has {size['column_rms']:.3g}."
    if scales[name] == "small" and size["min"] >= 0 and 0.5 <= size["max"] * 255 <= 1.01:
        message += " They look like pixels that were divided by 255 twice."
    evidence = {**_dated(size, inspections), "layer": name or None}
    return finding("input_scale", "warning", inspections[0][0], where, message, **evidence)


def target_scale(run: Run) -> Finding | None:
    inspections = run.seen("targets")[:24]
    if not inspections or (len(inspections) < 3 and run.first_nan > inspections[-1][0]):
        return None
    batches = [targets for _, targets in inspections]
    size, scale, predicted = _typical(batches), _scale(batches), inspections[0][1]["prediction_rms"]
    # A model that scales its own output starts out at the right size.
    matches = size["rms"] / 5 <= predicted <= size["rms"] * 5
    if scale is None or matches or (scale == "small" and predicted < size["rms"]):
        return None
    message = f"{_describe('targets', size)} The first predictions have {predicted:.3g}."
    evidence = {
        **_dated(size, inspections),
        "prediction_rms": predicted,
        "keys": ["mini_batch_loss"],
    }
    return finding("target_scale", "warning", inspections[0][0], "target", message, **evidence)


def unshuffled_data(run: Run) -> Finding | None:
    """Two labels of one batch agree far more often than two labels of different batches."""
    rows = {step: inputs["rows"] for step, inputs in run.seen("inputs")}
    # The pixels or tokens of one example do resemble each other.
    inspections = [
        (step, labels)
        for step, labels in run.seen("labels")
        if labels["count"] >= 4 and rows.get(step) in (None, labels["count"])
    ]
    if len(inspections) < 6:
        return None
    pooled: Counter[str] = Counter()
    agreements = []
    for _, labels in inspections:
        count, sizes = labels["count"], labels["commonest"]
        agreements.append(sum(n * (n - 1) for n in sizes.values()) / (count * (count - 1)))
        pooled.update({label: size / count / len(inspections) for label, size in sizes.items()})
    within = sum(agreements) / len(inspections)
    across = sum(share * share for share in pooled.values())
    total = sum(labels["count"] for _, labels in inspections)
    sorted_by_class = (
        total >= 64 and within >= 0.6 and 1 - within < 0.35 * (1 - across) and across < 0.9
    )
    step, first = inspections[0]
    only_one_yet = within == 1 and len(pooled) == 1 and total >= 512 and first["classes"] > 2
    if not (sorted_by_class or only_one_yet):
        return None
    message = f"Each batch holds mostly one class: two of its labels agree {within:.0%} of the time"
    message += f", and two from different batches {across:.0%}." if sorted_by_class else "."
    measured = _dated({"agreement_within": within, "agreement_across": across}, inspections)
    evidence = {**measured, "keys": ["mini_batch_loss"]}
    return finding("unshuffled_data", "warning", step, None, message, **evidence)


def _loss_covers_the_batch(run: Run) -> bool:
    """On a graph, every pass gets all nodes, and a mask in the loss makes the split."""
    fits, inputs = run.seen("fit"), run.seen("inputs")
    return bool(fits and inputs) and fits[-1][1]["rows"] >= (inputs[-1][1]["rows"] or 0)


def data_leakage(run: Run) -> Finding | None:
    for phase in ("validation", "test"):
        seen = run.seen(f"overlap_{phase}")
        # A session that resumed without its state knows fewer training rows.
        fullest = sorted(seen, key=lambda pair: -pair[1]["training_rows"])[:1]
        overlap = fullest[0][1] if fullest else None
        if overlap is None or not (share := leaked_share(overlap)):
            continue
        if overlap["one_batch"] and not _loss_covers_the_batch(run):
            continue
        step = next(step for step, record in seen if leaked_share(record))
        shared, distinct = overlap["shared"], overlap["distinct"]
        message = f"{shared} of {distinct} {phase} examples were in training batches too."
        if share > shared / distinct + 0.1:
            message += f" That is in a sample of the training set: about {share:.0%} may be."
        counts = {"shared": shared, "examples": distinct, "share": shared / distinct}
        return finding("data_leakage", "error", step, phase, message, **_dated(counts, fullest))
    return None
