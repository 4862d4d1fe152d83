"""A tensor in one line."""

from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from cockpit import text
from cockpit.checks.moments import Moments, Shape, has_values, moments, shape_of


class ProbeResult:
    """What a probe returns. Its repr is its message."""

    @property
    def ok(self) -> bool:
        """Whether the probe saw nothing wrong. If it did, the message is a warning."""
        return True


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
