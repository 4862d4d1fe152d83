"""An example's output depends on no other example, nor on its place or its padding."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cockpit.checks.experiments import Edit, Experiments, difference, spread_of
from cockpit.checks.row_hashes import hash_rows, some_columns
from cockpit.checks.sequences import Padding
from cockpit.errors import Skip, raise_if_exhausted
from cockpit.internals import BatchNorm

Reading = Callable[[Tensor], Tensor]

_MIXES_BY_DESIGN = re.compile("moe|expert|router|minibatch|stddev", re.I)
GRAPH = "the rows look like the nodes of a graph, which mix by design"


def require_own_statistics(model: nn.Module) -> None:
    if any(isinstance(m, BatchNorm) and m.running_mean is None for m in model.modules()):
        raise Skip("a BatchNorm without running statistics mixes samples by design")


def mixing(experiments: Experiments, axis: int | None, state: Iterable[Tensor]) -> dict[str, Any]:
    """Every other example is replaced by the one before it, so that ids and masks stay valid.

    Args:
        axis: That of the examples in the main input, if it is known.
        state: The model's own tensors, if all of the data is one batch. They may hold edges.

    Returns:
        The batch's `axis`, its `rows`, those `kept`, how many of them `moved`, and `where`.
    """
    x, shape = experiments.input, experiments.plain.shape
    if axis is None and x.ndim > 1 and not _readings(shape, len(x), 0):
        axis = 1
    size = x.shape[axis or 0]
    moved, edit = _moved_rows(experiments, axis or 0)
    found = {"axis": axis or 0, "rows": size, "kept": (size + 1) // 2, "moved": moved}
    if not moved:
        return found | {"where": None}
    if shape[:2] == (size, size) and _compares_pairs(experiments, axis or 0):
        raise Skip("the output has an entry for each pair of samples")
    others = [t for place, t in enumerate(experiments.tensors) if place != experiments.main]
    if any(_holds_edges(t, x) for t in (*others, *state)):
        raise Skip(GRAPH)
    if _is_context(experiments, axis or 0):
        raise Skip("the outputs belong to the rows of another input, and this one is their context")
    if axis is None:
        _require_examples_first(experiments)

    def kept_rows(tensor: Tensor) -> Tensor | None:
        dims = [d for d in (axis or 0, 0, 1) if tensor.shape[d : d + 1] == (size,)]
        return tensor.movedim(dims[0], 0)[::2] if dims else None

    origin = experiments.origin(edit, kept_rows)
    if origin is not None:
        kind = type(origin.module).__name__
        if any(map(_MIXES_BY_DESIGN.search, (kind, *origin.module._modules))):
            raise Skip(f"{origin.name or 'the model'}, a {kind}, mixes samples by design")
    return found | {"where": origin and (origin.name or None)}


def _moved_rows(experiments: Experiments, axis: int, place: int | None = None) -> tuple[int, Edit]:
    """With a `place`, only that tensor of the batch is changed."""
    x, before = experiments.tensors[experiments.main if place is None else place], experiments.plain
    if (size := x.shape[axis]) < 2:
        raise Skip("a batch holds one sample")
    if not (readings := _readings(before.shape, size, axis)):
        raise Skip(f"the output, of shape {tuple(before.shape)}, has no row for each sample")
    edit = taking(size, axis, torch.arange(size, device="cpu") // 2 * 2)
    # A square mask could pass for a tensor with a row for each.
    if place is not None or x.shape.count(size) > 1:
        edit = _only(edit, experiments.main if place is None else place)
    after, counts = experiments.run(edit), []
    if after.shape != before.shape:
        raise Skip("the shape of the output depends on the data")
    for read in readings:
        change = difference(read(after), read(before))
        if not change.any():
            raise Skip("changing a sample does not change the output")
        counts.append(int(experiments.moved(change[::2], spread_of(read(before))).sum()))
    return min(counts), edit


def documents_mix(experiments: Experiments) -> bool:
    """Where positions start again within a row, whether a later document sees the first."""
    x, others = experiments.input, experiments.tensors
    tables = (t.cpu() for t in others if t is not x and t.shape == x.shape[:2] and t.ndim == 2)
    for positions in (t for t in tables if t.dtype in (torch.int32, torch.int64)):
        restarts = (positions[:, 1:] == 0) & (positions[:, :-1] > 0)
        documents = F.pad(restarts, (1, 0)).cumsum(1)
        # Padding has no positions that count up.
        later = (documents > 0) & (positions > 0)
        if later.any() and ((positions.diff() == 1) | (positions[:, 1:] == 0)).all():
            break
    else:
        raise Skip("no row holds several documents with positions of their own")
    is_changed = ((documents == 0) & (positions > 0)).to(x.device)

    def edit(place: int, tensor: Tensor) -> Tensor:
        chosen = is_changed.view(*is_changed.shape, *[1] * (x.ndim - 2))
        return tensor.roll(1, 1).where(chosen, tensor) if place == experiments.main else tensor

    before, after = (
        t.reshape(*later.shape, -1) for t in (experiments.plain, experiments.run(edit))
    )
    change = difference(after, before)[later]
    return bool(experiments.moved(change, spread_of(before.flatten(0, 1))).any())


def distinct_outputs(experiments: Experiments, axis: int) -> dict[str, int]:
    """How many different `inputs` the batch has, and how many different `outputs` they get."""
    size, plain = experiments.input.shape[axis], experiments.plain
    if not (readings := _readings(plain.shape, size, axis)):
        raise Skip(f"the output, of shape {tuple(plain.shape)}, has no row for each sample")
    if plain.dtype.itemsize <= 2 and plain.numel() < 4 * size:
        raise Skip("outputs of so few bits agree by chance")
    inputs, outputs = experiments.input.movedim(axis, 0), [read(plain) for read in readings]
    return {
        "inputs": len(set(hash_rows([some_columns(inputs, 2**14)]))),
        "outputs": max(len(set(hash_rows([some_columns(rows, 1024)]))) for rows in outputs),
    }


def order_matters(experiments: Experiments, axis: int) -> bool:
    """Whether reversing the sequences does more to the output than to reverse it too."""
    x, time_axis, plain = experiments.input, 1 - axis, experiments.plain
    if x.ndim != 2 + x.is_floating_point() or not _is_ordered(x.movedim(time_axis, 0)):
        raise Skip("the input is no sequence whose order says something")
    if _is_sorted(x.movedim(time_axis, 0)):
        raise Skip("each row is sorted, as the members of a set often are")

    def reverse(_place: int, tensor: Tensor) -> Tensor:
        return tensor.flip(time_axis) if tensor.shape[:2] == x.shape[:2] else tensor

    after, size = experiments.run(reverse), x.shape[axis]
    spread = min(spread_of(read(plain)) for read in _readings(plain.shape, size, axis))
    back = [after.flip(d) for d, n in enumerate(after.shape) if n == x.shape[time_axis]]
    changes = (difference(each.flatten(), plain.flatten()) for each in (after, *back))
    # Positions that start small still change the output by more than rounding does.
    return plain.dtype.itemsize <= 2 or all(change > 1e-4 * spread for change in changes)


def _only(edit: Edit, chosen: int) -> Edit:
    return lambda place, tensor: edit(place, tensor) if place == chosen else tensor


def taking(size: int, axis: int, rows: Tensor) -> Edit:
    """These examples, in each tensor of the batch that has an axis for all `size` of them."""

    def edit(_place: int, tensor: Tensor) -> Tensor:
        dims = [dim for dim in (axis, 0, 1) if tensor.shape[dim : dim + 1] == (size,)]
        is_dense = tensor.layout == torch.strided
        return tensor.index_select(dims[0], rows.to(tensor.device)) if dims and is_dense else tensor

    return edit


def _readings(shape: torch.Size, size: int, axis: int) -> list[Reading]:
    """Each way in which the output could hold one row for each sample."""
    found: list[Reading] = []
    for dim in range(min(len(shape), 2)):
        if shape[dim] == size and (dim == axis or len(shape) > 2 or not found):
            found.append(lambda t, dim=dim: t.movedim(dim, 0).reshape(size, -1))  # type: ignore[misc]
    if shape[0] > size and shape[0] % size == 0:
        found.append(lambda t: t.reshape(size, -1))
        found.append(lambda t: t.unflatten(0, (-1, size)).movedim(1, 0).reshape(size, -1))
    return found


def _compares_pairs(experiments: Experiments, axis: int) -> bool:
    """As opposed to having as many classes as samples."""
    fewer = experiments.input.shape[axis] - 1
    try:
        shape = experiments.run(taking(fewer + 1, axis, torch.arange(fewer, device="cpu"))).shape
    except Exception as error:
        raise_if_exhausted(error)
        return len(experiments.tensors) > 1
    return shape[:2] == (fewer, fewer)


def _is_context(experiments: Experiments, axis: int) -> bool:
    """As the support set of an episode is, for queries that stay apart."""
    x = experiments.input
    for place, other in enumerate(experiments.tensors):
        is_alike = other.shape[1:] == x.shape[1:] and other.dtype == x.dtype
        if place != experiments.main and is_alike and x.ndim > 1 and x.is_floating_point():
            with suppress(Skip):
                if not _moved_rows(experiments, axis, place)[0]:
                    return True
    return False


def _holds_edges(tensor: Tensor, x: Tensor) -> bool:
    """An adjacency matrix, a list of edges, or the number of each row's graph."""
    if isinstance(tensor, nn.Parameter) or x.ndim > 3:
        return False
    if tensor.layout != torch.strided or tensor.shape[:2] == (len(x), len(x)) != x.shape[:2]:
        return True
    if tensor.dtype not in (torch.int32, torch.int64) or not tensor.numel():
        return False
    if tensor.shape == (len(x),):
        return bool((tensor.diff() >= 0).all()) and x.ndim == 2
    return tensor.ndim <= 2 and len(x) not in tensor.shape and int(tensor.max()) < len(x)


