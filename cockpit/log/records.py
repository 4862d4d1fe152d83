"""The records of a log: what they must hold, and their text."""

import json
from typing import Any

from cockpit.log.columns import NUMERIC
from cockpit.log.suspects import COLUMNS, TOTALS
from cockpit.log.values import MAX_DEPTH, is_numbers, plain, restore_non_finite, spell_non_finite
from cockpit.log.vitals import as_float32, shortened

FORMAT = "cockpit-log"
VERSION = 1

Record = dict[str, Any]

_STEP_FIELDS = frozenset(
    {"values", "notes", "metrics", "event", "parameters", "resume", "observations", "finding"}
    | {"vitals", "settings", "suspects"}
)
_KINDS = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
}
_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def header(parameters: list[dict[str, Any]], **extra: Any) -> Record:
    """The first record of a log. Each of `parameters` has a "name" and a "shape"."""
    fixed = {"format": FORMAT, "version": VERSION, "parameters": parameters}
    return {key: plain(value) for key, value in dict(**fixed, **extra).items()}


def is_header(record: Any) -> bool:
    return isinstance(record, dict) and record.get("format") == FORMAT


def encode(record: Record) -> bytes:
    """One line of strict JSON, in ASCII, which `decode` is sure to accept.

    Raises:
        TypeError: The record holds something that `plain` refuses.
        ValueError: A field has the wrong type.
    """
    record = {field: _plain_field(content) for field, content in record.items()}
    decode(record)
    if "vitals" in record:
        record |= shortened(record["vitals"])
    try:
        return _encode(record).encode()
    except ValueError:
        return _encode(spell_non_finite(record)).encode()


def _plain_field(content: Any) -> Any:
    # The limit on nesting applies to each value, wherever a record keeps it.
    if isinstance(content, dict) and all(type(key) is str for key in content):
        return {key: plain(value) for key, value in content.items()}
    return plain(content)


def decode(raw: Any) -> Record:
    """Check a parsed record, and turn its spelled-out non-finite numbers into floats.

    Raises:
        ValueError: With the field that is wrong, and what belongs there.
    """
    _expect(raw, dict, "a record")
    try:
        record = {
            field: restore_non_finite(content, MAX_DEPTH + isinstance(content, dict))
            for field, content in raw.items()
        }
    except OverflowError:
        raise ValueError("an integer is too large") from None

    if is_header(raw):
        _check_version(raw)
        record.setdefault("parameters", [])
    elif not _STEP_FIELDS.isdisjoint(raw):
        if "step" not in raw:
            raise ValueError('the record has no "step"')
        record["step"] = _integer(raw["step"], '"step"')
        _check_fields(record, raw)
    if "parameters" in raw:
        record["parameters"] = _parameters(raw["parameters"])  # Raw: a name may be "NaN".
    return record


def _check_version(raw: Record) -> None:
    version: Any = raw.get("version")
    _expect(version, float, '"version"')
    if version > VERSION:
        raise ValueError(
            f"the log has format version {version}, and this Cockpit reads up to "
            f"version {VERSION}; upgrade Cockpit"
        )
    if version != VERSION:
        raise ValueError(f"there is no format version {version}")


def _integer(number: Any, what: str) -> int:
    if type(number) is float and number.is_integer():
        number = int(number)
    _expect(number, int, what)
    if abs(number) >= 2**63:
        raise ValueError(f"{what} does not fit into 64 bits")
    return number


def _check_fields(record: Record, raw: Record) -> None:
    for field in ("values", "notes", "metrics", "observations", "finding", "vitals", "settings"):
        if field in raw:
            _expect(raw[field], dict, f'"{field}"')
    for field in ("resume", "ahead"):
        _expect(raw.get(field, False), bool, f'"{field}"')
    if "finding" in raw:
        record["finding"] = _finding(record["finding"], raw["finding"])
    if "vitals" in raw:
        record["vitals"] = _vitals(record["vitals"], record.pop("float32", []))
    if "suspects" in raw:
        record["suspects"] = _suspects(record["suspects"], raw["suspects"])
    if "event" in raw:
        _expect(raw["event"], str, '"event"')
        _expect(raw.get("data", {}), dict, '"data"')
        record["event"] = raw["event"]
    for key, value in record.get("values", {}).items():
        if type(value) is not float and key in NUMERIC:
            _check_numeric(key, value)
    for key, note in raw.get("notes", {}).items():
        record["notes"][key] = _note(key, record["notes"][key], note)


