"""What stands between a page and its server, on loopback: another site, and a proxy."""

import contextlib
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler


@contextlib.contextmanager
def _serving(handler):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def site_with(body):
    """The port of a site whose every page is `body`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    return _serving(Handler)


class Proxy(contextlib.ExitStack):
    """Passes bytes between its own `port` and `target`, as `ssh -L` does."""

    def __init__(self, target):
        super().__init__()
        self.is_down, self._target, self._open, self._stalled = False, target, set(), set()
        self.port = self.enter_context(_serving(lambda client, *_: self._relay(client)))
        self.callback(self.drop)

    def drop(self):
        """Close all connections, and each new one while `is_down`."""
        self.is_down = True
        for end in list(self._open):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def stall(self):
        """The open connections lose all that is sent from now on, and nobody is told."""
        self._stalled |= self._open

    def _relay(self, client):
        if self.is_down:
            return
        with socket.create_connection(("127.0.0.1", self._target)) as server:
            self._open |= {client, server}
            threading.Thread(target=self._pump, args=(server, client), daemon=True).start()
            self._pump(client, server)

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while chunk := source.recv(2**16):
                if source not in self._stalled:
                    sink.sendall(chunk)
            if source not in self._stalled:
                sink.shutdown(socket.SHUT_RDWR)
