"""What a log says, once its records are merged."""

from collections import Counter
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from cockpit.extras import how_to_install
from cockpit.log.columns import Column, Table, spread_columns
from cockpit.log.records import Record, header, is_header
from cockpit.log.settings import settings_by_step
from cockpit.log.suspects import TOTALS, as_rows
from cockpit.log.vitals import from_other_records

if TYPE_CHECKING:
    import pandas

# A resume may void the latest.
_RANKINGS_KEPT = 4


class Series(NamedTuple):
    """The history of one key, sorted by step."""

    steps: list[int]
    values: list[Any]


class Log:
    """The merged records of a run, as plain Python data.

    Attributes:
        steps: `{step: {key: value}}`, the quantities.
        notes: `{step: {key: note}}`. A value without a note is exact.
        metrics: `{step: {key: value}}`, what the user logged.
        events: Dicts with "step", "event" and "data", in the order of logging.
        observations: `{step: {key: value}}`, the structure of the run that diagnosis reads.
        findings: Those announced during training, as dicts. `diagnose` has the last word.
        resumed_at: The steps at which the run went on after a pause or from a checkpoint.
        meta: The header. Its "parameters" are the tensors tracked last.
        path: The file, or None for a log in memory.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.steps: Table = {}
        self.notes: Table = {}
        self.metrics: Table = {}
        self.events: list[dict[str, Any]] = []
        self.observations: Table = {}
        self.findings: list[dict[str, Any]] = []
        self.resumed_at: list[int] = []
        self.meta: dict[str, Any] = header([])
        self.path = path
        self._vitals: dict[str, Column] = {}
        self._settings: Table = {}
        self._suspects: Table = {}
        self._ahead: list[Record] = []
        self._postponed: dict[str, frozenset[int]] = {}
        self._finding_records: list[tuple[int, dict[str, Any]]] = []
        self._first_parameters: list[dict[str, Any]] = []
        self._parameter_changes: dict[int, list[dict[str, Any]]] = {}

    def __repr__(self) -> str:
        place = "in memory" if self.path is None else f"at {self.path}"
        return f"<Log {place}: {len(self.steps)} tracked steps>"

    def __copy__(self) -> "Log":
        """A copy that later steps do not reach. It shares their values."""
        still = Log()
        vars(still).update({name: copy(member) for name, member in vars(self).items()})
        still._vitals = {key: dict(column) for key, column in still._vitals.items()}
        return still

    def add(self, record: Record) -> None:
        """Merge one record, the header included. Unknown kinds are ignored."""
        if is_header(record):
            self.meta = dict(record)
            self._first_parameters = record.get("parameters", [])
            self._update_meta()
            return
        if "step" not in record:
            return
        step = record["step"]
        if record.get("resume"):
            self._void_from(step)
        if record.get("ahead"):
            self._ahead.append(record)
        if "parameters" in record:
            self._parameter_changes[step] = record["parameters"]
            self._update_meta()
        if record.get("values"):
            self.steps.setdefault(step, {}).update(record["values"])
            self._withdraw_skips(step, record["values"])
        for key, note in record.get("notes", {}).items():
            self._add_note(step, key, note)
        if record.get("metrics"):
            self.metrics.setdefault(step, {}).update(record["metrics"])
        for key, values in record.get("vitals", {}).items():
            known = ((at, value) for at, value in enumerate(values, step) if value is not None)
            self._vitals.setdefault(key, {}).update(known)
        if record.get("settings"):
            self._settings[step] = self._settings.get(step, {}) | record["settings"]
        if "suspects" in record:
            self._suspects[step] = record["suspects"]
            for outdated in sorted(self._suspects)[:-_RANKINGS_KEPT]:
                del self._suspects[outdated]
        if "event" in record:
            data = record.get("data", {})
            self.events.append({"step": step, "event": record["event"], "data": data})
        if record.get("observations"):
            self.observations.setdefault(step, {}).update(record["observations"])
        if "finding" in record:
            self._finding_records.append((step, record["finding"]))
            self._add_finding(step, record["finding"])

    @property
    def vitals(self) -> dict[str, Series]:
        """`loss`, `learning_rate` and `grad_norm` at every step, whatever was tracked.

        Further parameter groups have `learning_rate_1` and so on. For the steps of a log that has
        no record of them, these are the best values that it holds. It is built on each access.
        """
        # From copies, since training may add to the log while a window's thread reads it.
        log = copy(self)
        metrics = {step: dict(row) for step, row in log.metrics.items()}
        columns = from_other_records(log.steps, metrics, log.observations, log.events)
        for key, column in log._vitals.items():
            columns.setdefault(key, {}).update(column)
        return {
            key: Series(steps := sorted(column), [column[step] for step in steps])
            for key, column in columns.items()
        }

    @property
    def settings(self) -> dict[str, Any]:
        """What the run was at its end: `optimizers`, `batch_size`, the user's `own`, and so on.

        What is not known is left out. An older log gives what its other records show.
        """
        return {key: value for row in self.settings_by_step.values() for key, value in row.items()}

    @property
    def settings_by_step(self) -> Table:
        """`{step: {key: value}}`: each setting where it was first seen, and where it changed."""
        return settings_by_step(self, dict(self._settings))

    def suspects(self) -> list[dict[str, Any]]:
        """Up to 2,000 examples whose label or target may be wrong, the most suspect first.

        Each has `id`, `score`, `flagged`, its mean `loss` and how often it was `seen`. Where there
        are classes it has `label`, `predicted` and `margin`. One without a given id has the `step`
        and `row` at which it first came.
        """
        return as_rows(self._ranking) if self._ranking else []

    @property
    def suspect_totals(self) -> dict[str, Any]:
        """Of all `examples`, how many are `flagged` by a score above `cut`. Empty if unknown."""
        return {
            name: self._ranking.get(name, blank) for name, blank in TOTALS.items() if self._ranking
        }

    @property
    def _ranking(self) -> dict[str, Any]:
        rankings = dict(self._suspects)
        return rankings[max(rankings)] if rankings else {}

    def parameters_at(self, step: int) -> list[dict[str, Any]]:
        """The tensors that a list at `step` describes. Empty where the log does not name them."""
        changes = [start for start in self._parameter_changes if start <= step]
        return self._parameter_changes[max(changes)] if changes else self._first_parameters

    def logged_ahead_of(self, step: int) -> list[Record]:
        """The records of metrics and events at `step` that were made before its training began."""
        return [record for record in self._ahead if record["step"] == step]

    def series(self, key: str) -> Series:
        """The history of a quantity, or else of a metric. Empty for an unknown key."""
        for table in (self.steps, self.metrics):
            if steps := sorted(step for step, row in table.items() if key in row):
                return Series(steps, [table[step][key] for step in steps])
        return Series([], [])

    def batches_seen(self, loader: int | str | None = None) -> dict[str, int]:
        """How many batches each phase saw, from all loaders or from one.

        "train" counts evaluation passes over the training data, and "training" the batches that
        were passed to `events.training_loss`.
        """
        seen: Counter[str] = Counter()
        for event in self.events:
            data = event["data"]
            phase = {"evaluation": data.get("phase"), "training_loss": "training"}.get(
                event["event"]
            )
            counted = isinstance(phase, str) and type(data.get("batches")) is int
            if counted and loader in (None, data.get("loader")):
                seen[str(phase)] += data["batches"]
        return dict(seen)

    def to_pandas(self) -> "pandas.DataFrame":
        """Vitals, quantities and metrics, a row per step. A list by tensor gives `key/tensor`."""
        try:
            import pandas
        except ImportError as error:
            raise ImportError(
                f"Log.to_pandas() needs the `pandas` extra: {how_to_install('pandas')}"
            ) from error
        columns = spread_columns(self.vitals, self.steps, self.metrics, self.parameters_at)
        steps = sorted(set().union(*columns.values()))
        index = pandas.Index(steps, name="step", dtype="int64")
        return pandas.DataFrame(
            {name: pandas.Series(cells) for name, cells in columns.items()}, index=index
        )

    def _add_note(self, step: int, key: str, note: dict[str, Any]) -> None:
        if not note:
            return
        if note.get("postponed"):
            if key in self.steps.get(step, ()):
                return
            self._postponed[key] = self._postponed.get(key, frozenset()) | {step}
        elif "skipped" in note:
            self._withdraw_postponements(step, key)
        merged = self.notes.setdefault(step, {}).setdefault(key, {})
        methods = [*merged.get("method", ()), *note.get("method", ())]
        merged.update(note)
        if methods:
            merged["method"] = list(dict.fromkeys(methods))

    def _add_finding(self, step: int, finding: dict[str, Any]) -> None:
        identity = finding["code"], finding.get("where")
        places = (i for i, f in enumerate(self.findings) if (f["code"], f["where"]) == identity)
        place = next(places, len(self.findings))
        blank: Record = {"step": step, "where": None, "message": "", "evidence": {}, "fix": ""}
        self.findings[place : place + 1] = [] if finding.get("withdrawn") else [blank | finding]

    def _withdraw_skips(self, step: int, values: dict[str, Any]) -> None:
        for key in self._postponed.keys() & values.keys():
            self._withdraw_postponements(step, key)
        for key in self.notes.get(step, {}).keys() & values.keys():
            self._withdraw_skip(step, key)

    def _withdraw_postponements(self, until: int, key: str) -> None:
        """Work that was put off has been taken up at the step `until`."""
        steps = self._postponed.pop(key, frozenset())
        if later := frozenset(step for step in steps if step > until):
            self._postponed[key] = later
        for step in steps - later:
            self._withdraw_skip(step, key)

    def _withdraw_skip(self, step: int, key: str) -> None:
        # In a new row, since copies of the log share the old one.
        row = dict(self.notes[step])
        row[key] = {name: x for name, x in row[key].items() if name not in ("skipped", "postponed")}
        if row := {name: note for name, note in row.items() if note}:
            self.notes[step] = row
        else:
            del self.notes[step]

    def _void_from(self, first: int) -> None:
        # In place, because a live Cockpit hands these containers to its user.
        tables: list[Column] = [self.steps, self.notes, self.metrics, self.observations]
        self._postponed = {
            key: frozenset(step for step in steps if step < first)
            for key, steps in self._postponed.items()
        }
        for table in [
            *tables,
            self._settings,
            self._suspects,
            self._parameter_changes,
            *self._vitals.values(),
        ]:
            for step in [step for step in table if step >= first]:
                del table[step]
        self._ahead = [record for record in self._ahead if record["step"] < first]
        self.resumed_at[:] = [*(step for step in self.resumed_at if step < first), first]
        self.events[:] = [event for event in self.events if event["step"] < first]
        self._finding_records = [entry for entry in self._finding_records if entry[0] < first]
        self.findings.clear()
        for step, finding in self._finding_records:
            self._add_finding(step, finding)
        self._update_meta()

    def _update_meta(self) -> None:
        self.meta["parameters"] = self.parameters_at(max(self._parameter_changes, default=0))
