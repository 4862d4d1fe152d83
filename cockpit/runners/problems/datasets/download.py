"""Download through torchvision, without waiting on a network that does not answer."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from cockpit.data import DataError
from cockpit.data.watchdog import fetch_while_data_comes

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
            fetch = partial(getattr(datasets, dataset), staging, download=True, **options)
            fetch_while_data_comes(fetch, staging, PATIENCE)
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
