"""The web app of the drills: the page at /, the protocol at /ws, and the choices at /catalogue."""

import asyncio
import json
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastapi import FastAPI, WebSocket, WebSocketDisconnect

from cockpit.dashboard.guard import error_message
from cockpit.dashboard.hosting import new_app
from cockpit.drills.actions import CALLBACKS
from cockpit.drills.baseline import play_baseline
from cockpit.drills.drill import Drill
from cockpit.drills.recipe import OPTIMIZERS, SETTINGS, DrillError, choice, only_fields, quoted
from cockpit.drills.tasks import DIAGNOSES, TASKS

_STATIC = Path(__file__).parent / "static"
_TRY_AGAIN_LATER = 1013
_logger = logging.getLogger(__name__)

Message = dict[str, Any]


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
    drill, loop = Drill(), asyncio.get_running_loop()
    # Its own thread: in a shared pool, an inspection would queue behind other clients' training.
    worker = ThreadPoolExecutor(1, "cockpit-drill")
    try:
        while (message := await socket.receive())["type"] == "websocket.receive":
            answers = _answers(drill, message.get("text") or message.get("bytes") or "")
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


def _answers(drill: Drill, text: str | bytes) -> Iterator[Message]:
    """One answer, or one per move of the baseline. An error is an answer too, and the last."""
    try:
        for result in _results(drill, *_read(text)):
            yield {"type": "observation", "data": result}
    except DrillError as error:
        yield error_message(error.code, str(error))
    except Exception:
        _logger.exception("A drill failed")
        yield error_message("internal", "the drill failed; the server's output says why")


def _results(drill: Drill, kind: str, data: Message) -> Iterator[Message]:
    if kind == "step":
        yield drill.step(data)
        return
    only_fields(data, ("task_id", "seed"), kind)
    yield drill.reset(**{name: value for name, value in data.items() if value is not None})
    if kind == "baseline":
        yield from play_baseline(drill)


def _read(text: str | bytes) -> tuple[str, Message]:
    try:
        message = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise DrillError(f"the message is not JSON: {cause}", "malformed") from None
    if not isinstance(message, dict):
        raise DrillError(f"a message is a JSON object; got {quoted(message)}", "malformed")
    kind = choice(message.get("type"), "type", ("reset", "step", "baseline"))
    data = {} if message.get("data") is None else message["data"]
    if not isinstance(data, dict):
        raise DrillError(f"data is a JSON object; got {quoted(data)}", "malformed")
    return kind, data
