"""What the tests share. docs/testing.md is the manual."""

from support.bed import Bed
from support.host import Host, Result, Running
from support.paths import CHECKOUT
from support.project import Project
from support.waiting import wait_until

__all__ = ["CHECKOUT", "Bed", "Host", "Project", "Result", "Running", "wait_until"]
