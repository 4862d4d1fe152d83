"""From the records of a log to named numbers, histograms and texts."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from cockpit.log import Log
from cockpit.log.columns import BY_TENSOR, NOT_BY_TENSOR, TOTALS
from cockpit.log.records import Record
from cockpit.log.values import is_numbers
from cockpit.sinks.sink import VITALS_PREFIX, Histogram, Report
from cockpit.text import printable

Numbers = Iterator[tuple[str, float]]

_NO_CURVE = re.compile(r"time|params|spectrum|(param_\d+_)?hist_2d")
_LONGEST_LIST = 32
# Those that come with every batch would bury the others.
_UNTOLD_EVENTS = ("metrics", "training_loss", "evaluation", "evaluation_batch")


class Reporter:
    """Makes the reports of one sink."""

    def __init__(self, log: Log, per_tensor: bool) -> None:
        self._log, self._per_tensor = log, per_tensor
        self._told: set[tuple[str, str]] = set()
        self._vitals: dict[int, dict[str, float]] = {}
        self._sent_until = -math.inf

    def reports(self, record: Record) -> list[Report]:
        """None for a record that holds nothing to show, and one for each step of vitals."""
        reports, first = [], record["step"]
        if record.get("resume"):
            reports = self._release_vitals(before=first)
            self._vitals, self._sent_until = {}, first - 1
        reports += filter(None, [self._report(record)])
        if "vitals" in record:
            for key, values in record["vitals"].items():
                name = VITALS_PREFIX + _name(key)
                for step, value in enumerate(values, first):
                    if value is not None and step > self._sent_until:
                        self._vitals.setdefault(step, {})[name] = float(value)
            # The newest step may be written again, and a sink cannot take a value back.
            reports += self._release_vitals(before=max(self._vitals, default=0))
        return reports

    def last_reports(self) -> list[Report]:
        """The vitals that wait, and what was postponed and never measured after that."""
        report = Report(max(self._log.notes, default=0))
        rows = (self._log.notes[step] for step in sorted(self._log.notes))
        self._add_notes(
            report, {k: n for row in rows for k, n in row.items() if n.get("postponed")}
        )
        return [*self._release_vitals(before=math.inf), *filter(None, [report])]

    def _release_vitals(self, before: float) -> list[Report]:
        """Reports of the vitals that wait, in the order of their steps."""
        steps = sorted(step for step in self._vitals if step < before)
        self._sent_until = max([self._sent_until, *steps])
        return [Report(step, self._vitals.pop(step)) for step in steps]

    def _report(self, record: Record) -> Report:
        report = Report(record["step"], resumed=bool(record.get("resume")))
        values = record.get("values", {})
        for key, value in values.items():
            report.scalars.update(self._quantity(report.step, key, value))
        for key, value in record.get("metrics", {}).items():
            report.scalars.update(_flattened(f"cockpit.metrics/{_name(key)}", value))
        if "hist_1d" in values and len(values.get("edges", ())) == len(values["hist_1d"]) + 1:
            histogram = Histogram(list(values["hist_1d"]), list(values["edges"]))
            report.histograms["cockpit/gradient_elements"] = histogram
        # A value may yet follow what is postponed, and a sink cannot take a text back.
        notes = record.get("notes", {})
        self._add_notes(report, {key: n for key, n in notes.items() if not n.get("postponed")})
        if "finding" in record:
            report.texts["cockpit/findings"] = _finding(record["finding"], record)
        if "event" in record and record["event"] not in _UNTOLD_EVENTS:
            data = json.dumps(record.get("data", {}), ensure_ascii=False, default=str)
            report.texts["cockpit/events"] = printable(f"{record['event']} {data}")
        return report

    def _quantity(self, step: int, key: str, value: Any) -> Numbers:
        name = _name(key)
        if key == "top_samples" and isinstance(value, Mapping):
            yield from _flattened("cockpit/median_sample_norm", value.get("median_norm"))
        elif _NO_CURVE.fullmatch(key) or NOT_BY_TENSOR.fullmatch(key):
            return
        elif not isinstance(value, list | Mapping):
            yield from _flattened(f"cockpit/{name}", value)
        else:
            if key in TOTALS and isinstance(value, list) and is_numbers(value):
                yield f"cockpit/{name}", TOTALS[key][1](value)
            if self._per_tensor:
                yield from _flattened(f"cockpit.{name}", self._by_tensor(step, key, value))

    def _by_tensor(self, step: int, key: str, value: Any) -> Any:
        names = [parameter["name"] for parameter in self._log.parameters_at(step)]
        if is_numbers(value) and len(value) == len(names):
            return dict(zip(names, value, strict=True))
        return dict(enumerate(value)) if key in BY_TENSOR else value

    def _add_notes(self, report: Report, notes: Mapping[str, Mapping[str, Any]]) -> None:
        """A curve does not show that it is an estimate, or why it ends, so a text says it once."""
        lines = []
        for key, note in notes.items():
            errors = dict(zip(("low", "high"), note.get("interval", ()), strict=False))
            for name, error in {**errors, "stderr": note.get("stderr")}.items():
                report.scalars.update(_flattened(f"cockpit/{_name(key)}_{name}", error))
            skipped = note.get("skipped")
            remark = f"skipped: {skipped}" if skipped else ", ".join(note.get("method", ()))
            topic = key, re.sub(r"\d", "", remark)
            if remark and topic not in self._told:
                self._told.add(topic)
                lines.append(printable(f"{key}: {remark}"))
        if lines:
            report.texts["cockpit/notes"] = "\n".join(lines)


def _name(key: object) -> str:
    return printable(str(key)) or "_"


def _flattened(name: str, value: Any) -> Numbers:
    if isinstance(value, int | float):
        try:
            yield name, float(value)
        except OverflowError:  # A whole number may be too large for a float.
            yield name, math.inf if value > 0 else -math.inf
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(f"{name}/{_name(key)}", item)
    elif isinstance(value, list) and len(value) <= _LONGEST_LIST:
        yield from _flattened(name, dict(enumerate(value)))


def _finding(finding: Mapping[str, Any], record: Record) -> str:
    place = f" in {finding['where']}" if finding.get("where") else ""
    if finding.get("withdrawn") or record.get("withdrawn"):
        return printable(f"withdrawn: {finding.get('code')}{place}")
    fix = f" Fix: {finding['fix']}" if finding.get("fix") else ""
    heading = f"{finding.get('severity')}: {finding.get('code')}{place}"
    return printable(f"{heading}. {finding.get('message')}{fix}")
