"""Each tensor of a batch or an output in one line."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cockpit.capture.trees import named_tensors
from cockpit.checks.moments import ProbeResult, Summary, summarise
from cockpit.probes.messages import announced


class Summaries(dict[str, Summary], ProbeResult):
    """The tensors of a batch or an output, by their path in it."""

    @property
    def ok(self) -> bool:
        """Whether every value is finite."""
        return all(one.ok for one in self.values())

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.values()))


def summary(value: Any, name: str = "", *, quiet: bool = False) -> Any:
    """Describe a tensor in one line: type, shape, device, range, moments, zeros, NaN and Inf.

    Args:
        value: A tensor or a NumPy array. Or anything that holds tensors, such as a batch, a model's
            output or a state dict, for one line each.
        name: Starts the line.
        quiet: Log nothing.

    Returns:
        A `Summary` for a tensor or an array, and else `Summaries`.
    """
    if isinstance(value, (np.ndarray, np.generic)):
        value = torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
    if isinstance(value, Tensor):
        return announced(summarise(value, name), quiet)
    found = Summaries({path: summarise(one, path) for path, one in named_tensors(value, name)})
    if not found:
        hint = "; pass its state_dict()" if isinstance(value, torch.nn.Module) else ""
        raise TypeError(f"summary found no tensor in this {type(value).__name__}{hint}")
    return announced(found, quiet)
