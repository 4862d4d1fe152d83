"""What runs in each Python process of a watched program, before the program does.

It waits for the program to import torch, since a script may set the variables that torch and NumPy
read when they load.
"""

import atexit
import json
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cockpit import meter
from cockpit.integrations.watch.journal import Journal

VARIABLE = "COCKPIT_WATCH"


class _AfterImport:
    """A finder that lets the others find the module, and acts once that has run."""

    def __init__(self, name: str, act: Callable[[], Any]) -> None:
        self._name, self._act, self._is_asking = name, act, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and (loader := spec.loader) is not None:

            def load_and_act(module: Any) -> None:
                del loader.exec_module
                loader.exec_module(module)
                sys.meta_path.remove(self)
                self._act()

            vars(loader)["exec_module"] = load_and_act
        return spec


def start() -> None:
    order = json.loads(os.environ[VARIABLE])
    is_first = order["owner"] == (os.getppid() if sys.platform == "win32" else os.getpid())
    journal = Journal(Path(order["journal"]), os.getpid() if is_first else 0)
    atexit.register(journal.end)

    def watch() -> None:
        try:
            started = meter.now()
            from cockpit.integrations.watch.folder import Folder

            Folder(Path(order["folder"]), order["options"], journal, loading=meter.now() - started)
        except Exception as error:
            print(f"cockpit: cannot watch this process: {error}", file=sys.stderr)

    sys.meta_path.insert(0, _AfterImport("torch", watch))