def _finding(finding: dict[str, Any], raw: dict[str, Any]) -> dict[str, Any]:
    required = ("code",) if raw.get("withdrawn") else ("code", "severity")
    for field in ("code", "severity", "where", "message", "fix"):
        if field in required or (field in raw and (field, raw[field]) != ("where", None)):
            _expect(raw.get(field), str, f'the "{field}" of a finding')
            finding[field] = raw[field]  # Raw: a text may be "NaN".
    _expect(raw.get("evidence", {}), dict, 'the "evidence" of a finding')
    if raw.get("step") is not None:
        finding["step"] = _integer(raw["step"], 'the "step" of a finding')
    return finding


def _vitals(columns: dict[str, Any], narrow: Any) -> dict[str, Any]:
    _expect_list(narrow, str, '"float32"')
    for key, values in columns.items():
        _expect(values, list, f"the vital {_quote(key)}")
        if not is_numbers(values):
            _expect_list([x for x in values if x is not None], float, f"the vital {_quote(key)}")
    return {key: as_float32(values) if key in narrow else values for key, values in columns.items()}


def _suspects(ranking: dict[str, Any], raw: Any) -> dict[str, Any]:
    _expect(raw, dict, '"suspects"')
    ids: Any = raw.get("id")
    _expect(ids, list, 'the "id" of the suspects')
    # Raw: an id may be "NaN".
    checked: Record = {"id": [x if type(x) is str else _integer(x, "a suspect's id") for x in ids]}
    for name in (name for name in COLUMNS if name in ranking or name == "score"):
        column, what = ranking.get(name, []), f'the "{name}" of the suspects'
        _expect_list(column, float, what)
        if len(column) != len(ids):
            raise ValueError(f"{what} must have an item for each id")
        checked[name] = [_integer(x, what) for x in column] if COLUMNS[name] is int else column
    for name in (name for name in TOTALS if ranking.get(name) is not None):
        _expect(value := ranking[name], float, what := f'the "{name}" of the suspects')
        checked[name] = value if name == "cut" else _integer(value, what)
    return checked


def _check_numeric(key: str, value: Any) -> None:
    if type(value) is list:
        if not is_numbers(value):
            for item in value:
                _check_numeric(key, item)
    elif value is not None:
        _expect(value, float, f'each value of "{key}"')


def _note(key: str, note: Any, raw: Any) -> dict[str, Any]:
    try:
        _expect(note, dict, "it")
        if "skipped" in note:
            _expect(raw["skipped"], str, '"skipped"')
            note["skipped"] = raw["skipped"]
        if "method" in note:
            _expect_list(note["method"], str, '"method"')
        if note.get("stderr") is not None:
            _expect(note["stderr"], float, '"stderr"')
        if "interval" in note:
            _expect_list(note["interval"], float, '"interval"')
            if len(note["interval"]) != 2:
                raise ValueError('"interval" must have a low and a high end')
        if "postponed" in note:
            _expect(note["postponed"], bool, '"postponed"')
    except ValueError as error:
        raise ValueError(f"the note on {_quote(key)}: {error}") from None
    return note


def _parameters(parameters: Any) -> list[dict[str, Any]]:
    _expect_list(parameters, dict, '"parameters"')
    checked = []
    for parameter in parameters:
        _expect(parameter.get("name"), str, 'the "name" of a parameter')
        what = f'the "shape" of {_quote(parameter["name"])}'
        _expect(parameter.get("shape"), list, what)
        shape = [_integer(size, f"each item of {what}") for size in parameter["shape"]]
        checked.append({**parameter, "shape": shape})
    return checked


def _expect_list(items: Any, kind: type, what: str) -> None:
    _expect(items, list, what)
    for item in items:
        _expect(item, kind, f"each item of {what}")


def _expect(value: Any, kind: type, what: str) -> None:
    if type(value) is not kind and not (kind is float and type(value) is int):
        found = _KINDS[type(value)] if type(value) in (dict, list) else _quote(value)
        raise ValueError(f"{what} must be {_KINDS[kind]}, not {found}")


def _quote(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:37]}..."
