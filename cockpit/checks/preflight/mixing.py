"""In eval mode, one sample's output must not depend on the others in its batch."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cockpit.capture.trees import map_tensors, tensors_in
from cockpit.checks.preflight.layout import main_tensor
from cockpit.checks.preflight.result import Result, add_finding
from cockpit.checks.preflight.sample import rows_first
from cockpit.checks.preflight.subject import Subject, Trial
from cockpit.errors import Skip
from cockpit.text import counted

# Per module call: its name, and one number for each row of its first input and of its output.
Trace = list[tuple[str, Tensor, Tensor]]


def check_sample_mixing(
    model: nn.Module, lossfunc: Callable[..., Any] | None, train_loader: Iterable[Any]
) -> Result:
    """Change one sample of a batch, and see whether the outputs of the others move.

    That exposes a wrong `batch_first`, `view` in place of `permute`, or a softmax over the batch.
    The arguments are those of `preflight`.
    """
    return Subject(model, lossfunc, train_loader).run(Result("sample_mixing"), sample_mixing)


def sample_mixing(subject: Subject, result: Result) -> None:
    if subject.failure:
        raise Skip(subject.failure)
    if any(isinstance(m, _BatchNorm) and m.running_mean is None for m in subject.model.modules()):
        raise Skip("a BatchNorm without running statistics mixes samples by design")
    batch, axis = subject.train.first, subject.train.batch_axis(subject.layout)
    moved, size, where = _moved_rows(subject, batch, axis or 0)
    result.values = {"rows": size, "moved": moved}
    result.summary = f"changing one sample moves {moved or 'none'} of the other {size - 1}"
    if not moved:
        return
    if len(subject.train.batches) == 1 and _has_edges(subject, size):
        raise Skip("the rows look like the nodes of one graph, which mix by design")
    if axis is None and _is_independent_along(subject, batch, 1):
        raise Skip(
            "rows mix along axis 0 and not along axis 1, which is right for time-first batches "
            "only; a DataLoader would tell which these are"
        )
    message = (
        f"In eval mode, changing one sample of a batch of {size} moves the output of "
        f"{counted(moved, 'other')}."
    )
    fix = (
        "Check batch_first, the dim of each softmax and mean, and any view or reshape that should "
        "be a permute."
    )
    add_finding(result, "samples_mix", "error", where, message, fix)


def _has_edges(subject: Subject, size: int) -> bool:
    tensors = [*tensors_in(subject.train.first), *subject.tensors]
    matrices = [t for t in tensors if not isinstance(t, nn.Parameter) and t.ndim == 2]
    return any(t.shape == (size, size) or (len(t), t.dtype) == (2, torch.long) for t in matrices)


def _is_independent_along(subject: Subject, batch: Any, axis: int) -> bool:
    try:
        return not _moved_rows(subject, batch, axis)[0]
    except Skip:
        return False


def _moved_rows(subject: Subject, batch: Any, axis: int) -> tuple[int, int, str | None]:
    """How many other rows move, of how many in all, and in which module that starts."""
    inputs = [t for t in subject.layout.input_tensors(batch).values() if t.ndim]
    sizes = {len(rows_first(tensor, axis)) for tensor in inputs}
    if len(sizes) != 1:
        raise Skip("the inputs share no batch axis")
    if (size := sizes.pop()) < 2:
        raise Skip("a batch holds one sample")
    before, trace = _run(subject, batch, size)
    if not before.isfinite().any():
        raise Skip("the model's output is not finite")
    if before.shape[:2] == (size, size) and _compares_pairs(subject, batch, inputs, size):
        raise Skip("the output has an entry for each pair of samples")
    readings = _readings(before, size, axis)
    if not readings:
        raise Skip(f"the output, of shape {tuple(before.shape)}, has no row for each sample")
    noise = float((_run(subject, batch, size)[0] - before).nan_to_num(0, 0, 0).abs().max())
    rounding = torch.finfo(before.dtype).eps * float(before.nan_to_num(0, 0, 0).abs().max())
    has_effect = False
    for row in dict.fromkeys((0, size // 2)):
        after, changed_trace = _run(subject, _with_row_changed(batch, inputs, axis, row), size)
        change = (after - before).nan_to_num(0, 0, 0).abs()
        has_effect |= bool(change.max() > noise)
        least = max(10 * noise, 16 * rounding, 1e-3 * float(change.max()))
        others = torch.arange(size) != row
        moved = min(int((read(change).amax(1).cpu() > least)[others].sum()) for read in readings)
        if moved:
            return moved, size, _first_to_mix(trace, changed_trace, others)
    if not has_effect:
        raise Skip("changing a sample does not change the output")
    return 0, size, None


def _readings(output: Tensor, size: int, axis: int) -> list[Callable[[Tensor], Tensor]]:
    """Each way in which the output could hold one row for each sample."""
    found: list[Callable[[Tensor], Tensor]] = []
    for dim in range(min(output.ndim, 2)):
        if output.shape[dim] == size and (dim == axis or output.ndim > 2 or not found):
            found.append(lambda t, dim=dim: t.movedim(dim, 0).reshape(size, -1))  # type: ignore[misc]
    if output.ndim and len(output) > size and len(output) % size == 0:
        found.append(lambda t: t.reshape(size, -1))
        found.append(lambda t: t.unflatten(0, (-1, size)).movedim(1, 0).reshape(size, -1))
    return found


def _with_row_changed(batch: Any, inputs: list[Tensor], axis: int, row: int) -> Any:
    """Another sample takes its place, so that token ids and masks stay valid."""
    first = rows_first(inputs[0], axis)
    differing = (first != first[row]).reshape(len(first), -1).any(1).nonzero()
    other = int(differing[-1]) if len(differing) else row - 1

    def change(tensor: Tensor) -> Tensor:
        if not any(tensor is own for own in inputs):
            return tensor
        changed = tensor.clone()
        rows_first(changed, axis)[row] = rows_first(tensor, axis)[other]
        return changed

    return map_tensors(batch, change)


def _compares_pairs(subject: Subject, batch: Any, inputs: list[Tensor], size: int) -> bool:
    """As opposed to having as many classes as samples."""
    shorter = map_tensors(batch, lambda t: t[:-1] if t.shape[:1] == (size,) else t)
    try:
        return _run(subject, shorter, size - 1)[0].shape[:2] == (size - 1, size - 1)
    except Exception:
        return len(inputs) > 1


def _run(subject: Subject, batch: Any, size: int) -> tuple[Tensor, Trace]:
    trace: Trace = []

    def note(name: str, _module: nn.Module, args: Any, output: Any) -> None:
        pair = [*tensors_in(args)[:1], *tensors_in(output)[:1]]
        if len(pair) == 2 and all(not t.is_nested and t.shape[:1] == (size,) for t in pair):
            trace.append((name, _row_prints(pair[0]), _row_prints(pair[1])))

    with subject.trial() as trial, torch.no_grad():
        prepared = trial.prepared(batch)
        for name, module in trial.model.eval().named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(partial(note, name))
        # A last layer that starts at zero would hide everything before it.
        for weight in trial.model.parameters():
            is_zero = not (nn.parameter.is_lazy(weight) or weight.any())
            if is_zero and weight.requires_grad:
                weight.normal_(std=0.02)
        output = _prediction(trial, prepared, size)
    if not output.is_floating_point() or output.numel() < size:
        raise Skip("the model returns no prediction for each sample")
    return output, trace


def _prediction(trial: Trial, prepared: Any, size: int) -> Tensor:
    """Given the targets, a model may return its loss alone, or the positions that it scored."""
    output = main_tensor(trial.predict(prepared))
    if trial.layout.tells and size not in output.shape[:2]:
        with suppress(Exception):
            return main_tensor(replace(trial.layout, tells=False).predict(trial.model, prepared))
    return output


def _row_prints(tensor: Tensor) -> Tensor:
    rows = tensor.to_dense().reshape(len(tensor), -1).float()
    return (rows * torch.arange(rows.shape[1], device=rows.device).cos()).sum(1).cpu()


def _first_to_mix(before: Trace, after: Trace, others: Tensor) -> str | None:
    def is_same(one: Tensor, other: Tensor) -> bool:
        return torch.allclose(one[others], other[others], rtol=1e-5, atol=1e-7, equal_nan=True)

    for (name, taken, given), (same_name, taken_after, given_after) in zip(
        before, after, strict=False
    ):
        if name == same_name and is_same(taken, taken_after) and not is_same(given, given_after):
            return name or None
    return None
