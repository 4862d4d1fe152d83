"""How often the diagnosis names a planted fault, and how often it warns of a healthy run."""

import argparse
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import cockpit
from benchmarks.corpus import HALVES, select
from benchmarks.corpus.program import Program
from benchmarks.corpus.replicas import on_every_rank
from benchmarks.corpus.run import ProgramRun


@dataclass(frozen=True)
class Outcome:
    """`trouble` is a failure of Cockpit itself, which counts against it whatever it found."""

    fault: str | None
    findings: Sequence[Any] = ()
    trouble: str = ""

    @property
    def is_right(self) -> bool:
        if self.trouble:
            return False
        if self.fault is None:
            return all(finding.severity == "info" for finding in self.findings)
        return bool(self.findings) and self.findings[0].code == self.fault

    def __str__(self) -> str:
        found = ", ".join(f"{finding.code} ({finding.severity})" for finding in self.findings)
        return "; ".join(filter(None, [found or "nothing found", self.trouble]))


def _log_of(program: Program, folder: Path) -> Path:
    return folder / f"{program.name}.json"


def _gist(findings: Sequence[Any]) -> list[tuple[Any, ...]]:
    return [(f.code, f.severity, f.step, f.where, f.message) for f in findings]


@contextmanager
def _unannounced() -> Iterator[None]:
    """The table shows the findings."""
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def trained(program: Program, rank: int, seed: int, folder: Path) -> Outcome:
    """Train with Cockpit's defaults. The saved log must give the same findings as the run."""
    run = ProgramRun(program, seed, rank)
    run.watch(_log_of(program, folder))
    assert run.cockpit is not None
    with _unannounced():
        try:
            run.train()
        finally:
            run.cockpit.close()  # after a resume, another one than at the start
    findings = run.cockpit.diagnose()
    agree = rank > 0 or _gist(findings) == _gist(rediagnosed(program, folder).findings)
    return Outcome(program.fault, findings, "" if agree else "the saved log gives other findings")


def rediagnosed(program: Program, folder: Path) -> Outcome:
    return Outcome(program.fault, cockpit.diagnose(cockpit.read_log(_log_of(program, folder))))


def preflighted(program: Program, seed: int) -> Outcome:
    run = ProgramRun(program, seed)
    held_out = run.valid_loader if len(run.valid_loader) else None
    report = cockpit.preflight(
        run.model, program.lossfunc, run.train_loader, run.optimizer, held_out
    )
    return Outcome(program.fault, report.findings)


def _outcome(program: Program, options: argparse.Namespace, folder: Path) -> Outcome:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            if options.rediagnose:
                return rediagnosed(program, folder)
            if options.preflight or not program.suits_training:
                return preflighted(program, options.seed)
            return on_every_rank(trained, program, options.seed, folder)
    except Exception as error:
        traceback.print_exc()
        return Outcome(program.fault, trouble=f"crashed with {type(error).__name__}")


def rates(outcomes: Sequence[Outcome]) -> list[str]:
    named = [outcome.is_right for outcome in outcomes if outcome.fault]
    warned = [not outcome.is_right for outcome in outcomes if not outcome.fault]
    shares = {
        "Faulty runs whose first finding is the planted fault": named,
        "Healthy runs with a warning": warned,
    }
    return [
        f"{what}: {sum(s)} of {len(s)}, {sum(s) / len(s):.1%}" for what, s in shares.items() if s
    ]


def _cpu_seconds() -> float:
    """With those of the ranks' processes."""
    return sum(os.times()[:4])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.diagnosis", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a program, a code or a pattern")
    parser.add_argument("--half", choices=HALVES, required=True)
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the logs in this folder")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", "-v", action="store_true", help="print each message too")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--rediagnose", action="store_true", help="train nothing: read --logs")
    source.add_argument(
        "--preflight", action="store_true", help="preflight every program that it could judge"
    )
    return parser


def _programs(options: argparse.Namespace) -> list[Program]:
    programs = select(options.half, options.names)
    if options.preflight:
        programs = [program for program in programs if program.suits_preflight]
    if options.rediagnose:
        if options.logs is None:
            raise ValueError("--rediagnose needs --logs")
        programs = [program for program in programs if program.suits_training]
        if absent := [p.name for p in programs if not _log_of(p, options.logs).exists()]:
            raise ValueError(
                f"{options.logs} lacks {len(absent)} logs, such as that of {absent[0]}"
            )
    if not programs:
        raise ValueError("none of these programs can be judged that way")
    return programs


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    try:
        programs = _programs(options)
    except ValueError as error:
        parser.error(str(error))
    torch.set_num_threads(1)
    outcomes = []
    with TemporaryDirectory() as scratch:
        for program in programs:
            start = _cpu_seconds()
            outcomes.append(outcome := _outcome(program, options, options.logs or Path(scratch)))
            verdict = "ok" if outcome.is_right else "MISS" if program.fault else "ALARM"
            seconds = _cpu_seconds() - start
            print(f"{verdict:5} {program.name:46} {seconds:4.1f} s  {outcome}", flush=True)
            for finding in outcome.findings if options.verbose else ():
                print(f"      step {finding.step}, {finding.where}: {finding.message}")
    print(*rates(outcomes), sep="\n")
    return int(any(outcome.trouble for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
