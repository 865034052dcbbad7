"""Seeds the property tests. `$CONTAINERRUN_TEST_EXAMPLES=100` tries a hundred times as many examples."""

import os
from pathlib import Path

from hypothesis import HealthCheck, settings

from containerrun.errors import Findings
from containerrun.plan.draft import Draft
from containerrun.plan.model import Identity, Plan, Request
from containerrun.record.layout import RunDir, write_plan


def seeded(examples: int) -> settings:
    examples *= int(os.environ.get("CONTAINERRUN_TEST_EXAMPLES", "1"))
    return settings(
        derandomize=True, database=None, deadline=None, max_examples=examples, suppress_health_check=list(HealthCheck)
    )


def planned(folder: Path, keys: str, *overrides: str, args: tuple[str, ...] = ()) -> Plan:
    """Reads a runs.toml whose one run has these keys."""
    (file := folder / "runs.toml").write_text(f'[runs.job]\nruntime = "host"\ngpus = 0\n{keys}')
    findings = Findings()
    plan = Draft(
        Request(Identity(str(file), "job", None), overrides, args), findings, lambda _: 0, lambda _: None
    ).plan()
    findings.refuse()
    return plan


def recorded(plan: Plan, second: int = 0) -> RunDir:
    """Makes the directory of a run that has no events yet."""
    run = RunDir(Path(plan.config.run_root, f"20260101_0000{second:02}"))
    run.private.mkdir(parents=True)
    run.plan = plan
    write_plan(run, plan)
    return run
