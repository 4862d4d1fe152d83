"""The part of a web app that all pages share: the static files, and Plotly."""

from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse

from cockpit.dashboard.extra import STATIC, plotly_script

# Spelled out, since the system's table of types may call a script plain text.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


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
