"""The tutorial, typed as it stands, with real torch."""

import re

from support import CHECKOUT


def test_the_tutorial_goes_as_it_says(project, bed):
    blocks = re.findall(r"(?ms)^```\w+\n(.*?)^```", (CHECKOUT / "docs/tutorial.md").read_text())
    script, config, first_run, sweep, mistake, failure, mending = blocks
    project.write("train.py", script)
    project.config(config)
    project.script(project.bin / "python", f'OMP_NUM_THREADS=1 exec {bed.torch}/bin/python "$@"')

    def typed(lines):
        return project.spawn("sh", "-ec", lines).wait()

    typed(first_run).expect(0)
    undisturbed = project.status("mine")["progress"]
    assert undisturbed["step"] == 300
    ranking = typed(sweep).expect(0).stdout
    assert ranking.index("mine:sweep.2") < ranking.index("mine:sweep.1")

    said = typed(mistake).expect(1).stderr
    assert [line for line in failure.splitlines()[4:] if line not in said] == []
    assert "step_200.pt" in typed(mending).expect(0).stderr
    assert project.status("mine")["progress"] == undisturbed
