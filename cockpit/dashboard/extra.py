"""The packages of the `web` extra, found without importing them, and the files of the page."""

from importlib.util import find_spec
from pathlib import Path

from cockpit.extras import how_to_install

STATIC = Path(__file__).parent / "static"

_PACKAGES = ("fastapi", "uvicorn", "websockets", "plotly")


class MissingExtraError(ImportError, ValueError):
    """The `web` extra is not installed. As a ValueError, the command reports it in one line."""


def require_web(*packages: str) -> None:
    """Raise unless `packages`, by default all of the extra, are installed."""
    if missing := [name for name in packages or _PACKAGES if find_spec(name) is None]:
        raise MissingExtraError(
            f"this needs the `web` extra ({', '.join(missing)} not found): {how_to_install('web')}"
        )


def plotly_script() -> Path:
    """plotly.js, as the installed `plotly` package ships it."""
    require_web("plotly")
    spec = find_spec("plotly")
    assert spec is not None and spec.origin is not None
    script = Path(spec.origin).parent / "package_data" / "plotly.min.js"
    if not script.is_file():
        raise MissingExtraError(f"{script}: is missing; reinstall plotly")
    return script
