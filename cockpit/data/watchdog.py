"""Give up on a download that has stalled."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path

from cockpit.data.errors import DataError


def fetch_while_data_comes(fetch: Callable[[], object], folder: Path, patience: float) -> None:
    """Wait for `fetch` for as long as the files below `folder` keep changing.

    Raises:
        DataError: It failed, or nothing changed for `patience` seconds.
    """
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
