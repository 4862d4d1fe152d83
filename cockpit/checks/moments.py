"""The values in a tensor of any kind, and their statistics, in float64 and a piece at a time."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from cockpit import text
from cockpit.vectors import stored_values, widest

Shape = tuple[int | None, ...]


def shape_of(tensor: Tensor) -> Shape | None:
    """None for a lazy parameter, and in place of each ragged axis of a nested tensor."""
    if is_lazy(tensor):
        return None
    if not tensor.is_nested:
        return tuple(tensor.shape)
    parts = tensor.unbind()
    axes = zip(*(part.shape for part in parts), strict=True)
    return (len(parts), *(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes))


def has_values(tensor: Tensor) -> bool:
    return not (is_lazy(tensor) or tensor.is_meta)


def non_finite_kind(tensor: Tensor) -> str | None:
    """The worse of "NaN" and "Inf" that the tensor holds."""
    if not (has_values(tensor) and (tensor.is_floating_point() or tensor.is_complex())):
        return None
    values = stored_values(tensor.detach())
    if values.element_size() == 1:  # float8 has few kernels
        values = values.float()
    if values.isfinite().all():
        return None
    return "NaN" if values.isnan().any() else "Inf"


def is_plain(tensor: Tensor) -> bool:
    """Whether it holds real numbers in the usual layout."""
    unusual = tensor.is_nested or tensor.is_complex() or tensor.is_meta or tensor.is_quantized
    return tensor.layout == torch.strided and tensor.numel() > 0 and not unusual


_PIECE, _MOST_VALUES = 2**20, 2**17
MOST_CHANNELS = 16


@dataclass(frozen=True, repr=False)
class Moments:
    count: int = 0
    nans: int = 0
    infs: int = 0
    zeros: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None

    @property
    def largest(self) -> float:
        return max(abs(self.min or 0), abs(self.max or 0))

    @property
    def rms(self) -> float:
        return math.hypot(self.mean or 0, self.std or 0)

    @property
    def norm(self) -> float:
        return self.rms * math.sqrt(self.count - self.nans - self.infs)


class ColumnMoments(NamedTuple):
    """An entry for each column, on the CPU. The last two are NaN where no value is finite."""

    finite: Tensor
    nans: Tensor
    zeros: Tensor
    min: Tensor
    max: Tensor
    mean: Tensor
    std: Tensor


def _pieces(table: Tensor) -> Iterator[tuple[Tensor, Tensor | int]]:
    """Some rows, with NaN for all that is not finite, and how many were NaN before."""
    for piece in table.split(max(1, _PIECE // table.shape[1])) if len(table) else ():
        piece = piece if widest(piece.device) == torch.float64 else piece.cpu()
        piece = piece.to(torch.complex128 if piece.is_complex() else torch.float64)
        values = piece.abs() if piece.is_complex() else piece
        if values.sum().isfinite():  # the mask is slow, and mostly needless
            yield values, 0
        else:
            yield values.where(values.isfinite(), math.nan), piece.isnan().sum(0).cpu()


def column_moments(table: Tensor, left_out: int = 0) -> ColumnMoments:
    """Complex values count by their magnitude. The deviation is that of the population.

    Each column has `left_out` more zeros, as a sparse tensor has.
    """
    finite, nans, zeros = (
        torch.full(table.shape[1:], n, device="cpu") for n in (left_out, 0, left_out)
    )
    low = torch.full_like(finite, 0 if left_out else math.inf, dtype=torch.float64)
    high = 0 - low
    for piece, missing in _pieces(table):
        nans += missing
        finite += len(piece) - piece.isnan().sum(0).cpu()
        zeros += (piece == 0).sum(0).cpu()
        low = low.minimum(piece.nan_to_num(math.inf).amin(0).cpu())
        high = high.maximum(piece.nan_to_num(-math.inf).amax(0).cpu())
    # A power of two scales without rounding, and keeps squares from overflowing or vanishing.
    unit = (high.maximum(-low).frexp().exponent - 1).clamp_min(-1000).double().exp2()

    def total(shift: Tensor, power: int) -> Tensor:
        parts = (
            ((p / unit.to(p) - shift.to(p)) ** power).nansum(0).cpu() for p, _ in _pieces(table)
        )
        return sum(parts, left_out * (-shift) ** power)

    mean = (total(torch.zeros_like(unit), 1) / finite).clamp(low / unit, high / unit)
    deviation = (total(mean, 2) / finite).sqrt()
    return ColumnMoments(finite, nans, zeros, low, high, unit * mean, unit * deviation)


def moments(tensor: Tensor) -> Moments:
    """Of all its values, whatever its layout."""
    values, count = stored_values(tensor.detach()).reshape(-1, 1), tensor.numel()
    left_out = count - len(values)
    finite, nans, zeros, low, high, mean, std = (
        t.tolist()[0] for t in column_moments(values, left_out)
    )
    if not finite:
        return Moments(count, nans, count - nans)
    if not (values.is_floating_point() or values.is_complex()):
        low, high = int(low), int(high)
        if max(-low, high) >= 2**53:  # beyond the whole numbers of float64
            exact = values.cpu().numpy()
            ends = [int(exact.min()), int(exact.max()), *([0] if left_out else [])]
            low, high = min(ends), max(ends)
    return Moments(count, nans, count - finite - nans, zeros, low, high, mean, std)


def feature_axis(batch: Tensor) -> int | None:
    """That of a sequence's features or an image's channels. 0 for a table, None if unclear."""
    if batch.ndim <= 2:
        return 0
    if batch.ndim == 3 and batch.shape[2] <= MOST_CHANNELS:
        return 2
    return 1 if batch.shape[1] <= MOST_CHANNELS else None


def as_columns(tensor: Tensor, axis: int) -> Tensor:
    """Shape (values, features), with the features of `axis`. With 0, each entry is a feature."""
    if axis == 0:
        return tensor.reshape(len(tensor), -1)
    return tensor.movedim(axis, -1).flatten(0, -2)


def first_rows(tensor: Tensor, most_values: int = _MOST_VALUES) -> Tensor:
    if tensor.ndim == 0 or tensor.numel() <= most_values:
        return tensor
    return tensor[: max(1, most_values * len(tensor) // tensor.numel())]


def size_of(tensor: Tensor) -> dict[str, Any]:
    """As the log keeps it: with the root mean square of its largest column, feature or channel."""
    values = first_rows(tensor.detach()).cpu()  # one wait, not one for each number
    whole = moments(values)
    found = {"mean": whole.mean, "rms": whole.rms, "min": whole.min, "max": whole.max}
    if whole.mean is None:
        found = dict.fromkeys(found, math.nan)
    column, largest = None, found["rms"]
    if values.ndim > 1 and (axis := feature_axis(values)) is not None:
        table = as_columns(values, axis)
        if len(table) > 1:
            columns = column_moments(table)
            sizes = columns.mean.hypot(columns.std).nan_to_num(0)
            column, largest = int(sizes.argmax()), float(sizes.max())
    return {**found, "column": column, "column_rms": largest}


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
