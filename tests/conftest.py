"""The fixtures, and which tests need the test bed. docs/testing.md is the manual."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import Bed, Host, Project

CLUSTER_TESTS = Path(__file__).parent / "cluster"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--cluster", action="store_true", help="also run the tests on the test bed; needs root")
    parser.addoption("--long", action="store_true", help="also run the long tests, as --cluster does")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "on(host, user='root'): the test-bed host that `project` is on")
    config.addinivalue_line("markers", "long: needs no root, but runs only with --long or --cluster")


@pytest.hookimpl(tryfirst=True)  # before -m looks at the marks
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        if CLUSTER_TESTS in item.path.parents or "bed" in item.fixturenames or item.get_closest_marker("on"):
            item.add_marker("cluster")
    if not config.option.cluster:
        marks = ["cluster"] if config.option.long else ["cluster", "long"]
        config.hook.pytest_deselected(items=[item for item in items if any(map(item.get_closest_marker, marks))])
        items[:] = [item for item in items if not any(map(item.get_closest_marker, marks))]


def forbid_skip(config: pytest.Config, report: pytest.TestReport | pytest.CollectReport) -> None:
    if config.option.cluster and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"with --cluster no test may be skipped: {report.longrepr[2]}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item):
    report = yield
    forbid_skip(item.config, report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector):
    report = yield
    forbid_skip(collector.config, report)
    return report


@pytest.fixture(scope="session")
def worker_bed(worker_id: str) -> Iterator[Bed]:
    """One test bed a worker, started on first use. One that was up already is left up."""
    base = os.environ.get("TESTBED_DIR") or f"/tmp/testbed-{os.getpid()}"
    bed = Bed(Path(base if worker_id == "master" else f"{base}-{worker_id}").resolve())
    was_up = bed.is_on("login")
    try:
        bed.testbed("up")
        yield bed
    finally:
        bed.close()
        if not was_up:
            bed.testbed("down")


@pytest.fixture
def bed(worker_bed: Bed) -> Iterator[Bed]:
    yield worker_bed
    worker_bed.restore()


@pytest.fixture
def new_project(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[Callable[..., Project]]:
    """Makes projects: `new_project()` on this machine, `new_project("node1", user="alice")` on the test bed."""
    # Asked for first, so that the bed is restored only after the projects have closed.
    bed = request.getfixturevalue("bed") if request.node.get_closest_marker("cluster") else None

    def make(host: str | None = None, user: str = "root") -> Project:
        assert bed or not host, "mark this test `cluster`"
        if user == "root":
            root = Path(tempfile.mkdtemp(dir=tmp_path, prefix=""))
        else:  # pytest's folders are closed to other users
            root = Path(tempfile.mkdtemp(dir="/tmp", prefix=f"{user}-"))
            cleanup.callback(shutil.rmtree, root, ignore_errors=True)
        project = Project(root, bed.host(host, user), bed) if host else Project(root, Host())
        cleanup.callback(project.close)
        return project

    with ExitStack() as cleanup:
        yield make


@pytest.fixture(params=["host", pytest.param("docker", marks=pytest.mark.cluster)])
def runtime(request: pytest.FixtureRequest) -> str:
    """Runs a test once a runtime. `project.add_run` then uses it; for Docker, on node1 in the gcc image."""
    return request.param


@pytest.fixture
def project(request: pytest.FixtureRequest, new_project: Callable[..., Project]) -> Project:
    runtime = request.getfixturevalue("runtime") if "runtime" in request.fixturenames else "host"
    if on := request.node.get_closest_marker("on"):
        project = new_project(*on.args, **on.kwargs)
    elif request.node.get_closest_marker("cluster"):
        project = new_project("node1")
    else:
        project = new_project()
    if runtime == "docker":
        project.defaults = {"runtime": "docker", "image": project.bed.image("gcc")}
    return project
