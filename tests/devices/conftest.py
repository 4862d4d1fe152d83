"""A test that is marked `simulated` runs in a second process, which has the simulated device.

An executor would leave a thread in this process, and Cockpit acts differently beside one.
"""

import importlib
import multiprocessing
import traceback
import warnings
from contextlib import suppress

import pytest

_servers = []


def _serve(connection):
    from tests.devices import simulator

    simulator.install()
    with suppress(EOFError):
        while True:
            connection.send(_failure_of(*connection.recv()))


def _failure_of(module, name, kind, arguments):
    import torch

    from cockpit import CockpitWarning
    from tests.devices.kernels import like

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32)
    try:
        with like(kind), warnings.catch_warnings():
            warnings.simplefilter("error", CockpitWarning)
            getattr(importlib.import_module(module), name)(**arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None


def _connection():
    if not (_servers and _servers[-1][0].is_alive()):
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=[theirs], daemon=True)
        process.start()
        theirs.close()
        _servers.append((process, ours))
    return _servers[-1][1]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if (mark := pyfuncitem.get_closest_marker("simulated")) is None:
        return None
    arguments = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    test, connection = (pyfuncitem.module.__name__, pyfuncitem.originalname), _connection()
    connection.send((*test, mark.kwargs.get("like", "cuda"), arguments))
    if failure := connection.recv():
        pytest.fail(failure, pytrace=False)
    return True


@pytest.fixture(scope="package", autouse=True)
def _no_process_is_left():
    yield
    while _servers:
        process, connection = _servers.pop()
        connection.close()
        process.kill()
        process.join()
