"""The records of a log: what they must hold, and their text."""

import json
from typing import Any

from cockpit.log.values import MAX_DEPTH, plain, restore_non_finite, spell_non_finite

FORMAT = "cockpit-log"
VERSION = 1

Record = dict[str, Any]

_STEP_FIELDS = frozenset({"values", "notes", "metrics", "event", "parameters", "resume"})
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
        record["step"] = _step(raw)
        _check_fields(record, raw)
    if "parameters" in raw:
        _check_parameters(raw["parameters"])
        record["parameters"] = raw["parameters"]  # A tensor may be named "NaN".
    return record


def _check_version(raw: Record) -> None:
    version: Any = raw.get("version")
    _expect(version, float, '"version"')
    if version > VERSION:
        raise ValueError(
            f"the log has format version {version}, and this Cockpit reads up to "
            f"version {VERSION}; upgrade cockpit-debugger"
        )
    if version != VERSION:
        raise ValueError(f"there is no format version {version}")


def _step(raw: Record) -> int:
    if "step" not in raw:
        raise ValueError('the record has no "step"')
    step = raw["step"]
    if type(step) is float and step.is_integer():
        step = int(step)
    _expect(step, int, '"step"')
    if abs(step) >= 2**63:
        raise ValueError('"step" does not fit into 64 bits')
    return step


def _check_fields(record: Record, raw: Record) -> None:
    for field, kind in (("values", dict), ("notes", dict), ("metrics", dict), ("resume", bool)):
        if field in raw:
            _expect(raw[field], kind, f'"{field}"')
    if "event" in raw:
        _expect(raw["event"], str, '"event"')
        _expect(raw.get("data", {}), dict, '"data"')
        record["event"] = raw["event"]
    for key, raw_note in raw.get("notes", {}).items():
        _expect(raw_note, dict, f"the note on {_quote(key)}")
        note = record["notes"][key]
        if "skipped" in note:
            note["skipped"] = raw_note["skipped"]
            _expect(note["skipped"], str, f'"skipped" of {_quote(key)}')
        if "method" in note:
            _expect_list(note["method"], str, f'"method" of {_quote(key)}')
        if note.get("stderr") is not None:
            _expect(note["stderr"], float, f'"stderr" of {_quote(key)}')


def _check_parameters(parameters: Any) -> None:
    _expect_list(parameters, dict, '"parameters"')
    for parameter in parameters:
        _expect(parameter.get("name"), str, 'the "name" of a parameter')
        _expect_list(parameter.get("shape"), int, f'"shape" of {_quote(parameter["name"])}')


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
