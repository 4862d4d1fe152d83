"""Python imports this as it starts, since `cockpit watch` puts its folder on PYTHONPATH."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

sys.path[:] = [path for path in sys.path if path != __file__.rpartition(os.sep)[0]]
# The program may start another Python, which has no Cockpit.
if "COCKPIT_WATCH" in os.environ and find_spec("cockpit") is not None:
    import_module("cockpit.launch.startup").start()
# The module whose place this one has taken, if there is one.
_own = sys.modules.pop(__name__)
if find_spec(__name__) is not None:
    import_module(__name__)
sys.modules.setdefault(__name__, _own)
