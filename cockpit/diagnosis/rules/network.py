"""Layers that cannot learn."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from cockpit.diagnosis.finding import Finding
from cockpit.diagnosis.progress import progress
from cockpit.diagnosis.rules.wording import Dated, finding, layer_of, layers_of
from cockpit.diagnosis.run import Inspection, Run, median
from cockpit.diagnosis.thresholds import VANISHING_RATIO, relative_norms
from cockpit.text import listed

_IDENTICAL, _COLLAPSED = 0.95, 0.25
# Half of a sound layer's units may be silent, and more once it has learned.
_DEAD, _DEAD_AT_START, _DEAD_IF_STALLED = 0.95, 0.65, 0.75
_SATURATED, _SATURATED_AT_START = 0.9, 0.5


def bad_init(run: Run) -> Finding | None:
    return _zero_factors(run) or _identical_units(run)


def _zero_factors(run: Run) -> Finding | None:
    """One zero factor gets a gradient at once, and passes one on after the first update."""
    weights = run.by_tensor("weight_norms", slice(-6, None))
    gradients = run.by_tensor("gradient_norms", slice(-6, None))
    if min(len(weights), len(gradients)) < 6:
        return None
    table, norms = weights[-1].table, [seen.by_name() for seen in (*weights, *gradients)]
    rows = zip(table["names"], table["in_layer"], strict=True)
    stuck = [name for name, in_layer in rows if in_layer and all(z.get(name) == 0 for z in norms)]
    if not stuck:
        return None
    message = f"Both the weights and the gradient are zero in {listed(stuck)}, so they stay zero."
    step = run.seen("weight_norms")[0][0]
    return finding("bad_init", "error", step, stuck[0], message, tensors=stuck, keys=["grad_norm"])


def _identical_units(run: Run) -> Finding | None:
    shares = dict(run.seen("identical_units"))
    first = run.by_tensor("weight_norms", slice(1))
    last = run.by_tensor("weight_norms", slice(-6, None))
    # Zeros at the start are sound if the units then part.
    for step, table, norms in first + (last[-1:] if len(last) == 6 else []):
        rows = zip(table["names"], table["depths"], norms, strict=True)
        live, found = {n for n, depth, norm in rows if depth and norm > 0}, shares.get(step, {})
        names = [name for name, share in found.items() if share >= _IDENTICAL and name in live]
        if names:
            message = f"The units of {listed(layers_of(names))} all have the same weights."
            share = Dated(found[names[0]], [step])
            evidence: dict[str, Any] = {"tensors": names, "identical_share": share}
            return finding("bad_init", "error", min(shares), names[0], message, **evidence)
    return None


def zero_gradient(run: Run) -> Finding | None:
    """The graph reaches these matrices, and what arrives has been zero at every inspection."""
    seen, inspections = dict(run.before_nan("silent")), run.by_tensor("gradient_norms")
    if len(inspections) < 12 or not all(inspection.step in seen for inspection in inspections):
        return None
    table = inspections[-1].table
    rows = zip(table["names"], table["in_layer"], strict=True)
    names = [n for n, in_layer in rows if in_layer and all(n in each for each in seen.values())]
    if not names:
        return None
    message = (
        f"The gradient of {listed(names)} is exactly zero at every inspected step, though the loss "
        "is computed from them. A mask, a factor of zero or a softmax over one entry hides them."
    )
    return finding(
        "zero_gradient", "warning", min(seen), layer_of(names[0]), message, tensors=names
    )


def weights_collapse(run: Run) -> Finding | None:
    inspections, state = run.by_tensor("weight_norms"), progress(run)
    if len(inspections) < 2 or state.span < 50 or not state.is_stalled(0.7):
        return None
    first, last = inspections[0].by_name(), inspections[-1]
    pairs = zip(last.by_name().items(), last.matrices, strict=True)
    left = median([norm / first[n] for (n, norm), is_matrix in pairs if is_matrix and first.get(n)])
    # Without a penalty, they shrink where the inputs say nothing.
    has_penalty = any(seen["decays"] for _, seen in run.seen("optimizer"))
    has_penalty |= any(
        seen["count"] > seen["without_gradient"] + 1 for _, seen in run.seen("terms")
    )
    if not (left < _COLLAPSED and has_penalty):
        return None
    message = (
        f"The weights have shrunk to {left:.1%} of their first size while the loss stalls: weight "
        "decay, or another penalty, outweighs the gradient."
    )
    evidence = {"remaining": Dated(left, [last.step]), "keys": ["d2init", "mini_batch_loss"]}
    return finding("weights_collapse", "warning", inspections[0].step, None, message, **evidence)


def _histories(run: Run, share: str) -> dict[str, list[tuple[int, dict[str, Any]]]]:
    histories: dict[str, list[tuple[int, dict[str, Any]]]] = {}
    for step, layers in run.before_nan("units"):
        for name, layer in layers.items():
            if share in layer and layer["rows"] >= 16:
                histories.setdefault(name, []).append((step, layer))
    return {name: history for name, history in histories.items() if len(history) >= 3}


def _about_units(
    code: str, key: str, found: dict[str, list[tuple[int, dict[str, Any]]]], least: float, verb: str
) -> Finding | None:
    if not found:
        return None
    name, history = next(iter(found.items()))
    step = next((step for step, layer in history if layer[key] >= least), history[0][0])
    last, layer = history[-1]
    message = f"{layer[key]:.0%} of the {layer['units']} {layer['kind']} units after {name} {verb}."
    if len(found) > 1:
        message += f" So it is after {listed([*found][1:])}."
    share = Dated(layer[key], [last])
    evidence = {f"{key}_share": share, "units": layer["units"], "layers": list(found)}
    return finding(code, "warning", step, name, message, **evidence)


def dead_units(run: Run) -> Finding | None:
    # For one and the same input, any layer is half silent.
    batches = [inputs["batch"] for _, inputs in run.seen("inputs")[-3:]]
    if batches and all(batch and batch["min"] == batch["max"] for batch in batches):
        return None
    stalled, found = progress(run).is_stalled(0.7), {}
    for name, history in _histories(run, "dead").items():
        lately, layer = min(seen["dead"] for _, seen in history[-2:]), history[-1][1]
        # By chance, a narrow layer can lose a larger share.
        unusual = max(_DEAD_AT_START, 0.5 + 1.25 / math.sqrt(layer["units"] or 1))
        born_dead = median([seen["dead"] for _, seen in history[:5]]) >= unusual
        least = unusual if born_dead else max(unusual, _DEAD_IF_STALLED if stalled else _DEAD)
        least = min(least, 1.0)
        if lately >= least and layer["rows"] >= 64:
            found[name] = history
    return _about_units("dead_units", "dead", found, _DEAD_AT_START, "never fire")


def saturated_units(run: Run) -> Finding | None:
    stalled, found = progress(run).is_stalled(0.7), {}
    for name, history in _histories(run, "saturated").items():
        shares = [seen["saturated"] for _, seen in history]
        early, lately = median(shares[:2]), median(shares[-3:])
        if min(early, lately) >= _SATURATED_AT_START or (stalled and lately >= _SATURATED):
            found[name] = history
    verb = "sit in the flat tails, where no gradient passes"
    return _about_units("saturated_units", "saturated", found, _SATURATED_AT_START, verb)


def _profile(inspection: Inspection) -> list[tuple[str, float]]:
    """The largest gradient at each depth, from the loss to the input."""
    largest: dict[int, tuple[str, float]] = {}
    _, table, norms = inspection
    rows = zip(table["names"], table["depths"], table["in_layer"], norms, strict=True)
    for name, depth, in_layer, norm in rows:
        if in_layer and depth is not None and largest.get(depth, ("", 0))[1] < norm < math.inf:
            largest[depth] = name, float(norm)
    return [largest[depth] for depth in sorted(largest)]


def vanishing_gradients(run: Run) -> Finding | None:
    state = progress(run)
    if state.span < 25 or state.fall > 0.05 or not state.is_stalled(0.8):
        return None
    inspections = run.by_tensor("gradient_norms", slice(None, 24))
    profiles = [(i.step, profile) for i in inspections if len(profile := _profile(i)) >= 3]
    ratios = [float(relative_norms([norm for _, norm in profile])[-1]) for _, profile in profiles]
    ratio = median(ratios)
    if len(profiles) < 3 or not 0 < ratio < VANISHING_RATIO:
        return None
    typical, profile = profiles[int(np.argsort(ratios)[len(ratios) // 2])]
    # A fall at one layer alone is that layer's fault.
    falls = [math.log(above) - math.log(below) for (_, above), (_, below) in pairwise(profile)]
    if max(falls) > 0.7 * sum(falls):
        return None
    (last, top), (first, bottom) = profile[0], profile[-1]
    return finding(
        "vanishing_gradients",
        "warning",
        next(step for (step, _), r in zip(profiles, ratios, strict=True) if r < VANISHING_RATIO),
        layer_of(first),
        f"The gradient falls from {top:.2g} in {layer_of(last)} to {bottom:.2g} in "
        f"{layer_of(first)}, over {len(profile)} layers, and the loss has stalled.",
        ratio=Dated(ratio, dict(profiles)),
        gradient_at_input=Dated(bottom, [typical]),
        gradient_at_output=Dated(top, [typical]),
        keys=["grad_norm", "mini_batch_loss"],
    )
