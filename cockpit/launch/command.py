"""The command's arguments, and its turning into the program."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from cockpit import child_process
from cockpit.dashboard.extra import require_web
from cockpit.integrations.watch.journal import DEFAULT_FOLDER, new_journal_file
from cockpit.launch.startup import VARIABLE
from cockpit.log.paths import writable_folder
from cockpit.text import printable

_OPTIONS = ("track_interval", "quantities", "budget", "parameters", "sinks", "diagnosis")


def add_watch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-o DIR] [options] (SCRIPT | -m MODULE | COMMAND) [its arguments]"
    add = parser.add_argument
    purpose = f"the folder for the logs (default: {DEFAULT_FOLDER}/<the script's name>)"
    add("-o", "--output", metavar="DIR", help=purpose)
    add("--serve", action="store_true", help="show the dashboard while the script runs")
    add("--port", type=int, default=0, metavar="N", help="of the dashboard (default: a free one)")
    purpose = "measure every N-th step (default: as the budget allows)"
    add("--track-interval", type=_interval, metavar="N", help=purpose)
    add("--quantities", choices=("economy", "business", "full"), help="(default: full)")
    purpose = "the share of the training time to take (default: a tenth, and up to 10 s more)"
    add("--budget", type=_share, metavar="SHARE", help=purpose)
    purpose = "track only these, such as 'encoder.*'; may be repeated"
    add("--parameters", action="append", metavar="PATTERN", help=purpose)
    trackers, purpose = ("tensorboard", "wandb", "mlflow"), "also log there; may be repeated"
    add("--sink", dest="sinks", action="append", choices=trackers, help=purpose)
    purpose = "measure only"
    add("--no-diagnosis", dest="diagnosis", action="store_false", default=None, help=purpose)
    purpose = "what tells this run from others, for the log; may be repeated"
    add("--setting", action="append", type=_setting, metavar="NAME=VALUE", help=purpose)
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    purpose = "a Python file, or a command that starts one, such as torchrun"
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help=purpose)


def _interval(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)


def _share(text: str) -> float:
    if not 0 < (share := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"expected a share above 0 and up to 1, not {text!r}")
    return share


def _setting(text: str) -> tuple[str, Any]:
    name, is_given, value = text.partition("=")
    if not (name and is_given):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as dropout=0.1, not {text!r}")
    try:
        return name, json.loads(value)
    except (ValueError, RecursionError):
        return name, value


def watch_command(arguments: argparse.Namespace) -> int:
    command, name = _command(arguments.module, arguments.program)
    folder = writable_folder(arguments.output or Path(DEFAULT_FOLDER, name))
    options = {key: value for key in _OPTIONS if (value := getattr(arguments, key)) is not None}
    if arguments.setting:
        options["settings"] = dict(arguments.setting)
    if "sinks" in options:
        from cockpit.sinks import Sinks

        Sinks(options["sinks"])  # A missing package is named before the script starts.
    if arguments.serve:
        _serve(folder, arguments.port)
    order: dict[str, Any] = {"folder": str(folder), "options": options, "owner": os.getpid()}
    paths = [str(Path(__file__).with_name("site")), *filter(None, [os.getenv("PYTHONPATH")])]
    order["journal"] = str(new_journal_file())
    environment = os.environ | {VARIABLE: json.dumps(order), "PYTHONPATH": os.pathsep.join(paths)}
    if sys.platform == "win32":  # There, exec would hand the console back at once.
        return subprocess.call(command, env=environment)
    sys.stdout.flush()
    return os.execve(command[0], command, environment)


def _command(module: list[str] | None, program: list[str]) -> tuple[list[str], str]:
    """It, and a name for its logs."""
    # A launcher passes -u to the interpreter that it takes for the script's.
    python = [sys.executable, *["-u"] * ("-u" in sys.orig_argv[: -len(sys.argv)])]
    if module:
        return [*python, "-m", *module, *program], _name([*module, *program], module[0])
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        raise ValueError("name the script to run, as in: cockpit watch train.py")
    script = program[0]
    if script.endswith(".ipynb"):
        raise ValueError(f"{script}: is a notebook; call cockpit.watch() in its first cell")
    if not script.endswith(".py") and (found := shutil.which(script)):
        return [found, *program[1:]], _name(program, Path(script).stem)
    if not Path(script).exists():
        raise ValueError(f"{script}: no such script or command")
    return [*python, *program], Path(script).resolve().stem


def _name(words: list[str], otherwise: str) -> str:
    return next((Path(word).stem for word in words if word.endswith(".py")), otherwise)


def _serve(folder: Path, port: int) -> None:
    require_web()
    environment = os.environ | child_process.ONE_THREAD
    given = str(folder), str(port), str(os.getpid())
    server = child_process.start(
        "cockpit.launch.serving", *given, stdout=subprocess.PIPE, env=environment
    )
    assert server.stdout is not None
    answer = json.loads(server.stdout.readline() or '{"error": "the dashboard did not start"}')
    if "error" in answer:
        raise OSError(answer["error"])
    print(f"cockpit: the dashboard is at {printable(answer['url'])}", file=sys.stderr, flush=True)
