"""Python imports this at start-up. It sets the hook, then makes way for the ``sitecustomize`` that it was hiding."""

import importlib.util
import os
import sys

import metricsbus_hook

metricsbus_hook.install()

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _folder]
_this = sys.modules.pop(__name__)
try:
    if importlib.util.find_spec(__name__) is not None:
        importlib.import_module(__name__)
finally:
    sys.modules.setdefault(__name__, _this)
