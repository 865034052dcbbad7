"""The set of healthy pauses and of hangs in tests/standins/pauses. No pause may be lost, and each hang must end."""

import sys

PAUSES = [
    *("download", "download-with-timeout", "download-in-thread", "upload", "compile", "evaluation-in-thread"),
    *("slow-loader", "save-in-thread", "sharded-save", "printing", "printing-child", "caught-error", "back-off"),
    "lost-logger",
]
AWAITED_PAUSES = ["evaluation", "slow-file-server", "long-save"]
"""Rank 0 makes these while rank 1 waits."""
WORKER, CRASH, STILL = "waiting for a worker that had died", "fatal error and did not exit", "the run stalled"
HANGS = {
    "dead-worker": WORKER,
    "dead-worker+chatter": WORKER,
    "dead-pool-worker+chatter": WORKER,
    "dead-thread": WORKER,
    "crash": CRASH,
    "crash+chatter": CRASH,
    "failed-exit": CRASH,
    "deadlock+chatter": STILL,
    "silent-server+chatter": STILL,
    "polling": STILL,
    "hung-child": STILL,
}
AWAITED_HANGS = dict.fromkeys(["skipped-collective", "skipped-collective+chatter", "idle-rank+chatter"], STILL)
EXIT_HANGS = ["exit", "exit+chatter"]


def start(project, kind, names, seconds, python=sys.executable, **keys):
    """Start one run that makes these pauses in turn, or one of these hangs in each attempt. Returns its name."""
    name = names[0].replace("+", "-")
    keys |= {"ranks_per_node": 2 if names[0] in (*AWAITED_PAUSES, *AWAITED_HANGS) else 1, "gpus": 0, "grace": 1}
    keys |= {"retries": len(names) - 1, "retry_delay": 0} if kind == "hang" else {}
    keys |= {"checkpoint_glob": "${run_dir}/step_*.ckpt"} if names[0] in EXIT_HANGS else {}
    project.add_run(name, command=[python, "train.py", kind, str(seconds), *names], **keys)
    project.ok("up", name, "-d")
    return name


def check(project, runs, patience):
    """Wait for the runs, which map a run's name to its pauses or hangs, and assert that each ended as it should."""
    wrong = {}
    for name, names in runs.items():
        project.start("wait", name).wait(patience)
        status = project.status(name)
        ends = [event for event in project.events("attempt_ended", project.run_dir(name)) if "retry_in" in event]
        messages = [failure["message"] for end in [*ends, status] if (failure := end["failure"])]
        print(name, status["state"], status["started_at"], status["ended_at"], status["reason"], messages)
        if expected := [words for one in names if (words := (HANGS | AWAITED_HANGS).get(one))]:
            is_right = len(messages) == len(expected) and all(map(str.__contains__, messages, expected))
        else:
            is_right = status["state"] == "succeeded" and bool(status["reason"]) == (names[0] in EXIT_HANGS)
        if not is_right:
            wrong[name] = status["state"], status["reason"], messages, project.log(0, project.run_dir(name))[-300:]
    assert not wrong, wrong
