"""A test that is marked `simulated` runs in a second process, which has the simulated device."""

import importlib
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import pytest


def _install():
    from tests.devices import simulator

    simulator.install()


@cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _install)


def _run(module, name, kind, arguments):
    import torch

    from cockpit import CockpitWarning
    from tests.devices.kernels import like

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32)
    try:
        with like(kind), warnings.catch_warnings():
            warnings.simplefilter("error", CockpitWarning)
            getattr(importlib.import_module(module), name)(**arguments)
    except pytest.fail.Exception as failure:  # which cannot be pickled
        raise AssertionError(str(failure)) from failure


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if (mark := pyfuncitem.get_closest_marker("simulated")) is None:
        return None
    arguments = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    test = pyfuncitem.module.__name__, pyfuncitem.originalname
    _process().submit(_run, *test, mark.kwargs.get("like", "cuda"), arguments).result()
    return True


def pytest_sessionfinish():
    if _process.cache_info().currsize:
        _process().shutdown()
