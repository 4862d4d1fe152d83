"""Numbers and tables as plain text."""

from collections.abc import Collection, Sequence


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.3g}"


def share(part: int, whole: int) -> str:
    """Only none is 0%, and only all is 100%."""
    text = f"{part / whole:.0%}"
    if text == "0%" and part:
        return "<1%"
    return ">99%" if text == "100%" and part < whole else text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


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


def some(names: Sequence[str], shown: int = 4) -> str:
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


def typed_shape(dtype: object, shape: Sequence[int | None] | None) -> str:
    """As in `float32[8, 3]`. A ragged axis, or a shape that is not known yet, is a `?`."""
    sizes = "?" if shape is None else ", ".join("?" if n is None else str(n) for n in shape)
    return f"{str(dtype).removeprefix('torch.')}[{sizes}]"


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """The columns in `right` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if index in right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )
