"""Runs cases on rigs, and keeps the evidence of those that fail."""

import shutil
import subprocess
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from chaos_suite.cases import PLACES, SCENARIOS, Case
from chaos_suite.drawing import PROTECTIVE_KEYS
from chaos_suite.installation import Installation
from chaos_suite.rig import Rig
from chaos_suite.trial import Trial

UNFINISHED = "unfinished"
"""In the place of a check: a command never returned, or gave an answer that the case could not go on from."""


class Report(NamedTuple):
    case: Case
    seconds: float
    facts: frozenset[str]
    violations: list[tuple[str, str]]

    @property
    def spoils_the_rig(self) -> bool:
        return any(check in (UNFINISHED, "nothing-left") for check, _ in self.violations)

    def __str__(self) -> str:
        verdict = "".join(f"\n    VIOLATION of {check}: {message[:600]}" for check, message in self.violations[:4])
        return f"{self.case} ({self.seconds:.1f} s): {', '.join(sorted(self.facts))}{verdict}"


def _keep_evidence(trial: Trial, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for node in trial.nodes:
        with suppress(Exception):
            trial.note(f"on {node.name}:\n" + "\n".join(" ".join(one.argv)[:200] for one in trial.processes(node)))
    (folder / "diary.txt").write_text("\n".join([str(trial.case), str(trial.setup), *trial.diary, ""]))
    for number, source in enumerate(trial.folders()):
        # The run may still be changing, so a file that vanishes is no error.
        subprocess.run(["cp", "-a", source, folder / f"files{number or ''}"], stderr=subprocess.DEVNULL)
    for ballast in folder.glob("files/disk/ballast"):
        ballast.unlink()


def run_case(case: Case, rig: Rig, evidence: Path) -> Report:
    began, trial = time.monotonic(), PLACES[case.place].trial(case, rig)
    report = Report(case, 0, frozenset(), trial.violations)
    try:
        SCENARIOS[case.scenario].play(trial)
        trial.afterwards()
    except Exception as error:
        trial.note(traceback.format_exc())
        trial.require(UNFINISHED, False, str(error) if isinstance(error, AssertionError) else repr(error))
    if trial.violations:
        _keep_evidence(trial, evidence / f"case-{case.seed}-{case.number}")
    try:
        for command in trial.commands:
            command.kill()
        trial.mend()
        trial.close()
        if not report.spoils_the_rig:
            rig.clear(only_files=case.place == "host" and bool(case.fault))
    except Exception as error:
        trial.require(UNFINISHED, False, f"tidying up: {error!r}")
    facts = trial.facts | ({"bare"} if trial.setup.keys.keys().isdisjoint(PROTECTIVE_KEYS) else set())
    return report._replace(seconds=time.monotonic() - began, facts=frozenset(facts))


def run_all(
    cases: list[Case],
    installation: Installation,
    jobs: int,
    base: str,
    evidence: Path,
    is_enough: Callable[[list[Report]], bool] = lambda _: False,
) -> list[Report]:
    """An interrupt ends it early, with the cases that had finished by then."""
    in_turn = deque(case for case in cases if PLACES[case.place].trial.takes_turns)
    waiting, reports = deque(case for case in cases if case not in in_turn), []

    def line_of(job: int) -> deque[Case]:
        return in_turn if in_turn and job == 0 else waiting

    def work_while_the_rig_is_sound(job: int, rig: Rig) -> None:
        while line_of(job) and not is_enough(reports):
            with suppress(IndexError):
                reports.append(report := run_case(line_of(job).popleft(), rig, evidence))
                sys.stderr.write(f"[{len(reports)}/{len(cases)}] {report}\n")
                if report.spoils_the_rig:
                    return

    def work(job: int) -> None:
        while line_of(job) and not is_enough(reports):
            with Rig(Path(f"{base}-{job}"), installation) as rig:
                rig.start()
                work_while_the_rig_is_sound(job, rig)

    with ThreadPoolExecutor(jobs) as pool:
        try:
            list(pool.map(work, range(min(jobs, len(cases)))))
        except KeyboardInterrupt:
            sys.stderr.write("Interrupted. The cases under way will end first, and are not counted.\n")
        finally:
            waiting.clear()
            in_turn.clear()
            finished = list(reports)
    return finished
