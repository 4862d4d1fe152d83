"""The `cockpit` command. Each subcommand imports what it needs, so only `demo` loads torch."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cockpit import __version__
from cockpit.log import log_stem, read_log
from cockpit.log.paths import expand_home, find_log
from cockpit.log.printable import printable

_Command = Callable[[argparse.Namespace], None]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. Bad input gets one line on stderr."""
    try:
        arguments = _parser().parse_args(argv)
    except SystemExit as stop:  # argparse has printed the help, the version or the mistake.
        return int(stop.code or 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console knows Greek.

    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # `head` has seen enough. Python would complain when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError) as error:
        _report("error", _cause(error))
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cockpit", description="A visual and statistical debugger for PyTorch training."
    )
    parser.add_argument("--version", action="version", version=f"cockpit {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: _Command, purpose: str, takes_log: bool) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        subparser.set_defaults(run=run)
        if takes_log:
            subparser.add_argument("log", metavar="LOG", help="a log, with or without .json")
        return subparser

    demo = command("demo", _demo, "train a small network and draw its panel", takes_log=False)
    demo.add_argument(
        "--out",
        type=expand_home,
        default="cockpit-demo",
        metavar="DIR",
        help="folder for log and pictures (default: %(default)s)",
    )

    plot = command("plot", _plot, "draw the instrument panel of a log", takes_log=True)
    plot.add_argument(
        "-o",
        "--output",
        type=expand_home,
        metavar="FILE",
        help="a .png, .pdf, .svg or .gif (default: <log>__primary.png, beside the log)",
    )
    plot.add_argument("--secondary", action="store_true", help="draw the secondary screen")
    plot.add_argument("--log-iter", action="store_true", help="put the steps on a log scale")
    plot.add_argument("--discard", type=_step, metavar="N", help="leave out the steps before N")
    plot.add_argument("--show", action="store_true", help="open a window; save only with -o")

    command("summary", _summary, "print the range of each quantity of a log", takes_log=True)

    export = command("export", _export, "write a log as a table, a row per step", takes_log=True)
    export.add_argument(
        "-o",
        "--output",
        type=expand_home,
        required=True,
        metavar="FILE.csv",
        help="the table to write",
    )
    return parser


def _step(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, not {text!r}")
    return int(text)


def _demo(arguments: argparse.Namespace) -> None:
    from cockpit.demo import run_demo

    log, *pictures = run_demo(arguments.out)
    print(f"Log:     {printable(str(log))}")
    for picture in pictures:
        print(f"Picture: {printable(str(picture))}")


def _plot(arguments: argparse.Namespace) -> None:
    source = find_log(arguments.log)
    screen = "secondary" if arguments.secondary else "primary"
    output = arguments.output or source.with_name(f"{log_stem(source)}__{screen}.png")
    _protect(source, output)
    log = read_log(source)

    from cockpit.plotter import CockpitPlotter

    options = {"show_log_iter": arguments.log_iter, "discard": arguments.discard}
    if arguments.output or not arguments.show:
        _announce(CockpitPlotter(log).save(output, screen=screen, **options))
    if arguments.show:
        plotter = CockpitPlotter(log, secondary_screen=arguments.secondary)
        plotter.plot(show_plot=True, block=True, **options)


def _summary(arguments: argparse.Namespace) -> None:
    from cockpit.log.summary import summarize

    print(summarize(read_log(arguments.log)))


def _export(arguments: argparse.Namespace) -> None:
    from cockpit.log.export import export_csv

    source, output = find_log(arguments.log), arguments.output
    _protect(source, output)
    if output.suffix.lower() != ".csv":
        raise ValueError(f"{output}: the table is CSV, so its name must end in .csv")
    log = read_log(source)
    try:
        export_csv(log, output)
    except OSError as error:
        raise OSError(f"{output}: cannot be written: {error.strerror or error}") from error
    _announce(output)


def _protect(log: Path, output: Path) -> None:
    if output.exists() and output.samefile(log):
        raise ValueError(f"{output}: is the log itself; choose another file")


def _announce(file: Path) -> None:
    print(f"Wrote {printable(str(file))}")


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def _show_warning(message: Warning | str, *_where: Any, **_more: Any) -> None:
    _report("warning", str(message))


def _report(level: str, message: str) -> None:
    print(f"cockpit: {level}: {printable(message)}", file=sys.stderr)
