"""The two ways in. Each imports what it needs only when it is called."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from cockpit.dashboard.extra import require_web
from cockpit.log.paths import StrPath

if TYPE_CHECKING:
    from cockpit.dashboard.hosting import Server
    from cockpit.log import Log


# Beside training, preparing a growing log waits this many times as long as it took.
_REST = 9


def serve(
    path: StrPath,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    token: str | bool | None = None,
    allow_hosts: Iterable[str] = (),
) -> "Server":
    """Show a log, or a folder of them, in the background. Neither need exist yet.

    The result has `url`, `stop()` and `wait()`, and shows the page as the value of a notebook cell.

    Args:
        port: By default, a free one.
        token: What every request must carry. By default a random one, which is part of `url`.
            False does without, so that every user of this machine can read the runs.
        allow_hosts: Further names under which the server is reached, such as a proxy's.
    """
    require_web()
    from cockpit.dashboard.app import dashboard_app
    from cockpit.dashboard.hosting import Server
    from cockpit.dashboard.run_registry import RunRegistry
    from cockpit.display.notebook import running_kernel

    app = dashboard_app(RunRegistry(path, _REST))
    token = True if token is None else token
    return Server(app, host, port, token, allow_hosts, embeddable=running_kernel() is not None)


def write_report(log: "StrPath | Log", file: StrPath) -> Path:
    """Write the dashboard of one run as a single HTML file that needs no network."""
    require_web("plotly")
    from cockpit.dashboard.report import save_report

    return save_report(log, file)
