"""Numbers and names as short plain text."""

import math

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_LONGEST_TEXT = 300


def number(value: float, digits: int = 3) -> str:
    """`value` to `digits` significant digits, such as 0.0123, 2,858 or 1.5×10⁻⁶."""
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


def power_of_ten(exponent: int) -> str:
    return "10" + str(exponent).translate(_SUPERSCRIPTS)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def plain(text: object, longest: int = _LONGEST_TEXT) -> str:
    """One line of printable characters, whatever a log holds."""
    line = str(text)
    if len(line) > longest:
        line = line[: longest // 2] + "…" + line[-longest // 2 :]
    return "".join(character if character.isprintable() else " " for character in line)
