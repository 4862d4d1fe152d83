"""Numbers, names and tables as plain text."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Container, Iterable, Sequence

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def number(value: float | None) -> str:
    """Three significant digits in ASCII, without an exponent where people would write none."""
    if value is None:
        return "-"
    if isinstance(value, int):
        return str(value)
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}"


def typeset(value: float, digits: int = 3) -> str:
    """A number for a picture or a page, such as 0.0123, 2,858 or 1.5×10⁻⁶."""
    if math.isnan(value):
        return "NaN"
    sign, size = "−" if value < 0 else "", abs(value)
    if math.isinf(value):
        return sign + "∞"
    mantissa, exponent = f"{size:.{digits - 1}e}".split("e")
    if min(digits, 3) <= int(exponent) < 6:
        return f"{sign}{size:,.0f}"
    if -3 <= int(exponent) < 3:
        return f"{sign}{size:.{digits}g}"
    factor = f"{float(mantissa):g}"
    return sign + ("" if factor == "1" else factor + "×") + power_of_ten(int(exponent))


def as_of(step: float) -> str:
    """Follows a value that is not recent."""
    return f"as of step {step:,.0f}"


def power_of_ten(exponent: int) -> str:
    return "10" + str(exponent).translate(_SUPERSCRIPTS)


def share(part: int, whole: int) -> str:
    """Only none is 0%, and only all is 100%."""
    text = f"{part / whole:.0%}"
    if text == "0%" and part:
        return "<1%"
    return ">99%" if text == "100%" and part < whole else text


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def size(count: float, sign: str = "") -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:{sign}.{0 if unit == 'B' else 1}f} {unit}"


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms"


def listed(names: Iterable[str], shown: int = 3) -> str:
    """Such as "a, b, c and 4 more". A single further name is given, and not counted."""
    names = list(names)
    if len(names) > shown + 1:
        names = [*names[:shown], f"{len(names) - shown:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def typed_shape(dtype: object, shape: Sequence[int | None] | None) -> str:
    """As in `float32[8, 3]`. A ragged axis, or a shape that is not known yet, is a `?`."""
    sizes = "?" if shape is None else ", ".join("?" if n is None else str(n) for n in shape)
    return f"{str(dtype).removeprefix('torch.')}[{sizes}]"


def printable(text: str) -> str:
    """Spell out line breaks, escape codes and other invisible characters, as `repr` does."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def one_line(text: object, longest: int = 300) -> str:
    """One line of printable characters, whatever a log holds."""
    line = str(text)
    if len(line) > longest:
        line = line[: longest // 2] + "…" + line[-longest // 2 :]
    return "".join(character if character.isprintable() else " " for character in line)


def table(rows: Iterable[Sequence[str]], right: Collection[int] = (), widest: int = 1000) -> str:
    """The columns in `right` are aligned to the right.

    No column is padded beyond `widest`, so that one long name does not push every other row off
    the screen.
    """
    cells = [list(map(printable, row)) for row in rows]
    widths = [min(max(map(len, column)), widest) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if index in right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def tally(severities: Iterable[str]) -> str:
    """Findings by their severity, such as "1 error, 2 warnings"."""
    counts = Counter(severities)
    nouns = {"error": "error", "warning": "warning", "info": "remark"}
    return ", ".join(counted(counts[key], noun) for key, noun in nouns.items() if counts[key])


def unused_name(name: str, taken: Container[str]) -> str:
    """The name itself, or else the first of `name_2`, `name_3`, ... that is free."""
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(free for free in itertools.chain([name], numbered) if free not in taken)
