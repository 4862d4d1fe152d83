"""Runs at one moment, laid out and prepared for the page as far as somebody has asked for it."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from cockpit.comparison.discovery import outcome
from cockpit.comparison.results_table import old_results
from cockpit.dashboard import facts
from cockpit.dashboard.captions import caption_of, name_of
from cockpit.dashboard.health import GradientMap, Health, LayerMap, WeightMap, layer_table
from cockpit.dashboard.roster import Outcome
from cockpit.dashboard.spikes import spikes_json
from cockpit.dashboard.suspects import SuspectScores, suspects_json
from cockpit.dashboard.timeline import Timeline, events_json
from cockpit.dashboard.wire import (
    LONGEST_TEXT,
    Json,
    Window,
    id_text,
    row_json,
    settled_json,
    value_text,
)
from cockpit.diagnosis import Check, checklist, diagnose
from cockpit.diagnosis.finding import MEASURED_AT
from cockpit.instruments import Instrument, Readings
from cockpit.instruments.advice import recommendations
from cockpit.instruments.charts import Heading
from cockpit.instruments.curvature import SpectrumGauge
from cockpit.instruments.histograms import GradientHistogram, JointHistogram
from cockpit.instruments.noise import GradientTestsGauge, TopSamplesGauge
from cockpit.instruments.screens import SCREENS, plan_screen
from cockpit.log import Log
from cockpit.text import one_line

_LOSS, _ACCURACY, _RATE = "gauge:mini_batch_loss", "gauge:train_accuracy", "gauge:learning_rate"
_NORM, _ALPHA, _DISTANCE = "gauge:grad_norm", "gauge:alpha", "gauge:d2init"
_GRADIENTS, _WEIGHTS, _RATIO = "layers:gradient", "layers:weight", "tensors:update_ratio"

# The most telling first. A log may lack some, and the loss is the last resort.
_INSTRUMENTS = {
    "non_finite": (_LOSS, _GRADIENTS, _NORM),
    "lr_too_high": (_LOSS, _NORM, _ALPHA, _GRADIENTS),
    "lr_too_low": (_LOSS, _ALPHA, _RATIO, _DISTANCE, _WEIGHTS),
    "vanishing_gradients": (_GRADIENTS, _LOSS),
    "dead_units": ("activations:dead", _GRADIENTS),
    "saturated_units": ("activations:saturated", _GRADIENTS),
    "attention_growth": ("layers:attention", _LOSS),
    "loss_spikes": (_LOSS, _NORM),
    "bad_init": (_WEIGHTS, _GRADIENTS),
    "overfitting": (_LOSS, _ACCURACY),
    "data_leakage": (_LOSS, _ACCURACY),
    "eval_mode": (_LOSS, _ACCURACY),
    "train_mode_in_eval": (_LOSS, _ACCURACY),
    "zero_grad_missing": (_LOSS, _DISTANCE, _NORM),
    "gradients_discarded": (_LOSS, _DISTANCE),
    "not_updating": (_DISTANCE, _WEIGHTS),
    "not_in_optimizer": (_RATIO, "tensors:update_size", _WEIGHTS),
    "detached_graph": (_GRADIENTS, _WEIGHTS),
    "scheduler_misconfigured": (_RATE, _LOSS),
    "double_softmax": (_LOSS, _NORM),
    "input_scale": ("gauge:hist_1d", _GRADIENTS),
    "target_scale": (_LOSS, _NORM),
    "unshuffled_data": (_LOSS, "gauge:norm_test"),
    "updates_lost": (_RATIO, _DISTANCE, _WEIGHTS),
}
_MOST_INSTRUMENTS = 2
_MOST_NUMBERS = 16
MOST_FINDINGS = 100


def diagnosed(log: Log) -> tuple[list[dict[str, Any]], str]:
    """The findings, cause first, and a remark if they are only those announced in training."""
    try:
        return [finding.as_dict() for finding in diagnose(log)], ""
    except Exception as error:  # The instruments are worth seeing all the same.
        remark = f"Diagnosis failed ({_cause(error)}); these were found in training."
        return list(log.findings), remark


def _cause(error: Exception) -> str:
    return one_line(f"{type(error).__name__}: {error}")


def checks_json(log: Log) -> Json:
    """Every check, or a remark on why there are none. `log.findings` are those of `diagnosed`."""
    try:
        checks = checklist(log)
    except Exception as error:  # The findings are worth seeing all the same.
        return {"rows": [], "remark": f"The checks could not be listed ({_cause(error)})."}
    faults = [f for f in log.findings[:MOST_FINDINGS] if f["severity"] != "info"]
    return {"rows": [_check_json(check, faults) for check in checks], "remark": ""}


def _check_json(check: Check, faults: Sequence[Mapping[str, Any]]) -> Json:
    """A failed check leads to its finding, or to the cause that its finding is folded into."""

    def accounts_for_it(finding: Mapping[str, Any]) -> bool:
        symptoms = _take_list(dict(finding.get("evidence", {})), "symptoms", dict)
        return any(each.get("code") in check.codes for each in (finding, *symptoms))

    findings = filter(accounts_for_it, faults if check.status == "failed" else ())
    return check._asdict() | {
        # It may join the messages of a finding for each code.
        "saw": one_line(check.saw, LONGEST_TEXT * len(check.codes)),
        "codes": list(check.codes),
        "findings": [{key: _text(f, key) for key in ("code", "where")} for f in findings],
    }


def finding_json(finding: Mapping[str, Any], available: Mapping[str, Sequence[str]]) -> Json:
    """`available` has the log keys of each instrument that has data, by its name."""
    evidence = dict(finding.get("evidence", {}))
    keys, symptoms = _take_list(evidence, "keys", str), _take_list(evidence, "symptoms", dict)
    named = [name for key in keys for name, shown in available.items() if key in shown]
    wanted = dict.fromkeys([*_INSTRUMENTS.get(finding["code"], ()), *named, _LOSS])
    dates = evidence.pop(MEASURED_AT) if isinstance(evidence.get(MEASURED_AT), dict) else {}
    if isinstance(evidence.get("ids"), list):
        evidence["ids"] = list(map(id_text, evidence["ids"]))
    numbers = list(evidence.items())[:_MOST_NUMBERS]
    return {
        **{key: _text(finding, key) for key in ("code", "where", "message", "fix")},
        "severity": finding["severity"] if finding["severity"] in ("error", "warning") else "info",
        "step": finding.get("step"),
        "evidence": [
            [one_line(key).replace("_", " "), value_text(value), _when(dates.get(key))]
            for key, value in numbers
        ],
        "symptoms": [
            [_text(s, "code"), _text(s, "message"), _when(s.get("step"))]
            for s in symptoms[:_MOST_NUMBERS]
        ],
        "instruments": [name for name in wanted if name in available][:_MOST_INSTRUMENTS],
    }


def _take_list(evidence: dict[str, Any], key: str, kind: type) -> list[Any]:
    items = evidence.get(key)
    is_expected = isinstance(items, list) and all(isinstance(item, kind) for item in items)
    return evidence.pop(key) if is_expected else []


def _when(steps: Any) -> str:
    match steps:
        case int():
            return f"step {steps:,}"
        case [int() as first, int() as last]:
            return f"steps {first:,} to {last:,}"
    return ""


def _text(finding: Mapping[str, Any], key: str) -> str:
    return one_line(finding.get(key) or "", LONGEST_TEXT)


_TIMELINE = Timeline()
# The overview shows the first six that have data, and that the open finding does not show.
_AT_A_GLANCE = (
    *("gauge:mini_batch_loss", "gauge:train_accuracy", "layers:gradient", "gauge:grad_norm"),
    *("gauge:learning_rate", "gauge:attention_logits", "gauge:alpha", "layers:weight"),
    "gauge:d2init",
)
# These show one step, which the slider chooses.
_MOMENTARY = (GradientHistogram, JointHistogram, SpectrumGauge, TopSamplesGauge, GradientTestsGauge)


class ViewLayout:
    """The two screens as matplotlib lays them out, and the views that only the page has.

    Attributes:
        instruments: All of them, by name.
        rows: By view.
        footnotes: By view.
    """

    def __init__(self, run: Readings) -> None:
        self.instruments: dict[str, Instrument] = {}
        self.rows: dict[str, list[Json]] = {}
        self.footnotes: dict[str, list[str]] = {}
        for screen in SCREENS:
            plan, footnotes = plan_screen(screen, run)
            self.rows[screen] = [self._row(s.instruments, s.widths, s.headings) for s in plan]
            self.footnotes[screen] = [one_line(note, LONGEST_TEXT) for note in footnotes]
        self.health = Health(run)
        self.rows["layers"] = [self._row([GradientMap(self.health), WeightMap(self.health)])]
        self.rows["events"] = [self._row([_TIMELINE])]
        self.rows["summary"] = []
        self.rows["examples"] = [self._row([SuspectScores()])] if run.log.suspects() else []
        glance = [self.instruments[name] for name in _AT_A_GLANCE if name in self.instruments]
        # Two more stand in for those that a finding shows.
        most = 8 if run.log.findings else 6
        self.rows["overview"] = [self._row([i for i in glance if i.has_data(run)][:most])]
        if run.log.events:
            self.rows["overview"].append(self._row([_TIMELINE]))

    def names(self, view: str) -> list[str]:
        return [name for row in self.rows[view] for name in row["panels"]]

    def _row(
        self,
        instruments: Sequence[Instrument],
        widths: Sequence[float] = (),
        headings: Sequence[Heading] = (),
    ) -> Json:
        named = {name_of(instrument): instrument for instrument in instruments}
        self.instruments |= named
        return row_json(list(named), widths or [1] * len(named), headings)


class PreparedRun:
    """All that the page shows of a log as it is now. Each part is prepared once, on demand.

    Args:
        most_stops: The positions of the slider.
        most_events: The rows of the table of events, for each kind.
    """

    def __init__(self, log: Log, most_stops: int = 400, most_events: int = 100) -> None:
        self._log = copy(log)
        self._remark = ""
        self._most_stops, self._most_events = most_stops, most_events
        self._run: Readings | None = None
        self._excerpt: tuple[tuple[Window, bool], Readings] | None = None
        self._panels: dict[tuple[str, bool], Json] = {}
        self._views: dict[tuple[str, bool], Json] = {}

    def readings(self, log_steps: bool = False) -> Readings:
        """The log as instruments see it, with the findings that diagnosis gives now."""
        if self._run is None:
            self._log.findings, self._remark = diagnosed(self._log)
            self._run = Readings(self._log)
        return self._run.on_log_steps(True) if log_steps else self._run

    @cached_property
    def head(self) -> Json:
        """What every view shows: the findings, the spikes, and the run in a few figures."""
        run = self.readings()
        findings = run.log.findings
        instruments = self._layout.instruments.items()
        available = {name: i.keys for name, i in instruments if i.has_data(run)}
        with np.errstate(all="ignore"):
            figures = facts.headline(run)
        return {
            "findings": [finding_json(f, available) for f in findings[:MOST_FINDINGS]],
            "more_findings": max(len(findings) - MOST_FINDINGS, 0),
            "is_observed": bool(self._log.observations),
            "remark": self._remark,
            "facts": figures,
            "spikes": spikes_json(run),
            "span": facts.span(run),
        }

    @cached_property
    def outcome(self) -> Outcome:
        """It needs no diagnosis, so that the table of runs is quick to fill."""
        run = self._run or Readings(self._log)
        span = facts.span(run)
        return Outcome(*outcome(run), span[-1] if span else None, old_results(run))

    def view(self, view: str, log_steps: bool) -> Json:
        """The instruments of a view over the whole run, and its tables."""
        if (view, log_steps) not in self._views:
            with np.errstate(all="ignore"):
                self._views[view, log_steps] = {
                    "rows": self._layout.rows[view],
                    "footnotes": self._layout.footnotes.get(view, []),
                    "panels": {name: self._panel(name, log_steps) for name in self._names(view)},
                    "stops": self._stops(view, self.readings()),
                    **self._tables(view, self._log),
                }
        return self._views[view, log_steps]

    def zoomed(self, view: str, window: Window, log_steps: bool) -> Json:
        """What is drawn against the step, prepared anew from the steps in `window` alone."""
        if self._excerpt is None or self._excerpt[0] != (window, log_steps):
            self._excerpt = (window, log_steps), self.readings(log_steps).between(*window)
        part = self._excerpt[1]
        panels = {}
        for name, panel in self.view(view, log_steps)["panels"].items():
            instrument = self._layout.instruments[name]
            if isinstance(instrument, LayerMap):
                instrument = replace(instrument, window=window)
            if any(chart["timed"] for chart in panel["charts"]):
                panels[name] = settled_json(instrument.panel(part))
        events = self._tables(view, part.log) if view == "events" else {}
        return {"panels": panels, "stops": self._stops(view, part), **events}

    def moment(self, view: str, step: int) -> Json:
        """The instruments that show one step, as they stood after `step`."""
        then, instruments = self.readings().until(step), self._layout.instruments
        panels = {name: settled_json(instruments[name].panel(then)) for name in self._sliding(view)}
        for panel in panels.values():
            panel["charts"] = [None if chart["timed"] else chart for chart in panel["charts"]]
        return panels

    @cached_property
    def _layout(self) -> ViewLayout:
        return ViewLayout(self.readings())

    @cached_property
    def _checks(self) -> Json:
        """Not in `head`, which every view and every compared run pays for."""
        return checks_json(self.readings().log)

    @cached_property
    def _advice(self) -> list[Json]:
        return [vars(each) for each in recommendations(self.readings())]

    def _names(self, view: str) -> list[str]:
        findings = self.head["findings"] if view == "overview" else []
        evidence = [name for finding in findings for name in finding["instruments"]]
        return list(dict.fromkeys([*evidence, *self._layout.names(view)]))

    def _sliding(self, view: str) -> list[str]:
        instruments = self._layout.instruments
        return [name for name in self._names(view) if isinstance(instruments[name], _MOMENTARY)]

    def _panel(self, name: str, log_steps: bool) -> Json:
        if (name, log_steps) not in self._panels:
            panel = self._layout.instruments[name].panel(self.readings(log_steps))
            self._panels[name, log_steps] = settled_json(panel) | {"caption": caption_of(name)}
        return self._panels[name, log_steps]

    def _stops(self, view: str, run: Readings) -> list[int]:
        keys = {key for name in self._sliding(view) for key in self._layout.instruments[name].keys}
        steps = sorted(set().union(*(run.column(key)[0] for key in keys)))
        # A stride that doubles keeps the stops of a growing run in place.
        stride = 1 << (max(len(steps) - 1, 0) // self._most_stops).bit_length()
        return [*steps[:-1:stride], *steps[-1:]]

    def _tables(self, view: str, log: Log) -> Json:
        if view == "overview":
            return {"checks": self._checks, "advice": self._advice}
        if view == "events":
            return {"events": events_json(log, self._most_events)}
        if view == "examples":
            return {"suspects": suspects_json(log)}
        if view == "layers":
            return {"layers": layer_table(self._layout.health)}
        return {"tables": facts.tables(self.readings())} if view == "summary" else {}
