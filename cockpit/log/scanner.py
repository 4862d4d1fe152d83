"""Walk the outermost JSON array or object item by item, so that a cut costs one item only."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from cockpit.log.values import TOO_DEEP

_SPACE = re.compile(r"[ \t\r\n]*")
# What is left of a number, a literal or an escape when the text ends inside it.
_TORN_TOKEN = re.compile(r"[\w.+\\-]*\s*\Z")


class _CutOffError(Exception):
    """The text ends inside an item."""


class Scanner:
    """Iterates over the items of an array, or the `(key, value)` pairs of an object.

    Iteration raises ValueError for damage anywhere but at the very end.

    Attributes:
        opening: The first character that is not white space.
        end: The position after the last whole item.
        cut_off: Whether the text ended before the closing bracket.
        as_written: Whether the items so far are strict JSON, and laid out as the writer does it.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._start = self._skip_space(0)
        self._bare_constants: list[str] = []
        self._one_a_line = text.startswith("[\n{")
        self.opening = text[self._start : self._start + 1]
        self.end = 0
        self.cut_off = False
        self._parse = _parser(self._bare_constants).raw_decode

    @property
    def as_written(self) -> bool:
        return self._one_a_line and not self._bare_constants

    @property
    def line(self) -> int:
        """The line on which the current item starts."""
        return self._text.count("\n", 0, self._start) + 1

    def __iter__(self) -> Iterator[Any]:
        text, closing = self._text, "]" if self.opening == "[" else "}"
        position = self._skip_space(self._start + 1)
        try:
            while self._peek(position) != closing:
                self._start = position
                item, end = self._item(position) if closing == "]" else self._pair(position)
                self._note_layout(position, end)
                self.end = end
                yield item
                position = self._skip_space(end)
                if self._peek(position) == ",":
                    position = self._skip_space(position + 1)
                elif text[position] != closing:
                    raise self._damage(position, f"expecting ',' or '{closing}' after a record")
        except _CutOffError:
            self.cut_off = True
            return
        position = self._skip_space(position + 1)
        if position < len(text):
            raise self._damage(position, f"there is more text after the closing '{closing}'")

    def _item(self, position: int) -> tuple[Any, int]:
        """Try the line with msgspec, which is faster on floats; `json` takes all that is odd."""
        line_end = self._text.find(",\n", position) if self._one_a_line else -1
        if line_end > 0 and self._text[line_end - 1] == "}":
            line = self._text[position:line_end]
            try:
                item = msgspec.json.decode(line)
                # A colon to spare may be a key that appears twice, which msgspec lets pass.
                if _count_keys(item) == line.count(":"):
                    return item, line_end
            except (msgspec.DecodeError, ValueError, RecursionError):
                pass
        return self._value(position)

    def _pair(self, position: int) -> tuple[tuple[str, Any], int]:
        if self._text[position] != '"':
            raise self._damage(position, "expecting a name in double quotes")
        key, position = self._value(position)
        position = self._skip_space(position)
        if self._peek(position) != ":":
            raise self._damage(position, "expecting ':'")
        value, end = self._value(self._skip_space(position + 1))
        return (key, value), end

    def _value(self, position: int) -> tuple[Any, int]:
        try:
            return self._parse(self._text, position)
        except json.JSONDecodeError as error:
            raise self._diagnose(error) from None
        except RecursionError:
            raise ValueError(f"line {self.line}: a value is {TOO_DEEP}") from None
        except ValueError as error:
            raise ValueError(f"line {self.line}: {str(error).partition(';')[0]}") from None

    def _diagnose(self, error: json.JSONDecodeError) -> Exception:
        text, position = self._text, error.pos
        if error.msg.startswith("Unterminated string") or _TORN_TOKEN.match(text, position):
            if not self._swallows_later_items():
                return _CutOffError()
            return self._damage(self._start, "this record is never closed")
        if text.startswith(("//", "/*", "#"), position):
            return self._damage(position, "JSON has no comments")
        if text.startswith(("]", "}"), position) and text[:position].rstrip().endswith(","):
            return self._damage(position, "a trailing comma inside a record")
        cause = error.msg.removesuffix(" at")
        return self._damage(position, cause[0].lower() + cause[1:])

    def _swallows_later_items(self) -> bool:
        """Whether a later line starts as this item does: then a bracket is lost, not the end."""
        line_start = self._text.rfind("\n", 0, self._start) + 1
        return self._text.find("\n" + self._text[line_start : self._start + 1], self._start) >= 0

    def _note_layout(self, start: int, end: int) -> None:
        follows = self.end == 0 or self._text[self.end : start] == ",\n"
        if self._one_a_line and (not follows or self._text.find("\n", start, end) >= 0):
            self._one_a_line = False

    def _damage(self, position: int, cause: str) -> ValueError:
        line = self._text.count("\n", 0, position) + 1
        column = position - self._text.rfind("\n", 0, position)
        return ValueError(f"invalid JSON at line {line}, column {column}: {cause}")

    def _peek(self, position: int) -> str:
        if position == len(self._text):
            raise _CutOffError
        return self._text[position]

    def _skip_space(self, position: int) -> int:
        match = _SPACE.match(self._text, position)
        return match.end() if match else position


def _count_keys(value: Any) -> int:
    if type(value) is not dict:
        return 0
    return len(value) + sum([_count_keys(item) for item in value.values() if type(item) is dict])


def _parser(bare_constants: list[str]) -> json.JSONDecoder:
    def constant(name: str) -> float:
        bare_constants.append(name)
        return float(name)

    return json.JSONDecoder(parse_constant=constant, object_pairs_hook=_without_duplicates)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        twice = next(key for key, _ in pairs if members.pop(key, pairs) is pairs)
        raise ValueError(f'the key "{twice[:40]}" appears twice in one object')
    return members
