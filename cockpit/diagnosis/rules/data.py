"""The numbers that the model is given, and their order."""

import math
from collections import Counter
from typing import Any

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.progress import progress
from cockpit.diagnosis.rules.wording import Dated, finding
from cockpit.diagnosis.run import Run, median
from cockpit.diagnosis.thresholds import off_scale

_DRIFT, _HOPELESS = 8, 100


def _typical(batches: list[dict[str, Any]]) -> dict[str, float]:
    keys = ("mean", "rms", "column_rms", "min", "max")
    return {key: median([batch[key] for batch in batches]) for key in keys}


def _dated(numbers: dict[str, float], inspections: list[tuple[int, Any]]) -> dict[str, Dated]:
    return {name: Dated(value, dict(inspections)) for name, value in numbers.items()}


def _deviation(batch: dict[str, Any]) -> float:
    return math.sqrt(max((batch["rms"] - batch["mean"]) * float(batch["rms"] + batch["mean"]), 0))


def _scale(batches: list[dict[str, Any]]) -> str | None:
    size = _typical(batches)
    std = median(list(map(_deviation, batches)))
    return off_scale(max(size["rms"], size["column_rms"]), std, size["min"], size["max"])


def _describe(what: str, size: dict[str, float]) -> str:
    return (
        f"The {what} range from {size['min']:.3g} to {size['max']:.3g}, with a root mean square of "
        f"{size['rms']:.3g}, where about 1 is best."
    )


def input_scale(run: Run) -> Finding | None:
    return _off_scale(run) or _drift(run)


def _off_scale(run: Run) -> Finding | None:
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


def _drift(run: Run) -> Finding | None:
    """The observations of an agent grow too, but have no classes."""
    sizes = [
        (step, _deviation(seen["batch"])) for step, seen in run.seen("inputs") if seen["batch"]
    ]
    first, last = (median([size for _, size in part]) for part in (sizes[:5], sizes[-3:]))
    if (
        len(sizes) < 12
        or not (first > 0 and _is_a_classifier(run))
        or 1 / _DRIFT < last / first < _DRIFT
    ):
        return None
    step = next((step for step, size in sizes if not 0.5 < size / first < 2), sizes[-1][0])
    message = (
        f"The scale of the inputs drifts over the run, from a deviation of {first:.3g} to "
        f"{last:.3g}, as when each epoch normalises the stored data in place once more."
    )
    fix = "Copy an example before transforming it."
    return finding(
        "input_scale", "warning", step, "input", message, fix, std=Dated(last, dict(sizes[-3:]))
    )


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
    # A model often copes with targets of a few dozen.
    state = progress(run)
    suffers = (
        run.first_nan < math.inf
        or state.remaining > 3
        or (state.span >= 150 and state.is_stalled(0.5))
    )
    if scale == "large" and max(size["rms"], size["column_rms"]) < _HOPELESS and not suffers:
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
    # A contrastive loss puts each row's partner first, and has no weights for its "classes".
    shapes = (shape for _, table in run.seen("tensors") for shape in table["shapes"])
    only_one_yet = only_one_yet and any(first["classes"] in shape for shape in shapes)
    if not (sorted_by_class or only_one_yet):
        return None
    message = f"Each batch holds mostly one class: two of its labels agree {within:.0%} of the time"
    message += f", and two from different batches {across:.0%}." if sorted_by_class else "."
    measured = _dated({"agreement_within": within, "agreement_across": across}, inspections)
    evidence = {**measured, "keys": ["mini_batch_loss"]}
    return finding("unshuffled_data", "warning", step, None, message, **evidence)


