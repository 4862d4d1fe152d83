"""The page of one run as a single file, with its scripts, styles and data inside."""

import base64
import contextlib
import gzip
import hashlib
import html
import os
import re
from itertools import pairwise
from pathlib import Path

import numpy as np

from cockpit.dashboard.extra import STATIC, plotly_script
from cockpit.dashboard.prepared_run import PreparedRun
from cockpit.dashboard.roster import title_of
from cockpit.dashboard.timeline import event_steps
from cockpit.dashboard.wire import VIEWS, Json, Window, dumps
from cockpit.log import Log, read_log
from cockpit.log.paths import cannot_write, expand_home, write_file
from cockpit.log.reader import collector_paused

_IMPORT = re.compile(r'^import \{([^}]*)\} from "\./([\w.-]+)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async )?(?:function|class|const) (\w+))", re.MULTILINE)

_STOPS = 60
_EVENTS = 1000
# Shorter runs are not thinned, so zooming has nothing to add.
_THINNED_FROM = 250
_STRETCHES = 8


def save_report(log: str | os.PathLike[str] | Log, file: str | os.PathLike[str]) -> Path:
    """Write the page. A file that is there stays whole until the new one is.

    Raises:
        ValueError: The log cannot be read, or `file` is not named like a page.
    """
    file = expand_home(file)
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise ValueError(f"{file}: a report is a file whose name ends in .html")
    log = log if isinstance(log, Log) else read_log(log)
    name = title_of(log.path)
    page = _page(name, _data(name, PreparedRun(log, _STOPS, _EVENTS)))
    draft = file.with_name(f".cockpit-report-{os.getpid()}")
    try:
        write_file(draft, page.encode()).replace(file)
    except OSError as error:
        raise OSError(cannot_write(file, error)) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return file


@collector_paused()
def _data(name: str, prepared: PreparedRun) -> Json:
    """The answers that a server would give, to as many questions as are worth their room."""
    steps = prepared.readings().steps
    is_thinned = len(steps) > _THINNED_FROM
    views: dict[str, Json] = {}
    for view in (view for view in VIEWS if view != "compare"):
        sheet = prepared.view(view, False)
        views[view] = {
            "sheet": sheet,
            "log_sheet": prepared.view(view, True) if is_thinned and sheet["panels"] else None,
            "moments": [{"step": s, "panels": prepared.moment(view, s)} for s in sheet["stops"]],
            "zooms": [],
        }
    for window in _windows(steps) if is_thinned else ():
        for view, stored in views.items():
            zoomed = prepared.zoomed(view, window, False)
            del zoomed["stops"]  # The slider keeps to the moments that are stored.
            stored["zooms"].append({"window": window, **zoomed})
    events = event_steps(prepared.readings().log)
    return {"run": name, "head": prepared.head, "views": views, "event_steps": events}


def _windows(steps: list[int]) -> list[Window]:
    """Quarters of the run that overlap by half, so that any short stretch lies within one."""
    borders = np.linspace(steps[0], steps[-1], _STRETCHES + 1).tolist()
    return [(first, last) for (first, _), (_, last) in pairwise(pairwise(borders))]


def _page(name: str, data: Json) -> str:
    # As base64, no text of the log can end its element.
    packed = base64.b64encode(gzip.compress(dumps(data).encode(), 6, mtime=0)).decode()
    scripts = [plotly_script().read_text(encoding="utf-8"), _bundle("main.js")]
    scripts = [re.sub(r"<(?=/script|!--)", r"\\x3c", s, flags=re.IGNORECASE) for s in scripts]
    hashes = " ".join(f"'sha256-{_base64(hashlib.sha256(s.encode()).digest())}'" for s in scripts)
    policy = (
        f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'"
    )
    icon = f"data:image/svg+xml;base64,{_base64(_read('icon.svg').encode())}"

    page = _read("index.html").replace("static/icon.svg", icon)
    page = re.sub(r"\s*<script .*</script>", "", page)
    page = re.sub(
        r'<link rel="stylesheet" href="static/([\w.]+)">',
        lambda link: f"<style>\n{_read(link[1])}</style>",
        page,
    )
    top, _, rest = page.partition("<title>Cockpit</title>")
    body, _, bottom = rest.rpartition("</body>")
    return "\n".join(
        [
            f'{top}<meta http-equiv="Content-Security-Policy" content="{policy}">',
            f"<title>{html.escape(name)} · Cockpit</title>{body}",
            f'<script type="application/octet-stream" id="report">{packed}</script>',
            *(f"<script>{script}</script>" for script in scripts),
            f"</body>{bottom}",
        ]
    )


def _bundle(entry: str) -> str:
    """Our modules as one script: a page that is opened from a file may not import any."""
    parts: dict[str, str] = {}

    def add(name: str) -> None:
        source = _read(name)
        for _, needed in _IMPORT.findall(source):
            if needed not in parts:
                add(needed)
        exports = ", ".join(export for _, export in _EXPORT.findall(source))
        body = _EXPORT.sub(r"\1", _IMPORT.sub(r'const {\1} = modules["\2"];', source))
        parts[name] = f'modules["{name}"] = (() => {{\n{body}\nreturn {{{exports}}};\n}})();'

    add(entry)
    return "\n".join(['"use strict";\nconst modules = {};', *parts.values()])


def _read(name: str) -> str:
    return (STATIC / name).read_text(encoding="utf-8")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
