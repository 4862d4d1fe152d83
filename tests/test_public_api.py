import subprocess
import sys
from importlib import import_module

import pytest

import cockpit
from tools import api
from tools.public import MODULES, public


def test_the_public_names_and_signatures_are_as_pinned():
    """After an addition, run `make api`. A line that changes or goes breaks users' programs."""
    assert api.pins().splitlines() == api.PINS.read_text(encoding="utf-8").splitlines()


def test_the_reference_is_that_of_the_docstrings():
    assert api.reference() == api.REFERENCE.read_text(encoding="utf-8"), "run `make api`"


@pytest.mark.parametrize("path", MODULES)
def test_every_public_name_is_there_and_documented(path):
    module = import_module(path)
    for name, item in public(path).items():
        assert hasattr(module, name)
        assert item.is_attribute or item.docstring, f"{path}.{name} has no docstring"


def test_importing_the_package_loads_nothing_else():
    code = "import sys; old = {*sys.modules}; import cockpit; print(*{*sys.modules} - old)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in loaded if name.split(".")[0] not in sys.stdlib_module_names] == [
        "cockpit"
    ]


def test_submodules_are_attributes_and_unknown_names_are_not():
    assert cockpit.dashboard.serve and cockpit.probes.summary and cockpit.schedules.linear
    assert {"Cockpit", "preflight", "probes"} <= set(dir(cockpit))
    with pytest.raises(AttributeError, match="no attribute 'Cokpit'"):
        _ = cockpit.Cokpit
