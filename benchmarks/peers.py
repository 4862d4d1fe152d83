"""Install the tools that Cockpit is compared with. One has its import name, so they live apart."""

import shutil
import subprocess
import sys
from pathlib import Path

# Without their dependencies, so that they run on the same torch and BackPACK as Cockpit.
_PACKAGES = (
    *("cockpit-for-pytorch==1.0.2", "setuptools<80", "json-tricks", "seaborn"),
    *("opacus==1.6.0", "opt-einsum"),
    *("curvlinops-for-pytorch==3.0.1", "linear-operator", "einconv"),
    "hessian-eigenthings==1.0.0a5",
)


def installed(folder: Path) -> Path:
    done = folder / ".installed"
    if not done.exists() or done.read_text().split() != list(_PACKAGES):
        print(f"Installing the peers into {folder}", file=sys.stderr)
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*command, "--target", folder, *_PACKAGES], check=True)
        shutil.rmtree(folder / "benchmarks", ignore_errors=True)  # Opacus's, which would hide ours
        done.write_text("\n".join(_PACKAGES))
    return folder.resolve()
