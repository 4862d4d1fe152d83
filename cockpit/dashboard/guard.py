"""ASGI middleware that holds every request and every WebSocket to the rules of an `Access`."""

import json
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cockpit.dashboard.access import Access

MESSAGE_LIMIT = 64 * 1024
"""Bytes. A longer message or request body gets an error, and never reaches the app."""

# Plotly styles its charts inline, and draws heat maps as images.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; connect-src 'self'; base-uri 'none'; form-action 'none'"
)
_HEADERS = {
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "private, no-cache",
}


def error_message(code: str, message: str) -> dict[str, Any]:
    """The answer to a WebSocket message that cannot be served."""
    return {"type": "error", "data": {"code": code, "message": message}}


class Guard:
    """Checks Host, Origin, token and size, and adds the security headers.

    The token may come as `?token=`, which also sets a cookie, or as `Authorization: Bearer`.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self.access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
            return
        request = HTTPConnection(scope)
        refusal = self._refusal(request)
        if scope["type"] == "http":
            app = PlainTextResponse(refusal[1] + "\n", refusal[0]) if refusal else self.app
            await app(scope, receive, self._with_headers(send, request))
        elif refusal:
            await send({"type": "websocket.close", "code": 1008})
        else:
            await self.app(scope, _size_checked(receive, send), send)

    def _refusal(self, request: HTTPConnection) -> tuple[int, str] | None:
        headers = request.headers
        host = headers.get("host", "")
        if not self.access.knows_host(host):
            return 403, "This server does not answer to that host name. See --allow-host."
        if not self.access.trusts_origin(headers.get("origin"), host):
            return 403, "This server does not answer the pages of other sites."
        offered = [
            request.query_params.get("token", ""),
            request.cookies.get(_cookie_name(request), ""),
            headers.get("authorization", "").removeprefix("Bearer "),
        ]
        if not self.access.accepts(offered):
            return 401, "This server needs its token. Open the address that it printed."
        if "transfer-encoding" in headers:
            return 411, "A request must state its length."
        length = headers.get("content-length", "0")
        if not length.isdecimal() or len(length) > 18 or int(length) > MESSAGE_LIMIT:
            return 413, f"A request may hold {MESSAGE_LIMIT:,} bytes."
        return None

    def _with_headers(self, send: Send, request: HTTPConnection) -> Send:
        access = self.access
        framing = "" if access.embeddable else "; frame-ancestors 'none'"
        added = {**_HEADERS, "content-security-policy": _POLICY + framing}
        if access.token and access.accepts([request.query_params.get("token", "")]):
            added["set-cookie"] = (
                f"{_cookie_name(request)}={access.token}; Path=/; HttpOnly; SameSite=Lax"
            )

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                message.setdefault("headers", [])
                MutableHeaders(scope=message).update(added)
            await send(message)

        return sending


def _cookie_name(request: HTTPConnection) -> str:
    # Browsers share cookies between the ports of a host.
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"cockpit-token-{port}" if port.isdecimal() else "cockpit-token"


def _size_checked(receive: Receive, send: Send) -> Receive:
    async def receiving() -> Message:
        while True:
            message = await receive()
            size = len(message.get("bytes") or (message.get("text") or "").encode())
            if size <= MESSAGE_LIMIT:
                return message
            cause = f"the message has {size:,} bytes, and the limit is {MESSAGE_LIMIT:,}"
            answer = json.dumps(error_message("too_large", cause))
            await send({"type": "websocket.send", "text": answer})

    return receiving
