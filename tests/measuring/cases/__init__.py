"""Models, losses and loops that people train. Each public function of these modules is a case."""

import inspect

from tests.measuring.cases import batch_axis, calls, containers, layers, losses, parameters

CASES = {
    name: function
    for module in (containers, layers, parameters, batch_axis, losses, calls)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
}
