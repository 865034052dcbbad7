"""Tells which checkpoints are a stage's own, records them, and chooses the one to resume from."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from shlex import quote
from typing import NamedTuple

from msgspec.structs import replace

from containerrun.checkpoints import rules
from containerrun.checkpoints.finding import Listing
from containerrun.checkpoints.rules import Doubts, Version, version
from containerrun.checkpoints.step_names import likeliest_step
from containerrun.config.schema import Stage
from containerrun.errors import Error, NoUsableCheckpoint
from containerrun.machines.base import Machine
from containerrun.machines.local import LocalMachine
from containerrun.parallel import in_parallel
from containerrun.plan.model import Plan, trainer_of
from containerrun.plan.paths import is_within
from containerrun.plan.usage import can_resume, first_to_resume, takes_checkpoint_itself
from containerrun.record import event_log, events, index
from containerrun.record.history import History, effective_plan, read_history
from containerrun.record.layout import RunDir
from containerrun.trainers.base import Checkpoint
from containerrun.trainers.files import Files
from containerrun.trainers.hooked import is_on_request, saved_files
from containerrun.trainers.in_rank.training import GIVE_CHECKPOINT
from containerrun.trainers.observed import HOOKED
from containerrun.trainers.registry import TRAINERS

_NEW_RUN = "start a new run with --from-checkpoint PATH"
_RECENT = 16
"""How many checkpoints of a series a driver keeps looking at."""
_left_behind: dict[tuple[str, str], set[str]] = {}
"""By run and stage, the older ones that this driver has recorded."""


class Choice(NamedTuple):
    checkpoint: Checkpoint | None
    warning: str = ""
    """Why it is not the newest."""
    doubts_cleared: bool = False


def shown_step(checkpoint: Checkpoint) -> int | None:
    return likeliest_step(checkpoint.path) if checkpoint.step is None else checkpoint.step


def _with_own_disk(hosts: Sequence[Machine], folder: str) -> list[str]:
    script = f"""set -- {quote(folder)}
        until stat -L -c '%n %i %.9Z' "$1" 2>/dev/null || [ "$1" = / ]; do set -- "$(dirname "$1")"; done"""

    def is_apart(machine: Machine) -> bool:
        # Another run may change the folder meanwhile, so we look before and after.
        before, theirs, after = (each.sh(script) for each in (LocalMachine(), machine, LocalMachine()))
        return theirs not in (before, after)

    remote = [machine for machine in hosts if machine.host]
    return [machine.host for machine, apart in zip(remote, in_parallel(is_apart, remote), strict=True) if apart]


class Checkpoints:
    """Follows a stage's checkpoints on its nodes (`hosts`). `by_host` has the files of those with a disk apart."""

    def __init__(
        self,
        run: RunDir,
        history: History,
        stage: Stage,
        by_host: Mapping[str, Files] | None = None,
        hosts: Sequence[Machine] = (),
    ) -> None:
        self._run, self._history, self._stage = run, history, stage
        self._plan = effective_plan(run, history)
        facts = run.facts(max(1, history.attempt), stage.name)
        self.listing = Listing(self._plan, stage, facts, by_host)
        folder = self.listing.folder
        self.own_disks = [] if not folder or self._in_run_dir(folder + "/") else _with_own_disk(hosts, folder)
        """The hosts on which the stage's folder is not the one that this machine has under that name."""
        if self.own_disks:
            self.listing = Listing(self._plan, stage, facts, {machine.host: machine for machine in hosts})
        self._doubts = Doubts.of(history.events, stage.name)
        mine = [event for event in history.of_kind(events.StageEvent) if event.stage == stage.name]
        self._starts = [event for event in mine if isinstance(event, events.StageStarted)]
        self._ends = [event for event in mine if isinstance(event, events.StageEnded)]
        self._recorded = [event for event in mine if isinstance(event, events.CheckpointSaved)]
        self._seen: dict[str, float] = {}
        """The time of each path's last writing that is known to be this stage's."""
        for event in mine:
            if isinstance(event, events.CheckpointSaved):
                self._seen[event.path] = event.modified
            elif isinstance(event, events.StageEnded):
                self._seen |= dict(event.checkpoints or ())
        self._last_foreign = rules.foreign_at_last_start(self._starts)
        self.foreign: set[Version] | None = None
        """While the stage runs: what was there when it started, and is not its own."""
        if stage.name in history.active:
            self.foreign = set(self._last_foreign)
        self._written: dict[Version, float] = {}
        self._second_looks = 0
        """How many more places in the log the last recorded checkpoint may be judged at."""
        self._judged_at: tuple[int | None, int] = None, 0

    @property
    def are_local(self) -> bool:
        return not any(self.listing.files.by_host)

    def _in_run_dir(self, path: str) -> bool:
        return is_within(os.path.realpath(os.path.dirname(path)), os.path.realpath(self._run.path))

    def _in_unlisted_attempt(self, modified: float) -> bool:
        """Tells whether a time falls within an attempt whose checkpoints were never listed, as in format 1."""
        spans = zip(self._starts, self._ends, strict=False)
        return any(start.seconds - 1 <= modified <= end.seconds for start, end in spans if end.checkpoints is None)

    def _is_own(self, checkpoint: Checkpoint) -> bool:
        path, modified = version(checkpoint)
        if self.foreign is not None:
            return (path, modified) not in self.foreign
        if not self._starts or self._seen.get(path) == modified:
            return bool(self._starts)
        before = dict(self._starts[0].foreign_checkpoints)
        if self._in_run_dir(path):
            return path in self._seen or path not in before  # otherwise it is an earlier stage's
        if path in self._seen and any(file.is_folder for file in self.listing.files.glob(glob.escape(path))):
            return True  # a folder's time changes when a file is put beside the weights
        return before.get(path) != modified and self._in_unlisted_attempt(modified)

    def own(self) -> list[Checkpoint]:
        """Lists, oldest first, those in the run's directory and those that appeared during one of its attempts."""
        return self._own_among(self._whole())

    def _whole(self) -> list[Checkpoint]:
        listing, is_live = self.listing, self.foreign is not None
        found = listing.whole(self._seen, is_live=is_live)
        if listing.left_out and sum(self._seen.get(each.path) == each.modified for each in found) < _RECENT:
            listing.left_out.clear()  # some of the recent ones are gone or rewritten, so the older ones count again
            return listing.whole(self._seen, is_live=is_live)
        return found

    def look_only_at_recent(self) -> None:
        """Pass over what earlier attempts have left far behind, so that each attempt does not judge it all again."""
        self.listing.left_out = _left_behind.setdefault((str(self._run.path), self._stage.name), set())
        recorded = [found for found in self.own() if self._seen.get(found.path) == found.modified]
        older = rules.superseded(recorded, self.listing.series, _RECENT, set())
        self.listing.left_out.update(checkpoint.path for checkpoint in older)

    def _own_among(self, whole: list[Checkpoint]) -> list[Checkpoint]:
        found = list(filter(self._is_own, whole))
        if self.foreign is None:
            self._written = {
                version(checkpoint): self._seen[checkpoint.path]
                for checkpoint in found
                if checkpoint.path in self._seen
            }
        return rules.in_order(found, self._written)

    def _others_in_folder(self) -> Iterator["Checkpoints"]:
        """Yields the checkpoints of each other run that has used this folder since this stage first started."""
        if self._plan.node_rank is not None or not self._starts:  # the nodes of one run do share a folder
            return
        since = self._starts[0].seconds
        for run, stage in index.writers_to(self.listing.folder):
            if run.plan.uid != self._plan.uid and run.last_written() >= since:
                yield Checkpoints(run, read_history(run), run.plan.stage(stage), self.listing.files.by_host)

    def _check_is_only_writer(self, checkpoint: Checkpoint) -> None:
        for other in () if self._in_run_dir(checkpoint.path) else self._others_in_folder():
            if version(checkpoint) in map(version, other.own()):
                raise Error(
                    f"cannot resume: {other._run.label} was writing to {self.listing.folder} at the same time, so "
                    f"containerrun cannot tell whose {checkpoint.path} is. If you know, {_NEW_RUN}. "
                    "Have each run save under ${run_dir}."
                )

    def later_claim(self) -> tuple[RunDir, str] | None:
        """Finds another run that has saved in this stage's place since it first started, and that checkpoint."""
        for other in self._others_in_folder():
            theirs = other.own()[-1:] if other.listing.pattern == self.listing.pattern else []
            if theirs and version(theirs[0]) not in self._starts[0].foreign_checkpoints:
                return other._run, theirs[0].path
        return None

    def _check_every_node_sees(self, checkpoint: Checkpoint) -> None:
        for host, files in self.listing.files.by_host.items():
            if not all(files.glob(glob.escape(path)) for path in {checkpoint.path, checkpoint.files[-1]}):
                raise Error(
                    f"cannot resume: {host or 'a node'} cannot see the checkpoint {checkpoint.path}. "
                    "Copy it to the same path there, or keep run_root on a shared file system."
                )

    def _check_no_disk_was_left(self) -> None:
        """Raises an error if a lost host may have a checkpoint on its own disk."""
        was_listed = len(self._ends) == len(self._starts) and all(end.checkpoints is not None for end in self._ends)
        for host in () if was_listed else (host for start in self._starts for host in start.own_disks):
            if host not in self._plan.hosts:
                raise NoUsableCheckpoint(
                    f"cannot resume: {host} may have a checkpoint in {self.listing.folder}, on a disk of its own. "
                    f"Copy it from there and {_NEW_RUN}, or start afresh without --resume."
                )

    def _why_none(self) -> str:
        """Says why a stage that has saved before starts from nothing. Raises Error unless the loss is certain."""
        if not self._recorded:
            self._check_no_disk_was_left()
            return ""
        path = self._recorded[-1].path
        is_there = bool(self.listing.files.glob(glob.escape(path)))
        if is_there and path not in (checkpoint.path for checkpoint in self.listing.whole()):
            return f"{path} is torn and there is no other checkpoint, so training starts again from step 0"
        if self._in_run_dir(path):
            return f"{path} is gone and there is no other checkpoint, so training starts again from step 0"
        what = "has been written again since this run saved it" if is_there else "cannot be found"
        raise Error(f"cannot resume: {path} {what}. Restore it, {_NEW_RUN}, or start afresh without --resume.")

    def _choices(self, own: list[Checkpoint]) -> list[Checkpoint]:
        plan, choices = self._plan, rules.in_resuming_order(own)
        if plan.from_checkpoint and self._stage == first_to_resume(plan):
            if not choices or self._why_hook_passes_none():
                return [self.listing.given(plan.from_checkpoint)]
            if self.listing.files.glob(glob.escape(plan.from_checkpoint)):
                try:
                    given = self.listing.given(plan.from_checkpoint)
                except Error:
                    return choices  # it is only a last resort, and the run has its own
                # Some trainers are given a copy of it.
                if given.step is None or given.step not in (checkpoint.step for checkpoint in choices):
                    choices.append(given)
        return choices

    def can_resume(self) -> bool:
        """Tells whether the next attempt will take a checkpoint, by the keys or by what the ranks were seen to use."""
        plan, stage = self._plan, self._stage
        if not self._is_left_to_hook:
            return can_resume(plan, stage)
        if plan.from_checkpoint and stage == first_to_resume(plan):
            return True
        is_known = can_resume(plan, stage) if stage.trainer else bool(self.listing.observed(self._seen))
        return is_known and not self._why_hook_passes_none()

    def _why_hook_passes_none(self) -> str:
        listing = self.listing
        if not (self._is_left_to_hook and (seen := listing.observed(self._seen))):
            return ""
        if seen.is_repeated:
            return "the script trains more than once, so it must read $CR_CHECKPOINT itself to resume"
        if self._stage.trainer or not (own := rules.in_resuming_order(self.own())):
            return ""
        first = next((found for found in own if not listing.trainer.refusal(found, listing.setup)), own[0])
        is_whole = TRAINERS[seen.trainer].has_whole_state(first, listing.setup)
        return "" if is_whole else f"{first.path} lacks the optimizer's state, so training cannot go on from it"

    @property
    def _is_left_to_hook(self) -> bool:
        plan, stage = self._plan, self._stage
        may_be_hooked = stage.trainer in HOOKED or not (stage.trainer or trainer_of(stage).finds_checkpoints)
        return may_be_hooked and not (stage.resumes_itself or takes_checkpoint_itself(plan, stage))

    def passing_on(self) -> Plan:
        """Returns the plan with what makes Hugging Face or Lightning take the checkpoint."""
        plan, stage = self._plan, self._stage
        if not self._is_left_to_hook:
            return plan
        assumed = plan.assumed_for(stage)
        assumed = replace(assumed, env=assumed.env | {GIVE_CHECKPOINT: "1"})
        saved_without_hook = stage.trainer and self._recorded and saved_files(self.listing.setup) is None
        if saved_without_hook and not assumed.resume_args:
            assumed = replace(assumed, resume_args=[trainer_of(stage).resume_flag, "${checkpoint}"])
        return replace(plan, assumed=plan.assumed | {stage.name: assumed})

    def choose(self) -> Choice:
        """Chooses what the next attempt continues from. Raises Error where it could only guess."""
        if self.can_resume():
            return self._choose()
        try:  # nothing shows that it reads $CR_CHECKPOINT, but it may
            return Choice(self._choose().checkpoint, self._why_hook_passes_none())
        except Error:
            return Choice(None, self._why_hook_passes_none())

    def _choose(self) -> Choice:
        own = self.own()
        if not (choices := self._choices(own)):
            return Choice(None, self._why_none())
        listing, accepted, refusals = self.listing, list[Checkpoint](), []
        for checkpoint in choices:
            if len(accepted) > rules.MOST_FALLBACKS:
                break
            if reason := listing.trainer.refusal(checkpoint, listing.setup):
                refusals.append(f"{checkpoint.path}: {reason}")
            else:
                accepted.append(checkpoint)
        if listing.left_out and len(accepted) <= rules.MOST_FALLBACKS:
            listing.left_out.clear()  # the trainer may accept one of the older ones
            return self._choose()
        if not accepted:
            raise NoUsableCheckpoint(f"cannot resume: the trainer would accept none of the checkpoints. {refusals[0]}")
        # Nodes that are started by hand cannot agree to fall back.
        chosen = self._doubts.choose(accepted) if self._plan.node_rank is None else accepted[0]
        if chosen.path != self._plan.from_checkpoint:
            self._check_is_only_writer(chosen)
        self._check_every_node_sees(chosen)
        all_failed = version(chosen) in self._doubts.rejected
        if all_failed:
            self._doubts = Doubts()
        if all_failed and len(accepted) > 1 and self._plan.node_rank is None:
            why = f"older checkpoints failed too, so the checkpoint was not the cause: taking {chosen.path} again"
            return Choice(chosen, why, doubts_cleared=True)
        if chosen != accepted[0]:
            return Choice(chosen, f"falling back to {chosen.path}: the attempt from {accepted[0].path} did not train")
        if chosen != choices[0]:
            return Choice(chosen, f"going back to {chosen.path}, past {refusals[0]}")
        if self._recorded and (last := self._recorded[-1].path) not in (found.path for found in own):
            return Choice(chosen, f"going back to {chosen.path}: {last} is gone, torn or written by something else")
        return Choice(chosen)

    def begin(self) -> None:
        """Notes what is there as the stage starts. What appears from now on is its own."""
        whole = self._whole()
        self.foreign = set(map(version, whole)) - set(map(version, self._own_among(whole)))
        if (folder := self.listing.folder) and not self._in_run_dir(folder + "/"):
            index.add_writer(folder, self._run, self._stage.name)

    def foreign_changes(self) -> tuple[list[Version], list[str] | None]:
        """Returns the foreign checkpoints that are new since the last start, and the paths that have gone."""
        now, before = self.foreign or set(), self._last_foreign
        return sorted(now - before), sorted(path for path, _ in before - now) if before else None

    def unrecorded(self) -> list[Version]:
        """Lists the stage's own checkpoints that the record does not have yet."""
        return [version(found) for found in self.own() if self._seen.get(found.path) != found.modified]

    def disown_others(self) -> None:
        """Marks as foreign what other runs have recorded as theirs while this one had no driver."""
        for other in self._others_in_folder() if self.foreign is not None else ():
            self.foreign = (self.foreign or set()) | (other._seen.items() - self._seen.items())

    def record_newest(
        self, log_step: int | None = None, log_epoch: int = 0, *, is_new: bool = True, succeeded: bool = False
    ) -> Checkpoint | None:
        """Add the newest checkpoint to the record and return it, unless it is the last there already.

        `log_step` and `log_epoch` are what this attempt's log has reached. A stage that has `succeeded` ends with the
        checkpoint that its script chose to save, such as the best, rather than with one that we asked for.
        """
        found = [checkpoint for checkpoint in self.own() if version(checkpoint) not in self._doubts.rejected]
        if succeeded:
            found = [each for each in found if not is_on_request(each.path, self.listing.files)] or found
        known = [(event.path, event.modified) for event in self._recorded]
        if not found:
            return None
        if version(found[-1]) in known[-1:]:
            self._judge_again(log_step, log_epoch)
            return None
        newest = found[-1]
        saved = events.CheckpointSaved(self._stage.name, newest.path, shown_step(newest), newest.modified, False)
        saved.certain, saved.attempt = newest.step is not None, self._history.attempt
        saved.log_step, saved.log_epoch = log_step, log_epoch
        may_count = (is_new or saved.certain) and version(newest) not in known
        saved.further = may_count and rules.is_headway(saved, self._recorded)
        event_log.append(self._run, saved)
        self._recorded.append(saved)
        self._seen[newest.path] = newest.modified
        self._second_looks = 2 if may_count and not (saved.further or saved.certain) else 0
        self._judged_at = log_step, log_epoch
        return newest

    def _judge_again(self, log_step: int | None, log_epoch: int) -> None:
        """Checks again whether the last checkpoint is headway, since its log line may have come after it.

        One look catches up with a line that was unread, and one more with a line that follows the save. Later steps
        are not in the checkpoint, and would earn a script that never saves again its retries for ever.
        """
        if not self._second_looks or (log_step, log_epoch) == self._judged_at:
            return
        self._second_looks, self._judged_at = self._second_looks - 1, (log_step, log_epoch)
        saved = replace(self._recorded[-1], log_step=log_step, log_epoch=log_epoch, further=True)
        if rules.is_headway(saved, self._recorded):
            event_log.append(self._run, saved)
            self._recorded.append(saved)
            self._second_looks = 0

    def superseded(self, *, succeeded: bool) -> list[Checkpoint]:
        """Lists those that a finished run can do without. If it did not succeed, the newest may be torn."""
        if not (found := self.own()):
            return []
        # The last written stays too, in case its number counts something other than steps.
        latest = max(found[::-1], key=lambda checkpoint: self._written.get(version(checkpoint), checkpoint.modified))
        needed = {found[-1].path, latest.path, self._doubts.choose(found[::-1]).path}
        needed |= {event.path for event in self._recorded[-1:]}
        return rules.superseded(found, self.listing.series, 1 if succeeded else 2, needed)
