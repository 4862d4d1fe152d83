"""What the user may say about a micro-batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from cockpit.arguments import one_of, whole_number

Closure = Callable[[], Tensor]


@dataclass(frozen=True)
class Info:
    batch_size: int | None = None
    individual_losses: Tensor | None = None
    loss: Tensor | float | None = None
    closure: Closure | None = None
    sample_ids: list[Any] | None = None
    optimizer: torch.optim.Optimizer | None = None

    @classmethod
    def parse(cls, info: Mapping[str, Any] | None) -> "Info":
        if info is None:
            return _NOTHING
        if not isinstance(info, Mapping):
            raise TypeError(f"info must be a dict, got {type(info).__name__}")
        known = [field.name for field in fields(cls)]
        for key in info:
            one_of(key, "info key", known)
        given = {key: value for key, value in info.items() if value is not None}
        if "batch_size" in given:
            given["batch_size"] = whole_number(given["batch_size"], "info['batch_size']", 1)
        if "closure" in given and not callable(given["closure"]):
            raise TypeError("info['closure'] must be a function that returns the loss")
        if "individual_losses" in given:
            losses = torch.as_tensor(given["individual_losses"]).detach()
            if losses.ndim == 0:
                raise ValueError(
                    "info['individual_losses'] is a single number; "
                    "compute one loss per sample with reduction='none'"
                )
            given["individual_losses"] = losses
        if "sample_ids" in given:
            ids = given["sample_ids"]
            given["sample_ids"] = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        return cls(**given)


_NOTHING = Info()
