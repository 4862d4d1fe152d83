"""The model, its own tensors and the batches must meet on one device."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from cockpit.capture.trees import tensors_in
from cockpit.checks.devices import census, model_tensors
from cockpit.checks.preflight.result import Result, add_finding
from cockpit.checks.preflight.subject import Subject
from cockpit.errors import Skip
from cockpit.text import listed


def check_devices(
    model: nn.Module, lossfunc: Callable[..., Any] | None, train_loader: Iterable[Any]
) -> Result:
    """Look for tensors on devices that keep the model from running.

    Batches on the CPU pass, since a training loop moves them. So does a model that is spread over
    devices and runs. The arguments are those of `preflight`.
    """
    return Subject(model, lossfunc, train_loader).run(Result("devices"), devices)


def devices(subject: Subject, result: Result) -> None:
    batch = {tensor.device for tensor in tensors_in(subject.train.first)}
    found = list(model_tensors(subject.model))
    if isinstance(subject.lossfunc, nn.Module):
        found += [(role, f"lossfunc.{n}", t) for role, n, t in model_tensors(subject.lossfunc)]
    placed, usual = census(found)
    places = {name: device for _, name, device in placed}
    own, given = _listed(places.values()), _listed(batch)
    result.values = {"model": own, "batch": given}
    result.summary = f"the model is on {own}, and the batches are on {given}"
    if len({*places.values(), *batch}) == 1:
        if torch.device("meta") in batch:
            raise Skip("everything is on the meta device, which holds no values")
        return
    weights = [weight.device for weight in subject.model.parameters()]
    # Some operations take a tensor without values and return garbage. Offloading is on purpose.
    is_offloaded = any(hasattr(module, "_hf_hook") for module in subject.model.modules())
    is_empty = torch.device("meta") in (*batch, *([] if is_offloaded else weights))
    if not (is_empty or "device" in subject.failure or "should be the same" in subject.failure):
        return
    home = next(iter(batch)) if usual is None or usual.type == "meta" else usual
    strays = [name for name, device in places.items() if device != home]
    is_part = 0 < len(strays) < len(places)
    message = f"The model is on {own}, and the batch on {given}."
    if is_part:
        message = f"{strays[0]} is on {places[strays[0]]}, and the rest of the model on {home}."
    elif not is_empty:
        message += f" With the batch moved to the model, {subject.failure}"
    fix = (
        "Move the model, the loss and each batch with .to(device). Only parameters, buffers and "
        "registered layers move with a model. One on meta needs .to_empty()."
    )
    add_finding(result, "device_mismatch", "error", strays[0] if is_part else None, message, fix)


def _listed(places: Iterable[torch.device]) -> str:
    return listed(sorted(set(map(str, places)))) or "no device"
