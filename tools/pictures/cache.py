"""The logs that the pictures are drawn from. Each is trained once, until its recipe changes."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from tools.public import ROOT

FOLDER = ROOT / ".pictures_cache"


def cached(name: str, recipe: object, make: Callable[[Path], object]) -> Path:
    """The folder that `make` has filled for this recipe, now or earlier."""
    folder = FOLDER / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    if not (done := folder / "done").exists():
        print(f"Training {name}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        done.touch()
    return folder
