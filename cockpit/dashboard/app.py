"""The live dashboard: its page, and the WebSocket that keeps it up to date."""

import asyncio
import contextlib
import json
import logging

from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from starlette.concurrency import run_in_threadpool

from cockpit.dashboard.extra import STATIC
from cockpit.dashboard.guard import error_message
from cockpit.dashboard.run_registry import POLL_SECONDS, RunRegistry
from cockpit.dashboard.view_request import ViewRequest
from cockpit.dashboard.watcher import Watcher
from cockpit.dashboard.web_app import new_app
from cockpit.dashboard.wire import dumps

_logger = logging.getLogger(__name__)


def dashboard_app(registry: RunRegistry) -> FastAPI:
    app = new_app(STATIC / "index.html")

    @app.websocket("/ws")
    async def connect(socket: WebSocket) -> None:
        await socket.accept()
        await _Connection(socket, Watcher(registry)).run()

    return app


class _Connection:
    """Listens and pushes side by side, so that it answers while a long log is being read."""

    def __init__(self, socket: WebSocket, watcher: Watcher) -> None:
        self._socket, self._watcher = socket, watcher
        self._request: ViewRequest | None = None
        self._has_new_request = asyncio.Event()

    async def run(self) -> None:
        pushing = asyncio.create_task(self._push())
        try:
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                if answer := self._answer(message.get("text")):
                    await self._send(dumps(answer))
        finally:
            pushing.cancel()

    def _answer(self, text: str | None) -> dict[str, object] | None:
        try:
            message = json.loads(text or "")
        except (ValueError, RecursionError):
            return error_message("malformed", "a message is a JSON object, sent as text")
        kind = message.get("type") if isinstance(message, dict) else None
        if kind == "ping":
            return {"type": "pong"}
        if kind != "watch":
            return error_message("unknown_type", '"type" must be "watch" or "ping"')
        try:
            self._request = ViewRequest.from_json(message.get("data", {}))
        except ValueError as error:
            return error_message("invalid", str(error))
        self._has_new_request.set()
        return None

    async def _push(self) -> None:
        await self._has_new_request.wait()
        while self._request is not None:
            self._has_new_request.clear()
            try:
                message = await run_in_threadpool(self._watcher.update, self._request)
            except Exception as error:
                _logger.exception("Cockpit could not prepare a view")
                cause = f"This view could not be prepared: {type(error).__name__}: {error}"
                await self._send(dumps(error_message("failed", cause)))
                await self._has_new_request.wait()
                continue
            if message is not None:
                await self._send(message)
            if message is None or not self._watcher.is_reading:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._has_new_request.wait(), POLL_SECONDS)

    async def _send(self, text: str) -> None:
        # The page may have left. `run` then hears of it, and ends.
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            await self._socket.send_text(text)
