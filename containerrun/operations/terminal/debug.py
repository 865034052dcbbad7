"""Runs a run's own command as one rank on the user's terminal, for `debug`. It records no run.

It is rank 0 of 1 with one GPU, and leaves out torchrun or accelerate. Shards are not pinned, and no hook runs. For a
Slurm run it asks srun for one node, unless it is inside an allocation already.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shlex import join, quote
from typing import NamedTuple

from msgspec.structs import replace

from containerrun.backends.registry import scheduler_for
from containerrun.config.placeholders import Late
from containerrun.config.schema import Stage
from containerrun.driver import build
from containerrun.errors import Error, Findings
from containerrun.log import passed_over
from containerrun.nodes.task_files import SCRIPTS, build_process
from containerrun.operations.terminal.own_command import Say, command_argv
from containerrun.operations.terminal.shell import Session, open_session, plan_for_shell
from containerrun.plan.bind import Binding
from containerrun.plan.data.shards import Progress
from containerrun.plan.model import Plan, Request, launcher_of
from containerrun.record import index
from containerrun.record.history import effective_plan, read_history
from containerrun.record.layout import RunDir
from containerrun.text import suggestion

_ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


class DebugOptions(NamedTuple):
    stage: str | None
    under: list[str]
    """Words before the command, such as `gdb --args`."""
    share: bool
    typed: list[str]
    """The whole command line, for a scheduler that must run it again on one of its nodes."""


def _named_stage(plan: Plan, name: str | None) -> Stage:
    names = [stage.name for stage in plan.stages]
    if name is not None and name not in names:
        raise Error(f"--stage: {plan.name} has no stage {name}. {suggestion(name, names, f'It has: {join(names)}.')}")
    return plan.stage_or_main(name)


def _as_one_rank(plan: Plan, stage: Stage) -> Plan:
    """Make a plan for one rank that works on the workspace, and reads what earlier stages made in the latest run."""
    if launcher_of(stage).starts_ranks:
        gpus = stage.gpus[:1] if isinstance(stage.gpus, list) else int(bool(stage.gpus))
        stage = replace(stage, ranks_per_node=1, gpus=gpus)
    config = plan.config
    config = replace(
        config,
        nodes=1,
        snapshot=False,
        stages=[stage if other.name == stage.name else other for other in plan.stages],
        data=config.data and replace(config.data, pin=False, settle=0.0, only_new=False),
    )
    if stage.gpus == 1:
        config = replace(config, gpus=config.gpus[:1] if isinstance(config.gpus, list) else 1)
    plan = replace(plan, config=config)
    if plan.pipeline and (latest := next(index.runs_of(plan.identity, config.run_root), None)):
        earlier = effective_plan(latest, read_history(latest))
        tokens = plan.train_tokens or earlier.train_tokens
        plan = replace(plan, stage_checkpoints=earlier.stage_checkpoints, train_tokens=tokens)
    return plan


@contextmanager
def _removed_afterwards(session: Session, scratch: RunDir) -> Iterator[None]:
    try:
        yield
    finally:
        with passed_over(Error):
            session.node.machine.sh(f"rm -rf -- {quote(str(scratch.path))}", timeout=600)


@contextmanager
def _without_input() -> Iterator[None]:
    """Keep stdin from the build: it is the debugger's, and what passes it to a container would outlive the build."""
    kept = os.dup(0)
    try:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        yield
    finally:
        os.dup2(kept, 0)
        os.close(kept)


def _build(session: Session, scratch: RunDir, binding: Binding, progress: Progress, say: Say) -> None:
    plan = binding.plan
    image = session.image if binding.stage.image_name else None
    key = None if plan.is_remote else build.cache_key(plan, image, session.gpus, plan.config.workspace)
    if key and build.restore(key, scratch):
        return
    session.node.machine.sh(f"printf %s {quote(SCRIPTS['build.sh'])} >{quote(str(scratch.build_script))}")
    argv = build_process(scratch, binding, 0, session.gpus).argv
    lock = build.workspace_lock(plan)
    try:
        if Path(plan.config.workspace).is_dir() and not lock.take():
            progress("waiting for another run's build in this workspace")
            lock.wait()
        say("building")
        with _without_input():
            code = session.run(command_argv(binding, 0, session.gpus, tuple(argv), has_prelude=True))
    finally:
        lock.release()
    if code:
        raise Error(f"the build exited with code {code}, so there is nothing to debug.")


def debug(request: Request, options: DebugOptions, progress: Progress, say: Say, warn: Say) -> int:
    """Run the command, and return its exit code. `${run_dir}` is a new folder, which is removed at the end."""
    plan = plan_for_shell(request, progress)
    if plan.config.snapshot and plan.is_remote:
        warn(f"debug takes no snapshot: it runs what {plan.node_name(0)} has in {plan.config.workspace}.")
    plan = _as_one_rank(plan, _named_stage(plan, options.stage))
    if (code := scheduler_for(plan).terminal.on_a_node(options.typed, say)) is not None:
        return code
    stage = _named_stage(plan, options.stage)
    scratch = RunDir(Path(plan.config.run_root, f".debug-{plan.uid}"))
    scratch.plan = plan
    with open_session(plan, stage, progress, warn, share=options.share, makes_run_root=True) as session:
        machine = session.node.machine
        facts = scratch.facts(1, stage.name)._replace(
            master_addr="127.0.0.1", master_port=machine.free_ports(1)[0], checkpoint="", checkpoint_step=0
        )
        binding = Binding(plan, stage, facts)
        binding.facts = facts  # a fixed address or port is the real run's
        scope, findings = binding.scope(rank=0, local_rank=0, node_rank=0), Findings()
        argv = binding.trainer_argv(scope, 0, 0)
        for word in (word for word in argv if isinstance(word, Late)):
            findings.add(f"{word} comes from an earlier stage, which the latest run has not finished. Run it first.")
        findings.refuse()
        with _removed_afterwards(session, scratch):
            folders = join(["mkdir", "-p", facts.sync_dir, facts.build_dir])
            machine.sh(f"{folders} && echo '*' >{quote(str(scratch.git_ignore))}")
            if plan.config.build:
                _build(session, scratch, binding, progress, say)
            say(f"One rank of {plan.name}, {session.where}: {join([*options.under, *argv])}")
            env = _ONE_RANK if launcher_of(stage).starts_ranks else {}
            return session.run(command_argv(binding, 0, session.gpus, (*options.under, *argv), env))
