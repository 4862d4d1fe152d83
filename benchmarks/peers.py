"""Install the tools that Cockpit is compared with. One has its import name, so they live apart."""

import subprocess
import sys
from pathlib import Path

# Without their dependencies, so that they run on the same torch and BackPACK as Cockpit.
_PACKAGES = (
    *("cockpit-for-pytorch==1.0.2", "setuptools<80", "json-tricks", "seaborn"),
    *("opacus==1.6.0", "opt-einsum"),
)


def installed(folder: Path) -> Path:
    done = folder / ".installed"
    if not done.exists():
        print(f"Installing the peers into {folder}", file=sys.stderr)
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*command, "--target", folder, *_PACKAGES], check=True)
        done.touch()
    return folder.resolve()
