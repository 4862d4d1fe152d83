"""Who may talk to a server, and the ASGI middleware that holds every request to those rules."""

import ipaddress
import json
import re
import secrets
import socket
from collections.abc import Iterable
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::\d{1,5})?")
_HOST_NAME = re.compile(r"[A-Za-z0-9._-]+")
# What passes unchanged through a URL, a cookie and a header.
_TOKEN = re.compile(r"[A-Za-z0-9._~-]+")
_TOKEN_IN_PATH = re.compile(r"/token=([^/]+)(/.*)")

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


class Access:
    """The rules of one server.

    Attributes:
        token: What every request must carry, or None.
        is_public: Whether the server listens beyond this machine.
        own_names: Names of this machine, beside "localhost".
        proxies: Further host names, whose pages may also connect.
        embeddable: Whether other pages, such as a notebook, may show this one in a frame.
    """

    def __init__(
        self,
        address: str,
        host: str,
        token: str | bool | None = None,
        allow_hosts: Iterable[str] = (),
        embeddable: bool = False,
    ) -> None:
        """The rules for a socket at the IP `address`, which the user called `host`.

        Args:
            token: True makes one up, and False does without. None makes one up only if other
                machines can reach the server.
        """
        is_given = not (token is None or isinstance(token, bool))
        if is_given and not (isinstance(token, str) and _TOKEN.fullmatch(token)):
            raise ValueError("a token is made of letters, digits and the signs . _ ~ -")
        proxies = [allow_hosts] if isinstance(allow_hosts, str) else list(allow_hosts)
        for name in proxies:
            if not _HOST_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is no host name; leave out the scheme and the port")
        is_public = not ipaddress.ip_address(address).is_loopback
        # Behind a proxy, a loopback address is as reachable as any other.
        is_exposed = is_public or bool(proxies)
        if token is False and is_exposed:
            raise ValueError("a server that other machines can reach cannot go without a token")
        if not isinstance(token, str):
            token = secrets.token_urlsafe(24) if token or is_exposed else None
        own_names = [host, socket.gethostname()] if is_public else [host]
        self.token, self.is_public, self.embeddable = token, is_public, embeddable
        self.own_names = {name.lower() for name in own_names}
        self.proxies = {name.lower() for name in proxies}

    def knows_host(self, authority: str) -> bool:
        """Whether a Host header means this server. Another site's name may resolve to it too."""
        if (name := _host_name(authority)) is None:
            return False
        if name == "localhost" or name in self.own_names or name in self.proxies:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or self.is_public
        except ValueError:
            return False

    def trusts_origin(self, origin: str | None, authority: str) -> bool:
        """Whether a request comes from this server's own page, or from no page at all."""
        if origin is None:
            return True
        scheme, _, source = origin.lower().partition("://")
        is_ours = source == authority.lower() or _host_name(source) in self.proxies
        return scheme in ("http", "https") and is_ours

    def accepts(self, offered: Iterable[str]) -> bool:
        """Whether the token, if one is needed, is among those `offered`."""
        if self.token is None:
            return True
        expected = self.token.encode()
        return any(secrets.compare_digest(o.encode(errors="replace"), expected) for o in offered)


def _host_name(authority: str) -> str | None:
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]) if match else None


def error_message(code: str, message: str) -> dict[str, Any]:
    """The answer to a WebSocket message that cannot be served."""
    return {"type": "error", "data": {"code": code, "message": message}}


class Guard:
    """Checks Host, Origin, token and size, and adds the security headers.

    The token may come as `?token=`, which also sets a cookie, or as `Authorization: Bearer`.
    Browsers deny cookies to a frame in another site's page, such as a notebook's. So a frame is
    sent on to `/token=…/`, where the relative address of each file and of the socket carries it.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self.access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
            return
        request = HTTPConnection(scope)
        in_path = ""
        if match := _TOKEN_IN_PATH.fullmatch(scope["path"]):
            in_path, scope = match[1], {**scope, "path": match[2]}
        refusal = self._refusal(request, in_path)
        if scope["type"] == "http":
            app = self.app
            if refusal:
                app = PlainTextResponse(refusal[1] + "\n", refusal[0])
            elif scope["path"] == "/" and (address := self._detour(request, in_path)):
                app = RedirectResponse(address)
            await app(scope, receive, self._with_headers(send, request))
        elif refusal:
            await send({"type": "websocket.close", "code": 1008})
        else:
            await self.app(scope, _size_checked(receive, send), send)

    def _detour(self, request: HTTPConnection, in_path: str) -> str | None:
        """Into the path with a frame's token, and out of it where an address bar would show it."""
        token, target = self.access.token, request.headers.get("sec-fetch-dest")
        if token and self.access.embeddable and target == "iframe" and not in_path:
            return f"token={token}/"
        return f"../?token={token}" if token and in_path and target == "document" else None

    def _refusal(self, request: HTTPConnection, in_path: str) -> tuple[int, str] | None:
        headers = request.headers
        host = headers.get("host", "")
        if not self.access.knows_host(host):
            return 403, "This server does not answer to that host name. See --allow-host."
        if not self.access.trusts_origin(headers.get("origin"), host):
            return 403, "This server does not answer the pages of other sites."
        offered = [
            in_path,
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
