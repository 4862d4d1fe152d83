"""Which logs were written, by this process and by those that it started."""

import json
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from cockpit.text import printable

DEFAULT_FOLDER = "cockpit-runs"
_NAMED = 4
_NOTHING = (
    "nothing was trained, so there is no log. Cockpit looks for a torch.nn.Module whose weights "
    "get a gradient from backward() and are then updated."
)


class Journal:
    """A file with a line for each model that trains. It is made with the first.

    Args:
        owner: The process that says at its end where the logs are.
    """

    def __init__(self, file: Path, owner: int) -> None:
        self._file, self._owner, self._has_ended = file, owner, False
        self._home = Path.cwd()

    def add(self, log: Path | None) -> None:
        """None stands for a rank that leaves the log to rank 0."""
        with self._file.open("a") as lines:
            lines.write(json.dumps(log and str(log)) + "\n")

    def names(self) -> set[str]:
        return {Path(entry).stem for entry in self._entries() if entry}

    def end(self) -> None:
        if os.getpid() != self._owner or self._has_ended:
            return
        entries, self._has_ended = self._entries(), True
        self._file.unlink(missing_ok=True)
        logs = [Path(entry) for entry in dict.fromkeys(entries) if entry and Path(entry).exists()]
        if logs or None not in entries:
            with suppress(OSError, ValueError):  # The script may have closed the stream.
                print(f"cockpit: {printable(self._where(logs))}", file=sys.stderr)

    def _entries(self) -> list[str | None]:
        try:
            return [json.loads(line) for line in self._file.read_text().splitlines()]
        except FileNotFoundError:
            return []

    def _where(self, logs: list[Path]) -> str:
        if not logs:
            return _NOTHING
        logs = [p.relative_to(self._home) if p.is_relative_to(self._home) else p for p in logs]
        if len(logs) == 1:
            return f"the log is {logs[0]}; see it with: cockpit plot {shlex.quote(str(logs[0]))}"
        folder = shlex.quote(str(logs[0].parent))
        names = ", ".join([log.name for log in logs[:_NAMED]] + ["..."] * (len(logs) > _NAMED))
        return f"the logs are in {folder} ({names}); see them with: cockpit serve {folder}"


def new_journal_file() -> Path:
    import tempfile
    import uuid

    return Path(tempfile.gettempdir(), f"cockpit-watch-{uuid.uuid4().hex}")
