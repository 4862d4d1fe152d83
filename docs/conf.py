"""The site, which `make docs` builds with Sphinx.

Its source is the whole repository, so the pages' relative links hold as they are. The README is the
first page, and its table of pages gives the order of the sidebar.
"""

import re
import shutil
from pathlib import Path

from cockpit import __version__

project, release = "Cockpit", __version__
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "examples/*.md", "benchmarks/**.md", "cockpit/**.md"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 4
smartquotes = False
html_theme = "furo"
html_title = f"Cockpit {release}"
html_show_copyright = html_copy_source = False


def _add_sidebar(app, page, source):
    if page == root_doc:
        rows = "\n".join(line for line in source[0].splitlines() if line.startswith("|"))
        listed = re.findall(r"\]\(([\w/-]+)\.md", rows)
        pages = dict.fromkeys([*listed, *sorted(app.env.found_docs - {root_doc})])
        source[0] += "\n```{toctree}\n:hidden:\n\n" + "\n".join(pages) + "\n```\n"


def _add_index(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", _add_sidebar)
    app.connect("build-finished", _add_index)
