"""`python -m tools.pictures [NAME ...]` redraws the pictures of those names, by default all."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from tools.pictures import pages, panels
from tools.pictures.instruments import PAIRS, draw_pair
from tools.public import ROOT

_DOCS, _FOLDER = ROOT / "docs", ROOT / "docs" / "pictures"
PICTURES: dict[Path, Callable[[Path], None]] = {
    **{_FOLDER / f"{name}.png": partial(draw_pair, pair) for name, pair in PAIRS.items()},
    _FOLDER / "tutorial-before.png": partial(panels.draw_tutorial, mended=False),
    _FOLDER / "tutorial-after.png": partial(panels.draw_tutorial, mended=True),
    _DOCS / "panel.png": panels.draw_demo,
    _DOCS / "dashboard.png": pages.draw_dashboard,
    _DOCS / "drills.png": pages.draw_drills,
}


def main() -> None:
    paths = {path.stem: path for path in PICTURES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    names = parser.parse_args().names or list(paths)
    if unknown := [name for name in names if name not in paths]:
        parser.error(f"no picture is called {unknown[0]}. There are: {', '.join(paths)}")
    torch.set_num_threads(1)  # On tensors this small, threads only wait for each other.
    for name in names:
        PICTURES[paths[name]](paths[name])
        print(f"Wrote {paths[name].relative_to(ROOT)}", flush=True)


if __name__ == "__main__":
    main()
