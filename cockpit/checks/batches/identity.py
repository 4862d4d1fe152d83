"""Tell examples apart: by the user's ids, or else by a hash of their rows."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cockpit.checks.row_hashes import hash_batch_in_place

Keys = NDArray[np.int64]
_LABEL_FACTOR = np.int64(0x2545F4914F6CDD1D)


def _digest(data: bytes, size: int) -> bytes:
    return hashlib.blake2b(data, digest_size=size).digest()


def keys_of_ids(ids: Sequence[Any]) -> tuple[Keys, list[str] | None]:
    """Whole numbers are their own keys. Any other id is kept as text."""
    if all(type(name) is int and abs(name) < 2**63 for name in ids):
        return np.array(ids, np.int64), None
    names = [str(name.tolist() if hasattr(name, "tolist") else name) for name in ids]
    digests = b"".join(_digest(name.encode(errors="backslashreplace"), 8) for name in names)
    return np.frombuffer(digests, np.int64), names


def row_hashes(inputs: Sequence[Tensor], mask: Any = None) -> Tensor:
    """On the inputs' device. With its mask, a row has one hash however far it is padded."""
    pads = isinstance(mask, Tensor) and mask.shape == inputs[0].shape
    return hash_batch_in_place([inputs[0].where(mask != 0, 0) if pads else inputs[0], *inputs[1:]])


def with_labels(hashes: Keys, labels: NDArray[Any], sign: int = 1) -> Keys:
    """Equal rows with different labels are different examples. A `sign` of -1 undoes it."""
    return hashes + sign * _LABEL_FACTOR * labels.astype(np.int64)


def id_of_hash(value: int) -> str:
    """The hash itself is linear in the row, and could give a short row away."""
    return _digest(int(value).to_bytes(8, "little", signed=True), 6).hex()


def row_ids(*inputs: Tensor, attention_mask: Tensor | None = None) -> list[str]:
    """The ids under which `Log.suspects()` lists examples that came without `sample_ids`.

    Args:
        inputs: Some or all examples as the model gets them, without masks and labels.
        attention_mask: If the model gets one under that name.
    """
    if not inputs or not all(torch.is_tensor(t) and t.ndim for t in inputs):
        raise TypeError("row_ids takes the model's input tensors, with a row for each example")
    if len({len(tensor) for tensor in inputs}) > 1:
        raise ValueError(f"the inputs differ in their rows: {[len(t) for t in inputs]}")
    return list(map(id_of_hash, row_hashes(inputs, attention_mask).tolist()))
