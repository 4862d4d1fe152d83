"""`cockpit.watch`, for use inside a script or a notebook."""

import atexit
import copy
import os
from typing import Any

import torch
from torch import nn

from cockpit.cockpit import Cockpit
from cockpit.integrations.watch.folder import Folder
from cockpit.integrations.watch.journal import DEFAULT_FOLDER, Journal, new_journal_file
from cockpit.log.paths import writable_folder
from cockpit.sinks import Sinks


class Watch:
    """What `watch` returns. As a context, it closes at the end of the block."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    @property
    def cockpits(self) -> dict[str, Cockpit]:
        """By the log's name, of the models that train now, for `plot()`, `log()` and so on."""
        return self._folder.cockpits()

    def close(self) -> None:
        """Stop watching, finish the logs, and say where they are."""
        self._folder.close()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def watch(path: str | os.PathLike[str] = DEFAULT_FOLDER, **options: Any) -> Watch:
    """Track and diagnose whatever this process trains from now on, with no change to its loop.

    It ends with the program, with `close()`, with a `with` block, or with the next call.

    Example:
        with cockpit.watch("runs/a"):
            train()

    Args:
        path: The folder that gets a log for each model with a loss of its own.
        options: Those of `Cockpit`, but for `optimizer` and `resume`.
    """
    _check(options)
    journal = Journal(new_journal_file(), os.getpid())
    folder = Folder(writable_folder(path), options, journal, is_midway=True)
    atexit.register(folder.at_exit)
    return Watch(folder)


def _check(options: dict[str, Any]) -> None:
    """Now, and not in the middle of somebody's backward pass."""
    if refused := {"optimizer", "resume", "logpath", "target"}.intersection(options):
        raise TypeError(f"watch() takes no {refused.pop()}=; it finds the training by itself")
    Sinks(options.get("sinks"))
    tried = {k: v for k, v in options.items() if k not in ("sinks", "parameters", "distributed")}
    tried |= {key: copy.deepcopy(value) for key, value in tried.items() if key == "quantities"}
    Cockpit(nn.ParameterList([torch.zeros(1)]), None, distributed=False, **tried).close()
