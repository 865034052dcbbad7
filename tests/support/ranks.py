"""Shell lines for ranks that wait on files, and checks of what became of them."""

import os

AWAIT = 'await() { until [ -e "$1" ]; do sleep 0.02; done; }'
UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"
HOLD = f"echo up; {UNTIL_GO}"
RESUMES = {"checkpoint_glob": "${run_dir}/ckpt_*", "resume_args": "${checkpoint}", "retry_delay": 0}


def assert_failure(project, **expected):
    """The newest run has failed, and its failure has these fields."""
    __tracebackhide__ = True
    status = project.status()
    assert status["state"] == "failed"
    assert {key: status["failure"][key] for key in expected} == expected


def starts(project, run_dir=None, stage="train"):
    """The name of the checkpoint that each of the stage's starts was given, or nothing."""
    events = project.events("stage_started", run_dir)
    return [os.path.basename(event["checkpoint"] or "") for event in events if event["stage"] == stage]
