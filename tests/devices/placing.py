"""Put the shared cases on the simulated device."""

import sys

from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from tests.devices.simulator import NAME


class CasesOnTheDevice(TorchFunctionMode):
    """The tensors that a case or a layer makes are on the device. Cockpit's default is the CPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in _device_constructors() and kwargs.get("device") is None:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if caller.startswith(("tests.measuring", "tests.harness", "torch.nn.modules")):
                kwargs["device"] = NAME
        return func(*args, **kwargs)
