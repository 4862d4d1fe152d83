"""`cockpit serve` and `cockpit report`, and the address arguments of any command that serves."""

import argparse
import os
from typing import TYPE_CHECKING

from cockpit.dashboard.entry import write_report
from cockpit.dashboard.extra import require_web
from cockpit.log import log_stem
from cockpit.log.paths import expand_home, find_log
from cockpit.text import printable

if TYPE_CHECKING:
    from starlette.types import ASGIApp

TOKEN_VARIABLE = "COCKPIT_TOKEN"

_PORT = 8765
# In a process of its own, preparing a growing log waits this many times as long as it took.
_REST = 2


def add_address_arguments(
    parser: argparse.ArgumentParser, port: int, is_private: bool = False
) -> None:
    """--host, --port, --token and --allow-host, which `run_server` reads.

    Args:
        is_private: Whether it shows the user's data, and so needs a token on loopback too.
    """
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; any but loopback needs a token (default: %(default)s)",
    )
    parser.add_argument(
        "--port",
        type=int,
        default=port,
        metavar="N",
        help="0 takes a free one (default: %(default)s)",
    )
    tokens = parser.add_mutually_exclusive_group()
    tokens.add_argument(
        "--token",
        help=f"what every request must carry (default: ${TOKEN_VARIABLE}, else a random one"
        + (")" if is_private else " where one is needed)"),
    )
    parser.set_defaults(default_token=is_private or None)
    if is_private:
        tokens.add_argument(
            "--no-token",
            dest="token",
            action="store_const",
            const=False,
            help="ask for no token, so that every user of this machine can read the runs",
        )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a further name under which the server is reached, such as a proxy's; needs a token",
    )


def run_server(app: "ASGIApp", arguments: argparse.Namespace, title: str) -> None:
    """Serve `app` behind the guard, print its address, and block until Ctrl-C."""
    from cockpit.dashboard.hosting import Server

    token = arguments.token
    if token is None:
        token = os.environ.get(TOKEN_VARIABLE) or arguments.default_token
    with Server(app, arguments.host, arguments.port, token, arguments.allow_host) as server:
        print(f"{printable(title)} at {server.url} (Ctrl-C stops it)", flush=True)
        server.wait()


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=expand_home, metavar="PATH", help="a log, or a folder that holds some"
    )
    add_address_arguments(parser, _PORT, is_private=True)


def serve_command(arguments: argparse.Namespace) -> None:
    require_web()
    from cockpit.dashboard.app import dashboard_app
    from cockpit.dashboard.run_registry import RunRegistry

    path = arguments.path
    # A log may be about to start, but a missing folder above it is more likely a slip.
    if not path.absolute().parent.is_dir():
        raise ValueError(f"{path.parent}: no such folder")
    registry = RunRegistry(path, _REST)
    if waiting := registry.load_named_log():
        print(printable(waiting))
    registry.prepare_overviews()
    run_server(dashboard_app(registry), arguments, f"Serving {path}")


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="LOG", help="a log, with or without .json")
    parser.add_argument(
        "-o",
        "--output",
        type=expand_home,
        metavar="FILE.html",
        help="the page to write (default: <log>__report.html, beside the log)",
    )


def report_command(arguments: argparse.Namespace) -> None:
    source = find_log(arguments.log)
    output = arguments.output or source.with_name(f"{log_stem(source)}__report.html")
    print(f"Wrote {printable(str(write_report(source, output)))}")
