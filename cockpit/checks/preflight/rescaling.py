"""Data that is far off scale does no harm if the model or the loss deals with it.

Each function returns the reason why it is harmless, or "" if it is not known to be.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from cockpit.capture.criteria import ElementCriterion
from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.checks.moments import moments
from cockpit.checks.preflight.layout import main_tensor
from cockpit.checks.preflight.loss_terms import loss_and_term
from cockpit.checks.preflight.sample import rows_first
from cockpit.checks.preflight.subject import Subject

_NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_NOT_COMPARED = "The loss does not compare it with the output as it is."


def model_rescales(
    subject: Subject,
    key: str,
    is_far: Callable[[Tensor], bool],
    otherwise: str,
    shuffle: Callable[[Tensor], Tensor],
) -> str:
    """Look at the first layer with weights that the columns in question reach.

    `otherwise` is the answer if there is no such layer, or no model.
    """
    with suppress(Exception):
        batch, axis = subject.usable_batches[0], subject.train.batch_axis(subject.layout)
        own = subject.layout.input_tensors(batch)[key]
        shuffled = rows_first(shuffle(rows_first(own, axis)), axis)
        changed = map_tensors(batch, lambda tensor: shuffled if tensor is own else tensor)
        before, after = _layer_inputs(subject, batch), _layer_inputs(subject, changed)
        for (name, layer, one), (_, _, other) in zip(before, after, strict=False):
            reached = (one != other) & one.isfinite()
            if not reached.any():
                continue
            if isinstance(layer, _NORMS) or not one.is_floating_point():
                return f"Layer {name} ({type(layer).__name__}) takes care of that."
            is_untouched = bool(torch.isin(one[reached][:64], own.to(one)).all())
            if (is_untouched and own.is_floating_point()) or is_far(one[reached]):
                return ""
            return f"The model rescales it before layer {name}."
    return otherwise


def target_is_harmless(subject: Subject, values: Tensor, _shuffle: Any) -> str:
    with suppress(Exception), subject.trial() as trial:
        batch = subject.usable_batches[0]
        _, term = loss_and_term(subject, trial, batch)
        size = moments(values).rms
        if term is None:
            output = main_tensor(trial.predict(trial.prepared(batch)))
            (target, *_) = subject.layout.target_tensors(batch).values()
            is_compared = output.numel() == target.numel()
            return "" if is_compared else _NOT_COMPARED
        if not isinstance(term, ElementCriterion) or term.kind == "binary":
            return _NOT_COMPARED
        if not 0.2 < moments(term.target).rms / size < 5:
            return _NOT_COMPARED
        if size > 1 and 0.3 < moments(term.prediction).rms / size < 3:
            return "The model's output is of the same size."
    return ""


def _layer_inputs(subject: Subject, batch: Any) -> list[tuple[str, nn.Module, Tensor]]:
    """What the first layers with weights, or with statistics, receive."""
    seen: list[tuple[str, nn.Module, Tensor]] = []

    def note(name: str, module: nn.Module, args: Any) -> None:
        if len(seen) < 16:
            seen.extend((name, module, tensor.clone()) for tensor in tensors_in(args)[:1])

    with subject.trial() as trial, torch.no_grad():
        for name, module in trial.model.named_modules():
            has_weights = any(weight.ndim > 1 for weight in module.parameters(recurse=False))
            is_layer = has_weights and not any(module.children())
            if is_layer or isinstance(module, (*_NORMS, nn.Linear, nn.MultiheadAttention)):
                module.register_forward_pre_hook(partial(note, name))
        trial.predict(trial.prepared(batch))
    return seen
