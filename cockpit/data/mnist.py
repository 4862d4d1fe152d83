"""MNIST through torchvision, without waiting on a network that does not answer."""

import os
from functools import partial
from pathlib import Path

from cockpit.data.errors import DataError
from cockpit.data.idx_folder import load_idx_folder
from cockpit.data.splits import Splits
from cockpit.data.watchdog import fetch_while_data_comes


def load_mnist(root: str | os.PathLike[str], patience: float = 5.0) -> Splits:
    """MNIST from torchvision's folder under `root`, which is downloaded if need be.

    Args:
        patience: Seconds without new data after which to give up. A slow download goes on.

    Raises:
        DataError: The download failed or stalled, or an earlier one is damaged.
    """
    from torchvision.datasets import MNIST  # It takes seconds to import.

    root = Path(root).expanduser()
    raw = root / "MNIST" / "raw"
    if not all((raw / name.removesuffix(".gz")).is_file() for name, _ in MNIST.resources):
        try:
            fetch_while_data_comes(partial(MNIST, root, download=True), raw, patience)
        except DataError as error:
            raise DataError(f"MNIST cannot be downloaded: {error}") from error
    return load_idx_folder(raw)