def repeated_batches(run: Run) -> Finding | None:
    ranks = run.seen("batches_of_ranks")
    if len(ranks) >= 3 and all(seen["distinct"] < seen["world_size"] for _, seen in ranks):
        message = (
            f"The {ranks[0][1]['world_size']} ranks train on the same batch at each step, so the "
            "data is duplicated and not divided among them."
        )
        fix = "Use a DistributedSampler, or give each rank its own shard and seed."
        return finding("repeated_batches", "warning", ranks[0][0], None, message, fix)
    seeds = run.seen("dropout_seed")
    if len(seeds) >= 6 and len({seed for _, seed in seeds[1:]}) == 1:
        message = (
            "Every step draws the same random numbers, so dropout masks and noise repeat: the "
            "generator is seeded again in the loop."
        )
        return finding("repeated_batches", "warning", seeds[0][0], None, message, "Seed it once.")
    for step, seen in run.seen("replayed")[:1]:
        message = (
            "The data starts over where the run resumed: its first batches repeat, in the same "
            f"order, though the {seen['rows']:,} examples before were only a part of it."
        )
        fix = "Save the loader's position or the generator's state, or skip what was seen."
        resumed = max((at for at, _ in run.seen("resumed") if at <= step), default=step)
        return finding("repeated_batches", "warning", resumed, None, message, fix)
    for step, seen in run.seen("resemblance_validation")[-1:]:
        if seen["batches"][0] >= 4 and seen["batches"][1] == 1:
            message = f"Validation scores the same batch {seen['batches'][0]} times, and no other."
            fix = "Make the iterator once, and loop over it."
            return finding("repeated_batches", "warning", step, "validation", message, fix)
    for step, seen in run.seen("repeats")[-1:]:
        if (found := _one_batch(run, seen) or _at_once(run, seen) or _each_epoch(seen)) is not None:
            evidence = {key: Dated(seen[key], [step]) for key in ("again", "later", "period")}
            first = run.seen("inputs")[0][0] if run.seen("inputs") else step
            return finding("repeated_batches", "warning", first, None, *found, **evidence)
    return None


def _is_a_classifier(run: Run) -> bool:
    return any(fit["kind"] == "classes" for _, fit in run.seen("fit"))


def _is_weighted(run: Run) -> bool:
    """The weights of a mean add up to the same in each batch, and those of a sum to its rows."""
    fits = [(fit.get("weight", 1), max(fit["rows"], 1)) for _, fit in run.seen("fit")]
    totals = ({f"{w:.3g}" for w, _ in fits}, {f"{w / rows:.3g}" for w, rows in fits})
    return min(map(len, totals)) > len(fits) / 2


def _one_batch(run: Run, seen: dict[str, Any]) -> tuple[str, str] | None:
    if not (seen["again"] > 0.99 and (seen["later"] or 0) > 0.99):
        return None
    rows, loaders = seen["rows"], seen["loaders"] or {}
    if seen["distinct"] == 1 and rows >= 4 and _is_a_classifier(run):
        message = f"Every batch repeats one and the same example, {rows} times."
        return message, "Check that the data set's __getitem__ uses its index."
    # Otherwise it is full-batch training, or a batch that is being memorised on purpose.
    held_out = [overlap["distinct"] for _, overlap in run.seen("overlap_validation")[-1:]]
    has_more = (loaders.get("batches") or 0) > 1
    is_small = not loaders and rows <= 128 and any(count >= 4 * rows for count in held_out)
    if (
        seen["distinct"] > rows / 2
        and (has_more or is_small)
        and (not seen["reused"] or loaders.get("is_running"))
    ):
        message = f"Every step repeats the same batch of {rows}"
        message += f", though its DataLoader has {loaders['batches']}." if has_more else "."
        return message, "Make the iterator and set the seed once, and feed the loop's own batch."
    return None


def _at_once(run: Run, seen: dict[str, Any]) -> tuple[str, str] | None:
    workers = (seen["loaders"] or {}).get("workers", 0)
    if seen["later"] is None or seen["reused"] or not seen["again"] >= max(0.25, 3 * seen["later"]):
        return None
    # Epochs over one rollout look the same, but have no classes, or weigh each by its return.
    if workers < 2 and (_is_weighted(run) or not _is_a_classifier(run)):
        return None
    message = f"Batches repeat: {seen['again']:.0%} of the examples were in the batch just before"
    if workers < 2:
        return f"{message}.", "Check how the loop, or each of the loader's workers, picks its rows."
    message += f", as when the {workers} workers of the DataLoader all yield the same."
    return message, "Divide the data by get_worker_info(), and give each worker its own seed."


def _each_epoch(seen: dict[str, Any]) -> tuple[str, str] | None:
    period, loaders = seen["period"], seen["loaders"] or {}
    if period in loaders.get("shuffled", ()):
        message = (
            f"The DataLoader is meant to shuffle, but every epoch repeats the same {period} "
            "batches in the same order."
        )
        return message, "Call sampler.set_epoch(epoch), and do not set the seed again in the loop."
    if period and loaders.get("is_running") and period < 0.9 * (loaders.get("batches") or 0):
        message = (
            f"The same {period} batches repeat, of the DataLoader's {loaders['batches']}: the rest "
            "of the data is never seen."
        )
        return message, "Shuffle, or keep one iterator and do not restart it."
    return None
