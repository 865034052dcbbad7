"""`notify`, through the real Apprise to a server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.manual import Reader
from support.ranks import HOLD, kill_driver

KEY = "k3y-0f-the-channel"


@pytest.fixture
def project(new_project):
    """On this machine, whose loopback has the server. The tests are here only for their length."""
    return new_project()


@pytest.fixture
def service():
    """Its URL, and what it has been told. A path that starts with /broken is answered with an error."""
    told = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            told.extend([body] if self.path == f"/{KEY}" else [])
            self.send_response(500 if self.path.startswith("/broken") else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"json://127.0.0.1:{server.server_port}", told
        server.shutdown()


def test_a_retry_and_the_ending_are_told_and_no_url_is_recorded(project, service):
    url, told = service
    project.write("secrets.env", f"BROKEN={url}/broken-{KEY}")
    project.add_run(
        "job",
        shell='env; [ "$CR_ATTEMPT" = 2 ] || exit 7; echo "step 3/3 | loss 2.5"',
        retries=1,
        retry_delay=0,
        env_file="secrets.env",
        notify=["BROKEN", "CHAT"],
    )
    result = project.ok("up", "job", env={"CHAT": f"{url}/{KEY}"})

    retry, ending = told
    assert (retry["title"], retry["type"]) == ("job will retry in 0s", "warning")
    assert "code 7" in retry["message"]
    assert (ending["title"], ending["type"]) == ("job succeeded", "success")
    assert "step 3, loss 2.5000" in ending["message"]
    assert "notify: BROKEN could not be told" in result.stderr
    files = [path for path in project.run_dirs()[0].rglob("*") if path.is_file() and not path.is_symlink()]
    recorded = [path.read_bytes() for path in files]
    assert not any(KEY.encode() in data for data in [*recorded, result.stderr.encode()])


def test_the_guides_example(project, service):
    project.env["CHAT_URL"], told = f"{service[0]}/{KEY}", service[1]
    project.add_run("sturdy", command="true")
    Reader(project).follow("docs/guide/5-unattended.md#be-told")
    assert [notice["title"] for notice in told] == ["chatty succeeded"]


def test_a_name_without_a_url_is_refused_and_the_others_hear_of_it_under_cron(project, service):
    url, told = service
    project.add_run("job", command="true", notify=["CHAT", "UNSET", "WRONG"])
    result = project.run("up", "job", "--cron", env={"CHAT": f"{url}/{KEY}", "WRONG": KEY}).expect(2)

    assert KEY not in result.stderr
    (refusal,) = told
    assert refusal["title"] == "job was refused"
    assert "UNSET is not set" in refusal["message"]
    assert "WRONG does not hold an Apprise URL" in refusal["message"]


def test_an_up_that_tells_of_an_earlier_run_still_tells_of_its_own(project, service):
    url, told = service
    project.add_run("job", shell=HOLD, notify=["CHAT"])
    project.env["CHAT"] = f"{url}/{KEY}"
    project.ok("up", "job", "-d")
    project.wait_for_log("up")
    kill_driver(project)
    project.write("go")
    project.wait_for_state("succeeded")
    project.ok("up", "job")
    assert [notice["title"] for notice in told] == ["job succeeded"] * 2
