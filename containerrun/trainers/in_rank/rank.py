"""Lets a hook watch a library's function without ever harming the script."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PREFIX = "containerrun: "
CAN_RESUME = "CONTAINERRUN_CAN_RESUME"


def harmless(function: Callable[..., None]) -> Callable[..., None]:
    """Wraps a hook so that an error in it is printed once, and never reaches the trainer."""
    told = False

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> None:
        nonlocal told
        try:
            function(*args, **kwargs)
        except Exception as error:
            if not told:
                told = True
                print(f"{PREFIX}passed over in {function.__name__}: {error!r}", file=sys.stderr)

    return guarded


def before(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """Has the hook called before a library's function, with the same arguments."""
    function, hook = getattr(owner, name), harmless(hook)

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return function(*args, **kwargs)

    setattr(owner, name, watched)


def after(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """Has the hook called once a library's function has returned, with the same arguments."""
    function, hook = getattr(owner, name), harmless(hook)

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        hook(*args, **kwargs)
        return result

    setattr(owner, name, watched)
