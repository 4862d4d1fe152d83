"""The live dashboard: its page, and the WebSocket that keeps it up to date."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Callable
from typing import Any

import msgspec
from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from starlette.concurrency import run_in_threadpool

from cockpit.comparison import Setting
from cockpit.dashboard.extra import STATIC
from cockpit.dashboard.guard import error_message
from cockpit.dashboard.hosting import new_app
from cockpit.dashboard.overlay import Overlaid, overlay_json, zoomed_overlay_json
from cockpit.dashboard.prepared_run import PreparedRun
from cockpit.dashboard.run_registry import (
    MOST_RUNS,
    POLL_SECONDS,
    FollowedRun,
    Listing,
    RunRegistry,
)
from cockpit.dashboard.wire import Json, ViewRequest, difference, dumps
from cockpit.instruments import Readings
from cockpit.log import Log
from cockpit.log.reader import collector_paused

_READING = {"tone": "info", "text": "Reading the log…"}
_UNKNOWN = {"tone": "warning", "text": "There is no such run in this folder."}
_NO_STEPS = {"tone": "info", "text": "This log holds no steps yet."}
_NO_RUNS = {"tone": "info", "text": "Waiting for a log. Runs appear here once training starts."}
_UNREADABLE = Readings(Log())
_logger = logging.getLogger(__name__)


class Watcher:
    """It holds one state and no queue, so a slow page skips updates and costs no memory."""

    def __init__(self, registry: RunRegistry) -> None:
        self._registry = registry
        self._sent: Json | None = None
        self._kept: dict[str, tuple[Any, Json]] = {}
        self._announced: set[str] = set()

    @property
    def is_reading(self) -> bool:
        """Whether the last message only announced that a log is about to be read."""
        return self._sent is not None and self._sent["status"] is _READING

    def update(self, request: ViewRequest) -> str | None:
        """The message that brings the page up to date, or None if it is."""
        # Each search for cycles goes through every number of the log, and there are none.
        with collector_paused():
            state = self._state(request)
        patch, self._sent = difference(self._sent, state), state
        return dumps({"type": "patch", "data": patch}) if patch else None

    def _state(self, request: ViewRequest) -> Json:
        listing = self._registry.listing()
        is_folder, times, labels, roster = listing
        name = request.run if is_folder else None
        name = name or max(times, key=times.__getitem__, default=None)
        state: Json = {
            "runs": [list(pair) for pair in labels.items()],
            "is_folder": is_folder,
            "run": name,
            "view": request.view,
        }
        state |= {"log_steps": request.log_steps, "is_cut_short": len(times) >= MOST_RUNS}
        if name is None or (run := self._registry.run(name)) is None:
            return state | {"status": _UNKNOWN if times else _NO_RUNS}
        compared = (request.compared or ()) if request.view == "compare" else ()
        places: dict[Setting, int] = {}
        for place, setting in enumerate(map(roster.setting_of, compared)):
            if setting is not None:
                places.setdefault(setting, place)
        seeds = [roster.names[seed] for setting in places for seed in setting.runs]
        runs = {n: found for n in seeds if (found := self._registry.run(n))}
        if (
            unread := {n for n, r in {name: run, **runs}.items() if not r.was_read}
            - self._announced
        ):
            self._announced |= unread
            # The table of runs stays under the pointer that has just chosen one.
            last = self._sent or {}
            return (
                (last if last.get("view") == request.view == "compare" else {})
                | state
                | {"status": _READING}
            )

        for each in (run, *runs.values()):
            with each.lock:
                each.refresh()
        started = time.thread_time()
        with run.lock:
            state["status"] = run.status
            if run.prepared is not None:
                state["head"] = run.prepared.head
                if not state["head"]["span"] and not state["status"]["text"]:
                    state["status"] |= _NO_STEPS
                state |= {} if request.view == "compare" else self._one_run(run.prepared, request)
        if request.view == "compare":
            state |= self._several_runs(listing, places, runs, request)
        for each in (run, *runs.values()):
            each.rest_after(time.thread_time() - started)
        return state

    def _one_run(self, prepared: PreparedRun, request: ViewRequest) -> Json:
        parts = {"sheet": prepared.view(request.view, request.log_steps)}
        if request.window is not None:
            zoomed = self._keep(
                "zoomed", prepared.zoomed, request.view, request.window, request.log_steps
            )
            parts["zoomed"] = {"window": list(request.window), **zoomed}
        if request.step is not None:
            panels = self._keep("moment", prepared.moment, request.view, request.step)
            parts["moment"] = {"step": request.step, "panels": panels}
        return parts

    def _several_runs(
        self,
        listing: Listing,
        places: dict[Setting, int],
        runs: dict[str, FollowedRun],
        request: ViewRequest,
    ) -> Json:
        roster = listing.roster
        readings: dict[str, Readings] = {}
        details: list[Json] = []
        ends: list[int] = []
        for name, run in runs.items():
            with run.lock:
                codes = []
                if run.prepared is not None:
                    head = run.prepared.head
                    codes = [[finding["code"], finding["severity"]] for finding in head["findings"]]
                    readings[name] = run.prepared.readings()
                    ends += head["span"] or []
                details.append({"run": name, "status": run.status["text"], "codes": codes})
        shown = []
        for setting, place in places.items():
            found = tuple(readings.get(roster.names[seed], _UNREADABLE) for seed in setting.runs)
            shown.append(Overlaid(place, setting, found))
        standings = self._keep("standings", roster.standings, self._registry.outcomes(listing))
        table = {"standings": standings, "runs": details}
        if not readings:
            return {"sheet": {"rows": [], "panels": {}, "footnotes": [], **table}}
        rivals = roster.rivals(list(places))
        sheet = self._keep("overlay", overlay_json, shown, rivals, request.log_steps)
        parts = {"sheet": sheet | table | {"span": [min(ends), max(ends)] if ends else None}}
        if request.window is not None:
            panels = self._keep(
                "zoomed", zoomed_overlay_json, shown, request.window, request.log_steps
            )
            parts["zoomed"] = {"window": list(request.window), "panels": panels}
        return parts

    def _keep(self, part: str, prepare: Callable[..., Json], *arguments: Any) -> Json:
        """Prepare a part that only this page needs, unless it was last asked for the same."""
        if part not in self._kept or self._kept[part][0] != (prepare, arguments):
            self._kept[part] = (prepare, arguments), prepare(*arguments)
        return self._kept[part][1]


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
            self._request = msgspec.convert(message.get("data", {}), ViewRequest)
        except (ValueError, msgspec.ValidationError) as error:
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
