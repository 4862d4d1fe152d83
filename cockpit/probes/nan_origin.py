"""Where the NaN or the Inf in a loss or a gradient comes from."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from cockpit.checks.contents import has_values, named_arguments, named_tensors
from cockpit.errors import reason_of
from cockpit.probes.messages import ProbeResult, announced
from cockpit.probes.origins import Origin, Tracer, Trail
from cockpit.probes.rehearsal import (
    Loss,
    Rehearsal,
    checked_loss,
    loss_of,
    rehearsal,
    sum_of,
)


@dataclass(frozen=True, repr=False)
class NanReport(ProbeResult):
    """The way of a NaN or an Inf.

    Attributes:
        subject: What is not finite, such as "the loss". If all is finite, what was looked at.
        trail: Where it arose and, for an Inf, where that then turned into NaN.
    """

    subject: str
    trail: Trail = ()

    @property
    def ok(self) -> bool:
        """Whether all was finite."""
        return not self.trail

    @property
    def origin(self) -> Origin | None:
        """The place to look at: the first of the trail that is not a mask's own -inf."""
        return min(self.trail, key=lambda origin: origin.deliberate, default=None)

    def __repr__(self) -> str:
        if self.ok:
            return f"No NaN or Inf in {self.subject}."
        lines = [f"Not finite: {self.subject}."]
        for origin in self.trail:
            details = filter(None, [origin.line, *map(repr, origin.operands)])
            lines += [_sentence(origin), *(f"    {detail}" for detail in details)]
        return "\n".join(lines)


def _sentence(origin: Origin) -> str:
    places = {None: "the loss", "": "the model's own code"}
    place = places.get(origin.module, f"module {origin.module}")
    if origin.stage in ("forward", "backward"):
        return f"{origin.kind} arises in {place}, in the {origin.stage} pass of {origin.operation}:"
    if origin.stage == "outside":
        return f"{origin.kind} is already in a tensor that {place} takes from elsewhere:"
    return f"{origin.kind} is already in the {origin.stage} `{origin.operation}`:"


def _traced(stage: Rehearsal, tracer: Tracer, loss: Loss | None) -> NanReport:
    for name, tensor in named_arguments(stage.args, stage.kwargs):
        tracer.given("input", None, name, tensor)
    for module, prefix in stage.names.items():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            tracer.given("parameter", prefix, name, parameter)
        for name, buffer in module.named_buffers(prefix, recurse=False):
            tracer.given("buffer", prefix, name, buffer)
    try:
        with tracer:
            output = stage.call(tracer)
            value = loss_of(output, loss)
    except (RuntimeError, ValueError, AssertionError) as error:
        # Binary cross-entropy and torch.distributions refuse a NaN, and so may the user's code.
        if not tracer.last_used:
            raise
        return NanReport(
            f"a tensor in use when the code raised {reason_of(error)}".rstrip(": ."),
            tracer.last_used,
        )
    results = [("loss", value)] if value is not None else list(named_tensors(output, "output"))
    if not any(has_values(tensor) for _, tensor in results):
        return NanReport("the output, which holds no values")
    for name, tensor in results:
        if trail := tracer.trail_of(tensor):
            return NanReport(f"the {name}", trail)

    gradients = stage.gradients(sum_of(output) if value is None else value)
    parameters = stage.parameters()
    for name, gradient in reversed(gradients.items()):
        if trail := tracer.trail_of_gradient(parameters[name], name, gradient):
            return NanReport(f"the gradient of {name}", trail)
    if all(gradient is None for gradient in gradients.values()):
        return NanReport(
            f"the {'output' if value is None else 'loss'}; no parameter has a gradient"
        )
    return NanReport(
        "the output or the gradients of its sum" if value is None else "the loss or its gradients"
    )


def find_nan(
    model: nn.Module, /, *args: Any, loss: Loss | None = None, quiet: bool = False, **kwargs: Any
) -> NanReport:
    """Name the module, the operation and the line that make the loss or a gradient NaN or Inf.

    This runs `model(*args, **kwargs)` and a backward pass on a copy of the model's state, under the
    caller's autocast. Values that reach neither the loss nor a gradient are no fault.

    Args:
        model: With the weights that it had before the failing step.
        *args: The model's arguments.
        loss: From the model's output to the loss, as in `lambda output: lossfunc(output, y)`. By
            default the output's `loss` field or, without one, the sum of the output.
        quiet: Log nothing.
        **kwargs: The model's keyword arguments.
    """
    loss, tracer = checked_loss(loss), Tracer()
    with torch.inference_mode(False), torch.enable_grad(), rehearsal(model, args, kwargs) as stage:
        try:
            report = _traced(stage, tracer, loss)
        finally:
            tracer.release()
    return announced(report, quiet)
