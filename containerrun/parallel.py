"""Doing several things at once, with no thread left for a fork to lose."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from containerrun.log import passed_over

A = TypeVar("A")
B = TypeVar("B")


def in_parallel(function: Callable[[A], B], items: Iterable[A]) -> list[B]:
    """Every call ends before the first error is raised."""
    if len(items := list(items)) < 2:
        return list(map(function, items))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(min(64, len(items))) as pool:
        futures = [pool.submit(function, item) for item in items]
    return [future.result() for future in futures]


@contextmanager
def ahead(errands: Iterable[Callable[[], object]]) -> Iterator[None]:
    """Run these beside the block, and wait for them at its end. They only save time: whoever needs one's work does it
    again if it has failed, and reports that."""

    def run(errand: Callable[[], object]) -> None:
        with passed_over(Exception):
            errand()

    threads = [threading.Thread(target=run, args=[errand], daemon=True) for errand in errands]
    for thread in threads:
        thread.start()
    try:
        yield
    except KeyboardInterrupt:
        threads.clear()  # one may be waiting for something that hangs
        raise
    finally:
        for thread in threads:
            thread.join()
