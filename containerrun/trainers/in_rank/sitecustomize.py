"""Python imports this at start-up. It starts containerrun's hooks, and then gives way to the module that it hides.

Every Python that a rank starts reads it, however old, so it keeps to the syntax of Python 2.7.
"""

import os
import sys

if __name__ == "sitecustomize":
    try:  # noqa: SIM105 (Python 2 has no `suppress`)
        __import__("containerrun_hooks.start")
    except Exception:  # a Python before 3.7 goes without the hooks
        pass
    _folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
    _this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, _this)
