"""Attention with a second derivative, and with the dropout masks that a fused kernel would draw.

The fused kernels have no second derivative, and the math kernel draws other masks. But a kernel
gives its masks away: under equal scores, and with one-hot values, they are its output.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cockpit import limits
from cockpit.capture.recompute import sliced_attention
from cockpit.capture.sandbox import Sandbox
from cockpit.threads import patched

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


def _masks(sandbox: Sandbox, given: dict[str, Any]) -> Tensor:
    """Which scores are kept. It leaves the generator where one call of the kernel does."""

    def blank(tensor: Tensor) -> Tensor:  # The choice of kernel depends on all but its values.
        return torch.zeros_like(tensor, requires_grad=tensor.requires_grad)

    real = {k: t for k, t in given.items() if isinstance(t, Tensor) and t.is_floating_point()}
    probe = given | {name: blank(tensor) for name, tensor in real.items()}
    length, width = given["value"].shape[-2:]
    places, columns = (torch.arange(n, device=probe["value"].device) for n in (length, width))
    parts = []
    for start in range(0, length, width):
        limits.check()
        probe["value"].detach().copy_(places[:, None] == start + columns)
        with sandbox.rewinding() if start + width < length else ExitStack():
            weights = torch.ops.aten.scaled_dot_product_attention(**probe)
        parts.append(weights.detach()[..., : length - start] != 0)
    return torch.cat(parts, -1)


def _attention(
    sandbox: Sandbox, unfused: ExitStack, call: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    query = given["query"]
    if query.is_cpu or query.is_nested or not 0 < given.get("dropout_p", 0) < 1:
        return call(*args, **kwargs)
    unfused.close()
    try:
        kept = _masks(sandbox, given)
    finally:
        unfused.enter_context(sdpa_kernel(SDPBackend.MATH))
    return sliced_attention(**given, kept=kept)


@contextmanager
def unfused_attention(sandbox: Sandbox) -> Iterator[None]:
    """The choice of kernels holds for the whole process, so the sandbox must be `alone`."""
    with ExitStack() as unfused:
        unfused.enter_context(sdpa_kernel(SDPBackend.MATH))
        with patched(F, "scaled_dot_product_attention", partial(_attention, sandbox, unfused)):
            yield
