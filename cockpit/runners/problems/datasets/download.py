"""Download through torchvision, without waiting on a network that does not answer."""

import shutil
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from cockpit.data import DataError

# Seconds without new data after which to give up. A slow download goes on.
PATIENCE = 8.0


def download(dataset: str, variants: Sequence[Mapping[str, Any]], data_dir: Path) -> None:
    """Fetch `torchvision.datasets.<dataset>`, once with each of the keyword `variants`.

    Files enter `data_dir` only when all are complete, so a failure leaves nothing behind and
    parallel runs never read half a file.
    """
    from torchvision import datasets  # It takes seconds to import.

    is_new = not data_dir.exists()
    try:
        data_dir.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".download-", dir=data_dir))
    except OSError as error:
        raise DataError(f"the folder cannot be written: {error.strerror}") from error
    try:
        for options in variants:
            _fetch(getattr(datasets, dataset), options, staging)
        for path in sorted(staging.iterdir()):
            _move(path, data_dir / path.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                data_dir.rmdir()


def _fetch(dataset: type, options: Mapping[str, Any], staging: Path) -> None:
    outcome: Future[object] = Future()

    def work() -> None:
        try:
            outcome.set_result(dataset(staging, download=True, **options))
        except Exception as error:
            outcome.set_exception(error)

    # torchvision sets no timeout, and none would cover a name look-up. A daemon can be left behind.
    threading.Thread(target=work, daemon=True).start()
    received = _size(staging)
    while not wait([outcome], PATIENCE).done:
        if received == (received := _size(staging)):
            raise DataError(f"no data came for {PATIENCE:g} s")
    if error := outcome.exception():
        # torchvision lists each mirror's failure, and the last stands for them all.
        raise DataError(str(error).strip().rpartition("\n")[2] or type(error).__name__) from error


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _move(source: Path, target: Path) -> None:
    """Keeps what is there already, which a parallel run may have just brought."""
    if not target.exists():
        with suppress(OSError):
            source.rename(target)
    if source.is_dir():
        for path in sorted(source.iterdir()):
            _move(path, target / path.name)
