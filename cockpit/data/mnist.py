"""MNIST through torchvision, without waiting on a network that does not answer."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

from cockpit.data.errors import DataError
from cockpit.data.idx_folder import load_idx_folder
from cockpit.data.splits import Splits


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
        _download(partial(MNIST, root, download=True), raw, patience)
    return load_idx_folder(raw)


def _download(fetch: Callable[[], object], folder: Path, patience: float) -> None:
    """Wait for `fetch` for as long as the files in `folder` keep changing."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            outcome.set_result(fetch())
        except Exception as error:
            outcome.set_exception(error)

    # torchvision sets no timeout, and none would cover a name look-up. A daemon can be left behind.
    before = _sizes(folder)
    threading.Thread(target=run, daemon=True).start()
    while not wait([outcome], patience).done:
        if (now := _sizes(folder)) == before:
            raise DataError(f"MNIST cannot be downloaded: no data came for {patience:g} s")
        before = now
    if error := outcome.exception():
        raise DataError(f"MNIST cannot be downloaded: {_last_line(error)}") from error


def _sizes(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_size for path in folder.glob("*")}


def _last_line(error: BaseException) -> str:
    """torchvision lists each mirror's failure, and the last stands for them all."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
