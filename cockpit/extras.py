"""How to get the optional packages, wherever Cockpit itself was installed from."""

import re
import shlex


def how_to_install(extra: str) -> str:
    """A command that works in any folder. It names the packages, since Cockpit is on no index."""
    from importlib.metadata import PackageNotFoundError, requires

    try:
        declared = requires("cockpit-debugger") or []
    except PackageNotFoundError:
        declared = []
    marked = re.compile(rf"""(.+?)\s*;\s*extra == ["']{re.escape(extra)}["']""")
    if packages := [found[1] for found in map(marked.fullmatch, declared) if found]:
        return f"pip install {shlex.join(packages)}"
    return f"in Cockpit's clone, pip install '.[{extra}]'"
