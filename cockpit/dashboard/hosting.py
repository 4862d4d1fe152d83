"""What all pages share: an app with the static files, and a guarded server in its own thread."""

import errno
import html
import os
import socket
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from fastapi.responses import FileResponse
from starlette.types import ASGIApp

from cockpit.dashboard.extra import STATIC, plotly_script
from cockpit.dashboard.guard import Access, Guard

# Spelled out, since the system's table of types may call a script plain text.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Up to here a message that is too long gets an answer. Beyond, its connection is closed.
_LONGEST_FRAME = 16 * 2**20
_FRAME_HEIGHT = 820


def new_app(page: Path, **folders: Path) -> FastAPI:
    """An app with `page` at /, the shared files under /static, and each of `folders` by its name.

    Each file has a route of its own, so no part of a request ever becomes part of a path.
    """
    app = FastAPI(openapi_url=None)  # FastAPI's documentation pages would load from a CDN.
    _add_file(app, "/", page)
    _add_file(app, "/static/plotly.min.js", plotly_script())
    for name, folder in {"static": STATIC, **folders}.items():
        for file in folder.iterdir():
            if file.suffix in _TYPES and file.suffix != ".html":
                _add_file(app, f"/{name}/{file.name}", file)
    return app


def _add_file(app: FastAPI, route: str, file: Path) -> None:
    async def respond(_request: object) -> FileResponse:
        return FileResponse(file, media_type=_TYPES[file.suffix])

    app.add_route(route, respond, methods=["GET"])


class Server:
    """A running server. It ends with `stop()`, with its `with` block, or with the program.

    Attributes:
        url: The address to open, with the token if there is one.
        port: The port that it listens on.
        token: What a request must carry, or None.
    """

    def __init__(
        self,
        app: ASGIApp,
        host: str = "127.0.0.1",
        port: int = 0,
        token: str | bool | None = None,
        allow_hosts: Iterable[str] = (),
        embeddable: bool = False,
    ) -> None:
        """Return once it answers. Port 0 takes a free one. `Access` explains the token.

        Raises:
            OSError: The address is unknown or in use.
            ValueError: An argument is malformed.
        """
        listener = _listen(host, port)
        try:
            address, self.port = listener.getsockname()[:2]
            access = Access(address, host, token, allow_hosts, embeddable)
            self.token = access.token
            query = f"?token={self.token}" if self.token else ""
            self.url = f"http://{_name_to_open(host, address)}:{self.port}/{query}"
            self._start(Guard(app, access), listener)
        except BaseException:
            listener.close()
            raise

    def stop(self) -> None:
        """Close the connections and free the port. Stopping again does nothing."""
        self._uvicorn.should_exit = True
        self._thread.join()

    def wait(self) -> None:
        """Block until the server stops, or until Ctrl-C, which stops it and is raised again."""
        try:
            while self._thread.is_alive():
                self._thread.join(0.5)  # Windows cannot interrupt a join without a timeout.
        finally:
            self.stop()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_exception: Any) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Cockpit server {'at' if self._thread.is_alive() else 'stopped, was'} {self.url}>"

    def _repr_html_(self) -> str | None:
        if not self._thread.is_alive():
            return None
        url = html.escape(self.url)
        return (
            f'<a href="{url}" target="_blank" rel="noreferrer">Open in a tab of its own</a>'
            f'<iframe src="{url}" title="Cockpit" width="100%" height="{_FRAME_HEIGHT}" '
            'style="border: 0"></iframe>'
        )

    def _start(self, app: ASGIApp, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,  # The logging of the program around it stays as it is.
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws_max_size=_LONGEST_FRAME,
            timeout_graceful_shutdown=2,
        )
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._uvicorn.run, args=([listener],), name="cockpit-server", daemon=True
        )
        self._thread.start()
        while not self._uvicorn.started:
            self._thread.join(0.01)
            if not self._thread.is_alive():
                raise OSError("the server failed to start")


def _listen(host: str, port: int) -> socket.socket:
    if isinstance(port, bool) or not isinstance(port, int) or not 0 <= port <= 65535:
        raise ValueError(f"a port is a whole number from 0 to 65535, not {port!r}")
    if not isinstance(host, str) or not host:
        raise ValueError(f"a host is a name or an address, such as 127.0.0.1, not {host!r}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: the name cannot be encoded.
        number = getattr(error, "errno", None) or 0
        if number == errno.EADDRINUSE:
            raise OSError(f"port {port} is in use; choose another, or 0 for a free one") from None
        cause = os.strerror(number) if number > 0 else "no such host"
        raise OSError(f"cannot listen on {host}, port {port}: {cause}") from None


def _name_to_open(host: str, address: str) -> str:
    if address in ("0.0.0.0", "::"):
        return socket.gethostname()
    return f"[{host}]" if ":" in host else host
