"""Run a micro-batch again, and trust the result only if it is what the user computed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cockpit.capture import routes
from cockpit.capture.heap import release_free_memory
from cockpit.capture.micro_batch import MicroBatch
from cockpit.capture.precision import differing_sketches, sketch
from cockpit.capture.replayed import Replay
from cockpit.capture.step import CapturedStep
from cockpit.errors import Skip, reason_of, without_frames

_USE_CLOSURE = "pass info={'closure': ...}, a function that reruns the forward pass to the loss"


def replay(
    step: CapturedStep,
    batch: MicroBatch,
    *,
    second_order: bool = False,
    forward_only: bool = False,
    one_pass: bool = False,
    during_backward: Callable[[Replay], AbstractContextManager[Any]] = nullcontext,
    during_forward: Callable[[Replay], AbstractContextManager[Any]] = nullcontext,
) -> Replay:
    """Rerun the batch and differentiate it. The result has the user's loss and gradient.

    With `second_order` the gradient has a graph. Otherwise it has the loss scale, which keeps
    half-precision gradients from vanishing. With `forward_only`, a caller that checks the gradient
    itself saves the backward pass, unless it takes one to choose a route or to find other masks.
    With `one_pass`, that backward pass is all that is wanted: graph and gradient are not kept.
    """
    candidates: list[Callable[[Replay], bool]] = [routes.from_objective]
    if batch.closure is not None:
        candidates += [
            partial(routes.from_closure, step, user_hooks) for user_hooks in (False, True)
        ]
        if second_order and batch.objective.lacks_curvature:
            del candidates[0]
    failure: Exception = Skip("nothing to replay")
    for route in candidates:
        release_free_memory(step.weights)
        attempt = Replay(step, batch)
        try:
            # The fused attention kernels have no second derivative.
            attention = sdpa_kernel(SDPBackend.MATH) if second_order else nullcontext()
            with torch.enable_grad(), attention, during_forward(attempt):
                same_loss = route(attempt)
            attempt.forget_modules()
            if forward_only and same_loss and len(candidates) == 1 and not batch.may_be_resampled:
                return attempt
            with during_backward(attempt):
                _check(
                    attempt, step, same_loss, second_order, route is routes.from_objective, one_pass
                )
        except Exception as error:
            failure = without_frames(error)
        else:
            return attempt
    if isinstance(failure, Skip):
        raise failure
    advice = "" if batch.closure else f"; {_USE_CLOSURE}"
    raise Skip(f"the step could not be replayed ({reason_of(failure)}){advice}") from failure


def _check(
    attempt: Replay,
    step: CapturedStep,
    same_loss: bool,
    second_order: bool,
    from_objective: bool,
    one_pass: bool,
) -> None:
    batch = attempt.batch
    found = {i: torch.zeros_like(expected) for i, expected in batch.sketches.items()}

    def note(position: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        found[position] = sketch(gradient.detach().to_dense()) * (step.scale if second_order else 1)
        drop = one_pass and not gradient.is_sparse
        return gradient.new_zeros(()).expand_as(gradient) if drop else None

    if attempt.loss.requires_grad:
        seed = torch.full_like(attempt.loss, 1 if second_order else step.scale)
        with ExitStack() as stack:
            for position in attempt.active:
                stack.enter_context(
                    attempt.weights[position].register_hook(partial(note, position))
                )
            gradients = attempt.differentiate(
                [attempt.loss], [seed], create_graph=second_order, last=one_pass
            )
        if not one_pass:
            attempt.gradient, attempt.row_gradients = gradients
    precision = attempt.tolerance if attempt.loss.requires_grad else 0
    differing = differing_sketches(found, batch.sketches, precision)
    if same_loss and not differing:
        return
    # On a GPU the math attention kernel draws other masks than the fused ones.
    on_gpu = any(device.type != "cpu" for device in step.devices)
    other_masks = attempt.drew_randomness and (batch.may_be_resampled or (second_order and on_gpu))
    # An expansion holds at the user's outputs only, and other masks give other outputs.
    expanded = batch.objective.remainders or batch.objective.has_glue_below_rows
    if other_masks and not (from_objective and expanded):
        attempt.resampled = True
        return
    what = f"gradient for {step.names[differing[0]]}" if differing else "loss"
    if not from_objective:
        raise Skip(f"`closure` gives another {what} than the step did; it must repeat that pass")
    raise Skip(
        f"a replay gives another {what} than the step did, perhaps through a hook or randomness "
        f"that Cockpit cannot repeat; {_USE_CLOSURE}"
    )
