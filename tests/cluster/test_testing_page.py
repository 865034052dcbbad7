"""The tests that docs/testing.md shows, collected as they stand."""

import pytest  # noqa: F401 (the page's tests use it)
from support.manual import blocks

(EXAMPLE,) = blocks("docs/testing.md#writing-a-test")
exec(EXAMPLE.text)
