"""The size and the state of each layer's gradient."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from cockpit import text
from cockpit.capture.wrappers import module_names
from cockpit.checks.moments import ProbeResult, has_values, moments
from cockpit.checks.rerun import Loss, checked_loss, checked_model, loss_of, rehearsal
from cockpit.diagnosis.thresholds import is_exploding, is_vanishing, scale_of_loss
from cockpit.probes.messages import announced


@dataclass(frozen=True)
class LayerGradient:
    """The gradient of a module's own parameters. The numbers are None where there is none.

    Attributes:
        status: "ok", "frozen", "no values", "missing", "non-finite", "zero", "vanishing" or
            "exploding".
        norm: Euclidean. It is NaN or Inf if a value is, and so are the next three.
        rms: The root mean square.
        largest: The largest magnitude.
        ratio: The norm over that of the parameters.
        zeros: How many of the `count` values are zero.
        missing: The trainable parameters that have no gradient.
    """

    name: str
    status: str
    norm: float | None = None
    rms: float | None = None
    largest: float | None = None
    ratio: float | None = None
    zeros: int = 0
    count: int = 0
    missing: tuple[str, ...] = ()


class Gradients(dict[str, LayerGradient], ProbeResult):
    """The layers' gradients, by the module's name."""

    @property
    def norm(self) -> float | None:
        """Of the whole gradient, if there is one. A parameter that layers share counts once."""
        if not (norms := [layer.norm for layer in self.values() if layer.norm is not None]):
            return None
        return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)

    @property
    def problems(self) -> list[LayerGradient]:
        """The layers whose status calls for a look."""
        return [one for one in self.values() if one.status not in ("ok", "frozen", "no values")]

    @property
    def ok(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def __repr__(self) -> str:
        if not self:
            return "The model has no parameters."
        if self.problems and self.norm is None:
            return "No parameter has a gradient: look right after backward(), or pass a batch."
        rows = [("layer", "norm", "rms", "largest", "grad/weight", "zero", "status")]
        for layer in self.values():
            numbers = map(text.number, (layer.norm, layer.rms, layer.largest, layer.ratio))
            zeros = text.share(layer.zeros, layer.count) if layer.count else "-"
            which = f" ({text.listed(layer.missing)})" if layer.missing and layer.count else ""
            rows.append((layer.name or "(model)", *numbers, zeros, layer.status + which))  # type: ignore[arg-type]
        verdict = f"{len(self.problems)} of {text.counted(len(self), 'layer')} to look at"
        total = f"Total norm {text.number(self.norm)}" + ("." if self.ok else f"; {verdict}.")
        return text.table(rows, right=range(1, 6)) + ("" if self.norm is None else f"\n{total}")


def _layer(
    name: str, own: Mapping[str, Tensor], found: Mapping[str, Tensor | None], scale: float
) -> LayerGradient:
    if not all(map(has_values, own.values())):
        return LayerGradient(name, "no values")
    pairs = [(p, g) for path, p in own.items() if (g := found.get(path)) is not None and p.numel()]
    missing = tuple(n for n, p in own.items() if p.requires_grad and found.get(n) is None)
    if not pairs:
        idle = "no values" if any(p.requires_grad for p in own.values()) else "frozen"
        return LayerGradient(name, "missing" if missing else idle, missing=missing)
    parts = [moments(gradient) for _, gradient in pairs]
    count, zeros = sum(part.count for part in parts), sum(part.zeros for part in parts)
    norm, largest = math.hypot(*(part.norm for part in parts)), max(part.largest for part in parts)
    if any(part.nans or part.infs for part in parts):
        norm = largest = math.nan if any(part.nans for part in parts) else math.inf
    rms, weights = norm / math.sqrt(count), [moments(parameter) for parameter, _ in pairs]
    length = (
        math.nan
        if any(w.nans or w.infs for w in weights)
        else math.hypot(*(w.norm for w in weights))
    )
    signs = {
        "non-finite": not math.isfinite(norm),
        "missing": bool(missing),
        "zero": zeros == count,
        "exploding": bool(is_exploding(norm, scale)),
    }
    status = next((sign for sign, shows in signs.items() if shows), "ok")
    ratio = norm / length if length else None
    return LayerGradient(name, status, norm, rms, largest, ratio, zeros, count, missing)


def _by_layer(
    model: nn.Module, found: Mapping[str, Tensor | None] | None = None, scale: float = 1.0
) -> Gradients:
    report = Gradients()
    seen: set[int] = set()
    for module, name in module_names(model).items():
        own = {n: p for n, p in module.named_parameters(name, recurse=False) if id(p) not in seen}
        seen.update(map(id, own.values()))
        if own:
            held = found if found is not None else {n: p.grad for n, p in own.items()}
            report[name] = _layer(name, own, held, scale)
    norms = [math.nan if layer.norm is None else layer.norm for layer in report.values()]
    for layer, vanishes in zip(list(report.values()), is_vanishing(norms, scale), strict=True):
        if vanishes and layer.status == "ok":
            report[layer.name] = replace(layer, status="vanishing")
    return report


def gradients(
    model: nn.Module, /, *args: Any, loss: Loss | None = None, quiet: bool = False, **kwargs: Any
) -> Gradients:
    """Report each layer's gradient: its size, and whether it is missing, zero, tiny, huge or NaN.

    Without a batch, this reads the gradients that the parameters hold. With one, it takes them on a
    copy of the model's state.

    Args:
        model: A parameter that layers share is listed with the first.
        *args: The model's arguments.
        loss: From the model's output to the loss. By default the output's `loss` field.
        quiet: Log nothing.
        **kwargs: The model's keyword arguments.
    """
    if checked_loss(loss) is None and not (args or kwargs):
        return announced(_by_layer(checked_model(model)), quiet)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        rehearsal(model, args, kwargs, loss) as stage,
    ):
        value = loss_of(stage.call(), loss)
        if value is None:
            raise ValueError("the model returns no loss: pass loss=lambda output: ...")
        found = stage.gradients(value)
        scale = scale_of_loss(value.item()) if has_values(value) else 1.0
        report = _by_layer(stage.model, found, scale)
    return announced(report, quiet)
