"""What an engine says of a container that will not start is recorded and shown, but no secret in it."""

import pytest

SECRET = "correct-horse-battery"
PLACES = {"here": ("node1", {}), "hosts": ("login", {"hosts": ["node1"]}), "slurm": ("login", {"slurm": {}})}


@pytest.mark.parametrize("place", PLACES)
def test_a_start_error_quotes_no_secret(new_project, bed, place):
    host, keys = PLACES[place]
    project = new_project(host)
    project.write(".env", f"TOKEN={SECRET}\n")
    docker = {"options": {"user": SECRET}}  # the engine quotes a user whom the image lacks
    project.add_run("job", runtime="docker", image=bed.image("busybox"), command="true", docker=docker, **keys)
    said = project.run("up", "job", "--set", "env_file=.env").expect(1).stderr
    assert "unable to find user [secret]" in said and SECRET not in said
    assert SECRET not in str(project.events())
