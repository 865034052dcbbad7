"""`fetch` over real ssh, of files that only the host has."""

import pytest


@pytest.mark.on("login", user="alice")
def test_a_fetch_that_is_cut_goes_on(project):
    project.add_run("job", on="node1", shell="head -c 9000000 /dev/urandom >model.pt; cksum <model.pt")
    checksum = project.ok("up", "job").stdout.splitlines()[-1]
    project.script(project.bin / "ssh", '/usr/bin/ssh "$@" | { stdbuf -o0 head -c 5000000; kill $$; }')
    assert "Run the same command again" in project.run("fetch", "job", "--to", "to").expect(69).stderr
    assert not (project.dir / "to/model.pt").exists()

    (project.bin / "ssh").unlink()
    done = project.ok("fetch", "job", "--to", "to")
    assert done.stdout == "to/model.pt\n" and "fetching files" in done.stderr and "MiB was here already" in done.stderr
    assert project.spawn("sh", "-c", "cksum <to/model.pt").wait().stdout.strip() == checksum
    assert "has no missing" in project.run("fetch", "job", "missing").expect(2).stderr
