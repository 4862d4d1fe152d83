"""Download through torchvision, without waiting on a network that does not answer."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from cockpit.data.splits import DataError


def download(
    dataset: str, data_dir: Path, patience: float, variants: Sequence[Mapping[str, Any]] = ({},)
) -> None:
    """Fetch `torchvision.datasets.<dataset>`, once with each of the keyword `variants`.

    Files enter `data_dir` only when all are complete, so a failure leaves nothing behind and
    parallel runs never read half a file.

    Raises:
        DataError: It failed, or no data came for `patience` seconds.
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
            fetch = partial(getattr(datasets, dataset), staging, download=True, **options)
            _fetch_while_data_comes(fetch, staging, patience)
        for path in sorted(staging.iterdir()):
            _move(path, data_dir / path.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                data_dir.rmdir()


def _move(source: Path, target: Path) -> None:
    """Keeps what is there already, which a parallel run may have just brought."""
    if not target.exists():
        with suppress(OSError):
            source.rename(target)
    if source.is_dir():
        for path in sorted(source.iterdir()):
            _move(path, target / path.name)


def _fetch_while_data_comes(fetch: Callable[[], object], folder: Path, patience: float) -> None:
    """Wait for `fetch` for as long as the files below `folder` keep changing."""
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
            raise DataError(f"no data came for {patience:g} s")
        before = now
    if error := outcome.exception():
        # torchvision lists each mirror's failure, and the last stands for them all.
        raise DataError(str(error).strip().rpartition("\n")[2] or type(error).__name__) from error


def _sizes(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}
