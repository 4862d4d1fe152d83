"""A tensor in one line."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cockpit.checks.contents import Shape, has_values, named_tensors, shape_of
from cockpit.checks.moments import Moments, moments
from cockpit.probes import text
from cockpit.probes.messages import ProbeResult, announced


@dataclass(frozen=True, repr=False, kw_only=True)
class Summary(Moments, ProbeResult):
    """One tensor. `min`, `max`, `mean` and `std` cover its finite values, and are None without any.

    Attributes:
        count: The number of values. `nans`, `infs` and `zeros` are counts too.
        shape: None for a lazy parameter, and in place of a ragged axis.
        traits: Such as "sparse_coo" or "requires_grad".
    """

    name: str
    shape: Shape | None
    dtype: torch.dtype
    device: torch.device
    traits: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether every value is finite."""
        return not (self.nans or self.infs)

    def __repr__(self) -> str:
        head = " ".join([text.typed_shape(self.dtype, self.shape), str(self.device), *self.traits])
        parts = [f"{self.name}: {head}" if self.name else head, self._values()]
        parts += [f"{n:,} {kind}" for n, kind in ((self.nans, "NaN"), (self.infs, "Inf")) if n]
        return " | ".join(filter(None, parts))

    def _values(self) -> str:
        if not self.count:
            return "empty" if 0 in (self.shape or ()) else "no values"
        if self.min is None:
            return ""
        if self.dtype == torch.bool:
            return f"{self.count - self.zeros:,} of {self.count:,} true"
        lead = "magnitude " if self.dtype.is_complex else ""
        if self.min == self.max:
            which = "" if self.count == 1 else "all " if self.ok else "finite ones "
            return f"{lead}{which}{self.min if isinstance(self.min, int) else f'{self.min:.6g}'}"
        numbers = (f"{n} {text.number(getattr(self, n))}" for n in ("min", "max", "mean", "std"))
        zeros = f", {text.share(self.zeros, self.count)} zero" if self.zeros else ""
        return lead + ", ".join(numbers) + zeros


class Summaries(dict[str, Summary], ProbeResult):
    """The tensors of a batch or an output, by their path in it."""

    @property
    def ok(self) -> bool:
        """Whether every value is finite."""
        return all(one.ok for one in self.values())

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.values()))


def summarise(tensor: Tensor, name: str = "") -> Summary:
    layout = str(tensor.layout).removeprefix("torch.").strip("_")
    traits = {
        layout: layout != "strided",
        "nested": tensor.is_nested and layout == "strided",
        "requires_grad": tensor.requires_grad,
    }
    return Summary(
        **asdict(moments(tensor) if has_values(tensor) else Moments()),
        name=name,
        shape=shape_of(tensor),
        dtype=tensor.dtype,
        device=tensor.device,
        traits=tuple(trait for trait, holds in traits.items() if holds),
    )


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
