"""Past a limit, the refusal is clear."""

import pytest

RUN = '[runs.job]\nruntime = "host"\ncommand = "true"\n'
DOUBLING = "".join(f'params.p{n + 1} = "${{p{n}}}${{p{n}}}"\n' for n in range(30))
CASES = {
    "is over 1,048,576 bytes": RUN + "#" * 2**20,
    "over 32 runs deep": RUN + 'extends = "r0"\n' + "".join(f'[runs.r{n}]\nextends = "r{n + 1}"\n' for n in range(99)),
    "over 1,000 characters": RUN + 'params.x = "${' + "1+" * 600 + '1}"',
    "the result is too large": RUN + 'params.x = "${9 ** 9 ** 9}"',
    "is not a number": RUN + "params.x = \"${'a' * 10 ** 10}\"",
    "over 100,000 characters": RUN + 'params.p0 = "x"\n' + DOUBLING,
    "over 100,000 bytes": '[runs.job]\nruntime = "host"\nshell = "' + "x" * 100_001 + '"',
    "nested over 32 deep": RUN + "".join(f'params.p{n} = "${{p{n + 1}}}"\n' for n in range(99)) + "params.p99 = 1",
    "nested too deeply": RUN + "params.x = " + "[" * 5000 + "]" * 5000,
    "from 1 to 1,024": RUN + "ranks_per_node = 1e9",
    "over 16,384 ranks": RUN + "ranks_per_node = 1000\nnodes = 1000",
}


@pytest.mark.parametrize("message", CASES)
def test_a_limit(project, message):
    project.config(CASES[message])
    refused = project.run("plan", "job").expect(2)
    assert message in refused.stderr
    assert len(refused.stderr) < 3000


def test_too_many_shards(project):
    """With the limit lowered: two million files would take minutes to write."""
    site = project.write("site/sitecustomize.py", "from containerrun import limits\nlimits.SHARDS = 2\n")
    for number in range(3):
        project.shard(f"train_{number}.bin", 10)
    project.add_run("job", command="true", data={"train": "train_*.bin"})
    said = project.run("plan", "job", env={"PYTHONPATH": str(site.parent)}).expect(2).stderr
    assert "data.train: train_*.bin matches over 2 files. Narrow it" in said


def test_an_endless_line_is_kept_whole_and_quoted_short(project):
    project.add_run("job", shell="head -c 3000000 /dev/zero | tr '\\0' x; exit 3")
    failed = project.run("up", "job").expect(1)
    assert project.log() == "x" * 3_000_000
    assert len(failed.stderr) < 5000
