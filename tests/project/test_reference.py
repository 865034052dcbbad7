"""The generated parts of the reference are those of today's source."""

import subprocess
import sys

from support import CHECKOUT

from containerrun.status.model import JSON_KEYS


def test_the_reference_is_current():
    subprocess.run([sys.executable, CHECKOUT / "scripts/make-reference", "--check"], check=True)


def test_the_status_has_the_fields_that_are_described(project):
    project.add_run("job", command="true")
    project.ok("up", "job")
    assert list(project.status()) == list(JSON_KEYS)
