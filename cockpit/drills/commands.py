"""`cockpit drill`."""

import argparse

from cockpit.dashboard.commands import add_address_arguments, run_server
from cockpit.dashboard.extra import require_web

_PORT = 8766


def add_drill_arguments(parser: argparse.ArgumentParser) -> None:
    add_address_arguments(parser, _PORT)


def drill_command(arguments: argparse.Namespace) -> int:
    require_web()
    from cockpit.drills.app import drill_app

    run_server(drill_app(), arguments, "Drills")
    return 0
