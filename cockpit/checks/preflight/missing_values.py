"""A NaN in the data may be thousands of steps away, where no rehearsal would meet it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from cockpit.capture.graph import leaves_of
from cockpit.checks.moments import as_columns
from cockpit.checks.preflight.result import Result, add_finding
from cockpit.checks.preflight.sample import column_names, named_input, rows_first
from cockpit.checks.preflight.subject import Subject
from cockpit.text import counted


def check_missing_values(
    model: nn.Module,
    lossfunc: Callable[..., Any] | None,
    train_loader: Iterable[Any],
    feature_names: Sequence[str] | None = None,
) -> Result:
    """Look for NaN and Inf in the batches, and see whether they reach the loss or the gradient.

    Those that the model or the loss masks are no fault. The arguments are those of `preflight`.
    """
    subject = Subject(model, lossfunc, train_loader, feature_names=feature_names)
    return subject.run(Result("missing_values"), missing_values)


def missing_values(subject: Subject, result: Result) -> None:
    layout, batches, names = subject.layout, subject.train.batches, subject.feature_names
    affected = [index for index, batch in enumerate(batches) if not subject.is_finite(batch)]
    result.values = {"batches": len(batches), "affected": len(affected)}
    result.summary = f"NaN or Inf in {len(affected) or 'none'} of "
    result.summary += counted(len(batches), "batch", "batches")
    harmful = next((index for index in affected[:8] if _does_harm(subject, batches[index])), None)
    if harmful is None:
        result.summary += "; the loss and the gradient stay finite" * bool(affected)
        return
    axis = subject.train.batch_axis(layout)
    inputs, targets = (
        {key: rows_first(tensor, axis) for key, tensor in pick(batches[harmful]).items()}
        for pick in (layout.input_tensors, layout.target_tensors)
    )
    key, tensor = next((k, t) for k, t in (inputs | targets).items() if not t.isfinite().all())
    named = named_input(inputs, names)
    where = _column(tensor, named[1], names) if names and named and named[0] == key else key
    if where == key and tensor.ndim == 2:
        where = _column(tensor, 0, column_names(key, tensor.shape[1]))
    message = (
        f"The data holds {result.summary}. In batch {harmful} it reaches the loss or the gradient."
    )
    fix = "Drop or fill the missing values, and check for a division by a spread of zero."
    add_finding(result, "non_finite", "error", where, message, fix, batch=harmful, kind="data")


def _column(tensor: Tensor, axis: int, names: list[str]) -> str:
    return names[int((~as_columns(tensor, axis).isfinite()).any(0).nonzero()[0])]


def _does_harm(subject: Subject, batch: Any) -> bool:
    if subject.failure and batch is subject.train.first:
        return True
    with subject.trial() as trial:
        try:
            loss = trial.loss(batch)
        except (RuntimeError, ValueError):  # BCE and distributions refuse a NaN.
            return True
        leaves = leaves_of(loss)
        if leaves:
            loss.backward()
        gradients = (leaf.grad.to_dense() for leaf in leaves if leaf.grad is not None)
        return not all(tensor.isfinite().all() for tensor in (loss, *gradients))
