"""The parts of the docs that are the code's own texts: captions, fixes and notes."""

import re
from collections.abc import Callable
from pathlib import Path
from textwrap import fill

from cockpit.dashboard.captions import OWN, caption_of
from cockpit.diagnosis.rules.wording import FIXES
from cockpit.engines.notes import METHODS
from tools.public import ROOT

_WIDTH = 120
# The texts are plain, for a terminal. These are their calls, arguments and names.
_CODE = re.compile(
    r"`[^`]+`|[\w.]*\w\([^)]*\)|\w+ \+?= \w+(?: \+ \w+)?|\w+=(?:[\w.]*\w)?"
    r"|\b(?:nn|F|self)\.\w+|\b\w+_\w*|(?<= )\.[a-z]+"
)


def _markdown(text: str) -> str:
    return _CODE.sub(lambda found: f"`{found[0].strip('`')}`", text)


def _caption(found: re.Match[str]) -> str:
    if (caption := caption_of(found["name"])) == OWN:
        raise KeyError(f"no instrument is called {found['name']}")
    return f"{found['before']}{_markdown(caption)}\n"


def _fix(found: re.Match[str]) -> str:
    text = f"- **Fix.** {_markdown(FIXES[found['name']])}"
    lines = fill(text, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    return f"{found['before']}{lines}\n"


def _methods(_: re.Match[str]) -> str:
    return "".join(f"| `method`: `{name}` | {text} |\n" for name, text in METHODS.items())


# For each page, the passages that are replaced, and by what.
_PASSAGES: dict[str, tuple[str, Callable[[re.Match[str]], str]]] = {
    "instruments.md": (r"^(?P<before><!-- caption: (?P<name>\S+) -->\n)(?:.+\n)*", _caption),
    "faults.md": (
        r"^(?P<before>## (?P<name>\w+)\n(?:(?!## ).*\n)*?)- \*\*Fix\.\*\*.*\n(?:  .*\n)*",
        _fix,
    ),
    "log-format.md": (r"(?:^\| `method`: .*\n)+", _methods),
}


def pages() -> dict[Path, str]:
    """Each of those pages as it should be."""
    merged = {}
    for name, (pattern, replacement) in _PASSAGES.items():
        path = ROOT / "docs" / name
        text = path.read_text(encoding="utf-8")
        merged[path] = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return merged
