import ast
import configparser
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import PackageNotFoundError, packages_distributions
from pathlib import Path
from unittest.mock import Mock

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cockpit import extras

ROOT = Path(__file__).parents[1]
# Imported only by code that says which extra to install, or only inside a notebook.
OPTIONAL_IMPORTS = {"pandas", "distributed", "IPython", "mlflow", "transformers", "wandb"}
OPTIONAL_IMPORTS |= {"fastapi", "starlette", "uvicorn"}


def requirements(text):
    lines = (line.partition("#")[0].strip() for line in text.splitlines())
    return {canonicalize_name(r.name): r for r in map(Requirement, filter(None, lines))}


def declared():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    return requirements(config["options"]["install_requires"])


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_the_package_declares_just_what_it_imports():
    modules = {name.split(".")[0] for p in ROOT.glob("cockpit/**/*.py") for name in imports(p)}
    foreign = modules - sys.stdlib_module_names - OPTIONAL_IMPORTS - {"cockpit"}
    homes = packages_distributions()
    assert {canonicalize_name(homes[module][0]) for module in foreign} == set(declared())


def test_the_pinned_releases_lie_in_the_declared_ranges():
    pins = requirements((ROOT / "requirements.txt").read_text(encoding="utf-8"))
    assert set(pins) == {"torch", "torchvision"}
    for name, pin in pins.items():
        (release,) = pin.specifier
        assert release.version in declared()[name].specifier


def test_the_wheel_holds_the_whole_package_and_nothing_else(tmp_path):
    source = tmp_path / "source"
    leftovers = shutil.ignore_patterns("__pycache__", ".*")
    for folder in ("cockpit", "tests"):
        shutil.copytree(ROOT / folder, source / folder, ignore=leftovers)
    for file in ("setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / file, source)
    files = (path for path in source.glob("cockpit/**/*") if path.is_file())
    expected = {path.relative_to(source).as_posix() for path in files}

    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(command, check=True)

    (path,) = tmp_path.glob("cockpit_debugger-*.whl")
    with zipfile.ZipFile(path) as wheel:
        names = wheel.namelist()
        (entry_points,) = (wheel.read(name) for name in names if name.endswith("entry_points.txt"))
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert {"cockpit/py.typed", "cockpit/data/digits.csv.gz", "cockpit/data/DIGITS.md"} <= expected
    assert b"cockpit = cockpit.cli:main" in entry_points


def test_a_missing_extra_is_installed_by_the_names_of_its_packages():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    for extra, text in config["options.extras_require"].items():
        pip, install, *packages = shlex.split(extras.how_to_install(extra))
        assert (pip, install) == ("pip", "install")
        assert requirements("\n".join(packages)) == requirements(text)


def test_a_clone_that_is_not_installed_names_the_extra(monkeypatch):
    monkeypatch.setattr("importlib.metadata.requires", Mock(side_effect=PackageNotFoundError))
    assert extras.how_to_install("web") == "in Cockpit's clone, pip install '.[web]'"
