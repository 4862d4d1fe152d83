"""The `cockpit` command. Each subcommand imports what it needs, so that few load torch."""

import argparse
import io
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cockpit import __version__
from cockpit.dashboard import commands as web
from cockpit.dashboard.extra import require_web
from cockpit.launch.command import add_watch_arguments, watch_command
from cockpit.log import log_stem, read_log
from cockpit.log.paths import expand_home, find_log
from cockpit.runners import commands as runs
from cockpit.text import printable

_Command = Callable[[argparse.Namespace], int | None]
_Parser = argparse.ArgumentParser

_DRILL_PORT = 8766


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. Bad input gets one line on stderr."""
    try:
        arguments = _parse(argv)
    except SystemExit as stop:  # argparse has printed the help, the version or the mistake.
        return int(stop.code or 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console knows Greek.

    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # `head` has seen enough. Python would complain when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError) as error:
        _report("error", _cause(error))
        return int(arguments.status_on_error)
    return status or 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, others = parser.parse_known_args(argv)
    if "optimizer_flags" in arguments:
        arguments.optimizer_flags = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    return arguments


def _parser() -> _Parser:
    parser = argparse.ArgumentParser(
        prog="cockpit", description="A visual and statistical debugger for PyTorch training."
    )
    parser.add_argument("--version", action="version", version=f"cockpit {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: _Command, purpose: str, takes_log: bool = False) -> _Parser:
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        subparser.set_defaults(run=run, status_on_error=1)
        if takes_log:
            subparser.add_argument("log", metavar="LOG", help="a log, with or without .json")
        return subparser

    purpose = "run a training script unchanged, and track and diagnose what it trains"
    add_watch_arguments(command("watch", watch_command, purpose))

    demo = command("demo", _demo, "train a small network and draw its panel")
    purpose = "folder for log and pictures (default: %(default)s)"
    demo.add_argument(
        "--out", type=expand_home, default="cockpit-demo", metavar="DIR", help=purpose
    )

    plot = command("plot", _plot, "draw the instrument panel of a log", takes_log=True)
    purpose = "a .png, .pdf, .svg or .gif (default: <log>__primary.png, beside the log)"
    _add_output(plot, "FILE", purpose, type=expand_home)
    plot.add_argument("--secondary", action="store_true", help="draw the secondary screen")
    _add_step_axis(plot)
    plot.add_argument("--show", action="store_true", help="open a window; save only with -o")

    command("summary", _summary, "print the range of each quantity of a log", takes_log=True)

    purpose = "say what is wrong with a run; exit with 1 on an error-level finding"
    diagnose = command("diagnose", _diagnose, purpose, takes_log=True)
    diagnose.add_argument("--json", action="store_true", help="print the findings as JSON")
    purpose = "also list each check as passed, failed or not possible, with what it saw"
    diagnose.add_argument("-v", "--verbose", action="store_true", help=purpose)
    diagnose.set_defaults(status_on_error=2)

    purpose = "say whether to change the learning rate or the batch size, and by what factor"
    advise = command("advise", _advise, purpose, takes_log=True)
    advise.add_argument("--json", action="store_true", help="print the advice as JSON")

    purpose = "list the examples whose label or target is most likely wrong"
    suspects = command("suspects", _suspects, purpose, takes_log=True)
    purpose = "how many to print (default: %(default)s)"
    suspects.add_argument("-n", "--top", type=_step, default=20, metavar="N", help=purpose)
    purpose = "also write all that the log holds"
    suspects.add_argument("--csv", type=expand_home, metavar="FILE.csv", help=purpose)

    purpose = "show a log, or a folder of runs, in the browser as it grows"
    web.add_serve_arguments(command("serve", web.serve_command, purpose))
    purpose = "write the dashboard of a log as one file that works offline"
    web.add_report_arguments(command("report", web.report_command, purpose))
    purpose = "practise debugging on broken runs, in the browser or from a program"
    web.add_address_arguments(command("drill", _drill, purpose), _DRILL_PORT)

    export = command("export", _export, "write a log as a table, a row per step", takes_log=True)
    _add_output(export, "FILE.csv", "the table to write", type=expand_home, required=True)

    command("problems", runs.problems_command, "list the test problems")
    purpose = "train a test problem under Cockpit"
    runs.add_run_arguments(command("run", runs.run_command, purpose))
    purpose = "train test problems over optimizers, grids and seeds"
    runs.add_sweep_arguments(command("sweep", runs.sweep_command, purpose))
    purpose = "overlay the instruments of several runs, and say what differs between them"
    _add_compare_arguments(command("compare", _compare, purpose))
    return parser


def _add_compare_arguments(compare: _Parser) -> None:
    compare.add_argument(
        "runs", nargs="+", metavar="RUN", help="a log, a result file, or a folder that holds some"
    )
    picture = compare.add_mutually_exclusive_group()
    purpose = "a .png, .pdf or .svg (default: %(default)s); several problems get one each"
    _add_output(picture, "FILE", purpose, default="comparison.png")
    picture.add_argument("--no-plot", action="store_true", help="print the tables only")
    compare.add_argument(
        "--csv", type=expand_home, metavar="FILE.csv", help="also write a row for every setting"
    )
    compare.add_argument(
        "--by",
        choices=("accuracy", "loss"),
        help="the final validation value that chooses a setting (default: accuracy, if any)",
    )
    compare.add_argument("--all", action="store_true", help="also show the settings that lost")
    _add_step_axis(compare)


def _add_step_axis(parser: _Parser) -> None:
    parser.add_argument("--log-iter", action="store_true", help="put the steps on a log scale")
    parser.add_argument("--discard", type=_step, metavar="N", help="leave out the steps before N")


def _add_output(parser: Any, metavar: str, purpose: str, **options: Any) -> None:
    parser.add_argument("-o", "--output", metavar=metavar, help=purpose, **options)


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


def _diagnose(arguments: argparse.Namespace) -> int:
    from cockpit import advice
    from cockpit.diagnosis import checklist, diagnose
    from cockpit.diagnosis.report import as_json, as_text, checks_as_text

    findings = diagnose(log := read_log(arguments.log))
    listed = checklist(log) if arguments.verbose else []
    if arguments.json:
        print(as_json(findings, listed))
    else:
        print(*([checks_as_text(listed)] if listed else []), as_text(findings), sep="\n\n")
        known = {k: own for k, own in advice.advise(log).items() if own["verdict"] != "unknown"}
        if known:
            print(f"\n{advice.as_text(known)}")
    return int(any(finding.severity == "error" for finding in findings))


def _advise(arguments: argparse.Namespace) -> None:
    from cockpit.advice import advise, as_text

    advice = advise(arguments.log)
    print(json.dumps(advice, indent=2) if arguments.json else as_text(advice))


def _suspects(arguments: argparse.Namespace) -> None:
    from cockpit.log.suspect_table import as_text, write_csv

    source, output = find_log(arguments.log), arguments.csv
    if output:
        _protect(source, output)
        _require_csv(output)
    print(as_text(log := read_log(source), arguments.top), flush=True)
    if output:
        _announce(write_csv(log, output))


def _drill(arguments: argparse.Namespace) -> None:
    require_web()
    from cockpit.drills.app import drill_app

    web.run_server(drill_app(), arguments, "Drills")


def _export(arguments: argparse.Namespace) -> None:
    from cockpit.log.export import export_csv

    source, output = find_log(arguments.log), arguments.output
    _protect(source, output)
    _require_csv(output)
    log = read_log(source)
    try:
        export_csv(log, output)
    except OSError as error:
        raise OSError(f"{output}: cannot be written: {error.strerror or error}") from error
    _announce(output)


def _compare(arguments: argparse.Namespace) -> None:
    from cockpit.comparison import compare, write_csv
    from cockpit.display.files import picture_path

    picture = picture_path(arguments.output)
    if arguments.csv:
        _require_csv(arguments.csv)
    comparisons = compare(arguments.runs, by=arguments.by, every_setting=arguments.all)
    pictures = _picture_per_problem(picture, [comparison.problem for comparison in comparisons])
    runs = [run for c in comparisons for setting in c.settings for run in setting.runs]
    for source in filter(None, (file for run in runs for file in (run.source, run.log_file))):
        for output in filter(None, (*pictures, arguments.csv)):
            _protect(source, output)
    print("\n\n\n".join(map(str, comparisons)), flush=True)
    if arguments.csv or not arguments.no_plot:
        print()
    if arguments.csv:
        _announce(write_csv(comparisons, arguments.csv))
    if not arguments.no_plot:
        for comparison, file in zip(comparisons, pictures, strict=True):
            _announce(comparison.save(file, arguments.log_iter, arguments.discard))


def _picture_per_problem(picture: Path, problems: list[str]) -> list[Path]:
    if len(problems) == 1:
        return [picture]
    # A problem's name comes from a file, and must not lead out of the folder.
    names = [re.sub(r"[^\w.-]", "_", problem)[:80] or "logs" for problem in problems]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{number}_{name}" for number, name in enumerate(names, 1)]
    return [picture.with_stem(f"{picture.stem}__{name}") for name in names]


def _require_csv(output: Path) -> None:
    if output.suffix.lower() != ".csv":
        raise ValueError(f"{output}: the table is CSV, so its name must end in .csv")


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
