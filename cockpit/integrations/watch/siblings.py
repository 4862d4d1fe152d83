"""The logs beside a callback's own, for the models of a module that have a loss each."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from cockpit.integrations.session import Session, State
from cockpit.integrations.watch.discovery import Trainee
from cockpit.log import log_path, log_stem
from cockpit.text import unused_name


class Siblings:
    """The generator of `runs/gan` gets `runs/gan.generator.json`.

    Attributes:
        sessions: By the model's name.
        saved: By name, the state and the step from which a model goes on.
        present_step: Gives the step at which any other begins.
    """

    def __init__(self, logpath: Any, options: dict[str, Any]) -> None:
        self._logpath, self._options = logpath, options
        self.sessions: dict[str, Session] = {}
        self.saved: dict[str, tuple[State | None, int]] = {}
        self.present_step: Callable[[], int] = int

    def new(self, trainee: Trainee) -> tuple[Session, int]:
        name = unused_name(trainee.name, [name for name, s in self.sessions.items() if s.is_open])
        path = log_path(self._logpath).with_name(f"{log_stem(self._logpath)}.{name}.json")
        state, step = self.saved.pop(name, (None, self.present_step()))
        self.sessions[name] = Session.for_one_model(path, self._options, False, state)
        return self.sessions[name], step

    def opened(self) -> None: ...

    def discard(self, session: Session) -> None:
        Path(session.logpath).unlink()
        self.sessions = {name: kept for name, kept in self.sessions.items() if kept is not session}
