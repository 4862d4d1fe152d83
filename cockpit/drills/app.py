"""The web app of the drills: the page at /, the protocol at /ws, and the choices at /catalogue."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastapi import FastAPI, WebSocket, WebSocketDisconnect

from cockpit.dashboard.guard import error_message
from cockpit.dashboard.hosting import new_app
from cockpit.drills.actions import CALLBACKS
from cockpit.drills.protocol import Conversation
from cockpit.drills.recipe import OPTIMIZERS, SETTINGS
from cockpit.drills.tasks import DIAGNOSES, TASKS

_STATIC = Path(__file__).parent / "static"
_TRY_AGAIN_LATER = 1013


def drill_app(most_clients: int = 64) -> FastAPI:
    """Each connection plays a drill of its own. `cockpit.dashboard.hosting.Server` serves it."""
    app = new_app(_STATIC / "index.html", drills=_STATIC)
    app.add_api_route("/catalogue", _catalogue)
    clients: set[WebSocket] = set()

    @app.websocket("/ws")
    async def connect(socket: WebSocket) -> None:
        # A server that stops while a run trains cancels this, which is no cause for a traceback.
        with suppress(WebSocketDisconnect, asyncio.CancelledError):
            await socket.accept()
            if len(clients) >= most_clients:
                await socket.send_json(error_message("busy", f"{most_clients} clients are playing"))
                await socket.close(_TRY_AGAIN_LATER)
                return
            clients.add(socket)
            try:
                await _converse(socket)
            finally:
                clients.remove(socket)

    return app


async def _converse(socket: WebSocket) -> None:
    conversation, loop = Conversation(), asyncio.get_running_loop()
    # Its own thread: in a shared pool, an inspection would queue behind other clients' training.
    worker = ThreadPoolExecutor(1, "cockpit-drill")
    try:
        while (message := await socket.receive())["type"] == "websocket.receive":
            answers = conversation.answers(message.get("text") or message.get("bytes") or "")
            while answer := await loop.run_in_executor(worker, next, answers, None):
                await socket.send_text(json.dumps(answer, allow_nan=False))
    finally:
        worker.shutdown(wait=False)


async def _catalogue() -> dict[str, Any]:
    return {
        "tasks": [{"task_id": name, "difficulty": task.difficulty} for name, task in TASKS.items()],
        "diagnoses": DIAGNOSES,
        "settings": {name: asdict(allowed) for name, allowed in SETTINGS.items()},
        "callbacks": list(CALLBACKS),
        "optimizers": list(OPTIMIZERS),
    }