def _require_examples_first(experiments: Experiments) -> None:
    """Axis 0 may be time, along which a model is meant to mix."""
    x, shape = experiments.input, experiments.plain.shape
    if _is_ordered(x) or (x.ndim == 1 and not x.is_floating_point()):
        raise Skip("the rows look like the steps of one sequence")
    if x.ndim == 1 or _is_ordered(x.transpose(0, 1)):
        return
    try:
        is_apart = not _moved_rows(experiments, 1)[0]
    except Skip:
        is_apart = x.shape[1] == 1 and x.ndim <= 3 and shape[1:2] == (1,) and len(shape) > 2
    if is_apart:
        raise Skip("rows mix along axis 0 and not along axis 1, as is right if time comes first")


def _is_ordered(x: Tensor) -> bool:
    """Whether neighbours along the first axis resemble each other more than other rows do."""
    if len(x) < 4:
        return False
    if not x.is_floating_point():  # Of tokens, some pairs are common.
        table = x.reshape(len(x), -1).cpu().long()
        pairs = (table * 2**24 + table.roll(lag, 0) for lag in (1, len(x) // 2))
        adjacent, distant = (len(each.unique()) for each in pairs)
        return table.numel() >= 128 and adjacent < 0.85 * distant
    rows = some_columns(x, 1024).float()
    near, far = (difference(rows[lag:], rows[:-lag]).mean() for lag in (1, len(x) // 2))
    return bool(near < 0.75 * far)


def _is_sorted(x: Tensor) -> bool:
    """Whether ids only rise, or only fall, along the first axis. The commonest may be padding."""
    if x.is_floating_point():
        return False
    ids = x.cpu().long()
    is_real = ids != ids.flatten().mode().values
    steps = ids.diff(dim=0)[is_real[1:] & is_real[:-1]]
    return bool((steps >= 0).all() or (steps <= 0).all())


class Twins:
    """A batch of one example and its copy. Make it only where examples do not mix.

    Attributes:
        spread: The typical difference between the outputs of two examples.
    """

    def __init__(self, experiments: Experiments, axis: int, padding: Padding | None) -> None:
        self._experiments, self._axis, plain = experiments, axis, experiments.plain
        size = experiments.input.shape[axis]
        self._padding = padding if padding and padding.time_axis != axis else None
        self._row = size // 2
        if self._padding is not None:
            lengths = (~self._padding.mask).sum(1)
            self._row = int(lengths.where(lengths >= 2, 2**62).argmin())
        self._edit = taking(size, axis, torch.tensor([self._row] * 2, device="cpu"))
        self.spread = min(spread_of(read(plain)) for read in _readings(plain.shape, size, axis))
        with experiments.model() as model:
            self._output, again = model(self._edit), model(self._edit)
        if experiments.moved(difference(again.flatten(), self._output.flatten()), self.spread):
            raise Skip("the model draws random numbers or keeps a state, also in eval mode")
        if self._output.numel() * size != 2 * plain.numel():
            raise Skip("the output has no row for each sample")

    def place(self) -> float:
        """The difference between the two, as a share of the spread. 0 if there is none."""
        rows = [read(self._output) for read in _readings(self._output.shape, 2, self._axis)]
        return self._share(min(difference(*pair) for pair in rows))

    def padding(self) -> dict[str, Any]:
        """What it does to the output to cut the padding off."""
        if (padding := self._padding) is None:
            raise Skip("the batch has no padding")
        length = padding.mask.shape[1]
        real = int((~padding.mask[self._row]).sum())
        # Without a mask, the first of the run may be a token that ends the sequence.
        kept = real + (not padding.is_told)
        start = length - kept if padding.is_left else 0

        def trim(place: int, tensor: Tensor) -> Tensor:
            tensor = self._edit(place, tensor)
            is_main = place == self._experiments.main
            dims = [padding.time_axis] if is_main else _axes_of_time(tensor, length, start, kept)
            for dim in dims:
                tensor = tensor.narrow(dim, start, kept)
            return tensor

        if kept >= length:
            raise Skip("the batch has no padding")
        padded, trimmed = self._output, self._experiments.run(trim)
        if padded.ndim == 2 and len(padded) != len(trimmed):
            shape = (2, -1) if padding.time_axis else (-1, 2)
            padded, trimmed = padded.unflatten(0, shape), trimmed.unflatten(0, shape)
        for dim, (before, after) in enumerate(zip(padded.shape, trimmed.shape, strict=True)):
            if before != after:
                shared = max(after - (kept - real), 1)
                padded, trimmed = (
                    t.narrow(dim, -shared if padding.is_left else 0, shared)
                    for t in (padded, trimmed)
                )
        change = self._share(difference(padded.flatten(), trimmed.flatten()))
        return {"change": change, "cut": length - kept, "length": length, "told": padding.is_told}

    def _share(self, change: Tensor) -> float:
        is_real = self.spread > 0 and self._experiments.moved(change, self.spread)
        return float(change) / self.spread if is_real else 0.0


def _axes_of_time(tensor: Tensor, length: int, start: int, kept: int) -> list[int]:
    """Of masks, positions and labels. Another sequence of the same length must stay whole."""
    dims = [dim for dim, size in enumerate(tensor.shape) if size == length]
    if len(dims) != 1 or tensor.dtype == torch.bool:
        return dims
    cut = tensor.narrow(dims[0], 0 if start else kept, length - kept).diff(dim=dims[0])
    return dims if len(cut.unique()) <= 1 else []
