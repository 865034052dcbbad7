"""Config files, and --key=value words whose type must be that of the setting."""

import ast
import contextlib
import runpy
import sys


def override(settings):
    for word in sys.argv[1:]:
        key, equals, value = word.removeprefix("--").partition("=")
        if not equals:
            settings.update({name: value for name, value in runpy.run_path(word).items() if name[0] != "_"})
            continue
        with contextlib.suppress(SyntaxError, ValueError):
            value = ast.literal_eval(value)
        assert type(value) is type(settings[key])
        settings[key] = value
