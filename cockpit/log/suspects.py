"""The ranking of suspect examples: its record, which is in columns, and its rows."""

from typing import Any

MOST_SUSPECTS = 2000

TOTALS = {"examples": 0, "flagged": 0, "left_out": 0, "cut": None}
"""The single numbers of a record, with what stands for one that is absent."""

COLUMNS: dict[str, type] = {
    "score": float,
    "loss": float,
    **dict.fromkeys(("seen", "label", "predicted", "step", "row"), int),
}
"""Those beside `id`, with the type of their items. All but the first may be absent."""


def as_rows(record: dict[str, Any]) -> list[dict[str, Any]]:
    """The first `flagged` of them are flagged. Where there are classes, the score is a margin."""
    names = ["id", *(name for name in COLUMNS if name in record)]
    rows = [
        dict(zip(names, cells, strict=True)) for cells in zip(*map(record.get, names), strict=True)
    ]
    for place, row in enumerate(rows):
        row["flagged"] = place < record.get("flagged", 0)
        row |= {"margin": -row["score"]} if "label" in row else {}
    return rows
