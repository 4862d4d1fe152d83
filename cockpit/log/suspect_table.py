"""The suspects of a log as text, and as CSV."""

from pathlib import Path

from cockpit.log.contents import Log
from cockpit.log.export import write_table
from cockpit.text import counted, number, one_line, share, table

NONE_GATHERED = (
    "This log ranks no examples. They are gathered with diagnosis on, under a loss function that "
    "Cockpit knows or with info={'individual_losses': ...}. Pass info={'sample_ids': ...}, or "
    "train on the same rows more than once."
)
_ORDER = ("id", "flagged", "score", "label", "predicted", "loss", "seen", "step", "row")


def _titles(log: Log) -> list[str]:
    first = next(iter(log.suspects()), dict.fromkeys(_ORDER[:3]))
    return [title for title in _ORDER if title in first]


def headline(log: Log) -> str:
    """How many are flagged, of how many."""
    totals = log.suspect_totals
    if not totals.get("examples"):
        return NONE_GATHERED
    examples, flagged = totals["examples"], totals["flagged"]
    text = f"{flagged:,} of {counted(examples, 'example')} flagged ({share(flagged, examples)})"
    if totals["cut"] is None:
        text += ", since there are too few for a cut, or the model agrees with too few of them."
    else:
        text += f", by a score above {number(totals['cut'])}."
    return text + " There was no room for further ones." * bool(totals["left_out"])


def as_text(log: Log, most: int) -> str:
    titles, suspects = _titles(log), log.suspects()[:most]
    if not suspects:
        return headline(log)

    def cell(title: str, value: object) -> str:
        if title == "flagged":
            return "yes" if value else ""
        return number(value) if isinstance(value, float) else one_line(value, 80)

    rows = ([cell(title, suspect[title]) for title in titles] for suspect in suspects)
    return f"{headline(log)}\n\n{table([titles, *rows], right=range(2, len(titles)))}"


def write_csv(log: Log, path: Path) -> Path:
    titles = _titles(log)
    return write_table(path, titles, ([row[title] for title in titles] for row in log.suspects()))
