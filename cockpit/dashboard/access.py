"""Who may talk to a server: under which host names, from which pages, and with which token."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Iterable

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::\d{1,5})?")
_HOST_NAME = re.compile(r"[A-Za-z0-9._-]+")
# What passes unchanged through a URL, a cookie and a header.
_TOKEN = re.compile(r"[A-Za-z0-9._~-]+")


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
        token: str | None = None,
        allow_hosts: Iterable[str] = (),
        embeddable: bool = False,
    ) -> None:
        """The rules for a socket at the IP `address`, which the user called `host`."""
        if token is not None and not (isinstance(token, str) and _TOKEN.fullmatch(token)):
            raise ValueError("a token is made of letters, digits and the signs . _ ~ -")
        proxies = [allow_hosts] if isinstance(allow_hosts, str) else list(allow_hosts)
        for name in proxies:
            if not _HOST_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is no host name; leave out the scheme and the port")
        is_public = not ipaddress.ip_address(address).is_loopback
        # Behind a proxy, a loopback address is as reachable as any other.
        if token is None and (is_public or proxies):
            token = secrets.token_urlsafe(24)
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
