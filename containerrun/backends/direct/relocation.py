"""Finds other cards for those that are bad, and a spare for a host that is lost or has too few.

A spare must pass pre-flight, have free cards and see the newest checkpoint. It cannot replace node 0 when
`master_addr` is set. A run stays on its spare when it is resumed, unless `hosts` has been changed.
"""

import time
from functools import partial
from shlex import quote

from msgspec.structs import replace

from containerrun.backends.direct.fence import Fence
from containerrun.backends.direct.host_checks import check_node
from containerrun.backends.direct.node_set import NodeSet
from containerrun.checkpoints.saves import last_saved
from containerrun.errors import Error, Findings, Unreachable
from containerrun.gpu.cards import BadGpus, Gpu, GpuRequest, describe_bad
from containerrun.gpu.nvml import NoDriver
from containerrun.log import passed_over
from containerrun.machines import gpu_health
from containerrun.machines.channel import hang_up_on
from containerrun.machines.ssh import POLL_PATIENCE, SshMachine
from containerrun.nodes.node import Node, gpu_candidates
from containerrun.nodes.runtimes.base import check_same_images
from containerrun.parallel import in_parallel
from containerrun.plan.data.shards import shards_for_spare
from containerrun.plan.model import Plan
from containerrun.record import event_log, events, requests
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir, text_of, write_plan


def _numbers(gpus: list[Gpu]) -> str:
    return "GPU " + ", ".join(str(gpu.number) for gpu in gpus)


def _with_host(plan: Plan, rank: int, host: str) -> Plan:
    """The host that is left goes last among the spares, as it may be well again when one is next needed."""
    config = plan.config
    hosts = [host if number == rank else name for number, name in enumerate(config.hosts)]
    spares = [*(name for name in config.spare_hosts if name != host), config.hosts[rank]]
    return replace(plan, config=replace(config, hosts=hosts, spare_hosts=spares))


def _why_unfit(plan: Plan, host: str, checkpoint: str = "") -> str:
    machine = SshMachine(host, "")
    try:
        machine.sh("true")
        if checkpoint and machine.sh(f"[ -e {quote(checkpoint)} ] || echo no"):
            return f"it cannot see the checkpoint {checkpoint}"
        if plan.config.gpus:
            gpu_candidates(machine, plan.config, plan.config.gpus)
    except Unreachable:
        return "it cannot be reached"
    except BadGpus as error:
        return describe_bad(error.bad)
    except NoDriver:
        return "its NVIDIA driver does not answer"
    except Error:
        pass  # a mistake in the settings, which pre-flight reports
    finally:
        machine.channel.close()
    return ""


def with_spares(plan: Plan, findings: Findings, checkpoint: str) -> Plan:
    """Before a run starts or resumes: spares in the place of hosts that are down, or have too few good cards."""
    config = plan.config
    if not (config.hosts and config.spare_hosts) or plan.node_rank is not None:
        return plan
    reasons = in_parallel(partial(_why_unfit, plan), config.hosts)

    def will_do(spare: str) -> bool:
        if why_not := _why_unfit(plan, spare, checkpoint):
            findings.warn(f"spare_hosts: {spare} will not do: {why_not}.")
        return not why_not

    spares = filter(will_do, config.spare_hosts)
    for rank, why in enumerate(reasons):
        if why and not (rank == 0 and config.master_addr) and (spare := next(spares, None)):
            findings.warn(f"hosts: {spare} takes the place of {config.hosts[rank]}: {why}.")
            plan = _with_host(plan, rank, spare)
    return plan


class Relocation:
    def __init__(self, run: RunDir, nodes: NodeSet, request: GpuRequest) -> None:
        self._run, self._nodes, self._request = run, nodes, request
        self.left_behind: list[Node] = []
        """Those that were replaced while they could not be reached, and may still hold ranks."""

    def _bad_cards(self, node: Node, failed_uuid: str | None, silent: dict[int, float]) -> dict[Gpu, str] | None:
        """None if the node is lost."""
        if silent.get(node.rank, 0) >= min(POLL_PATIENCE, node.plan.config.node_timeout):
            return None
        try:
            if node.machine.host:
                node.machine.sh("true")
            is_watched = node.gpus and node.plan.config.gpu_health
            found = gpu_health.readings_of(node.machine, node.gpus, failed_uuid) if is_watched else []
        except Unreachable:
            return None
        except Error:
            found = []  # "could not read" is not "bad"
        bad = {gpu: "it has just failed" for gpu in node.gpus if gpu.uuid == failed_uuid}
        return bad | {card.gpu: why for card in found if (why := card.why_unusable())}

    def _take_other_cards(self, node: Node, bad: dict[Gpu, str]) -> None:
        machine, request, config = node.machine, self._request, node.plan.config
        if not isinstance(request.wanted, int):
            asks = "all the cards" if request.wanted == "all" else "these very cards"
            raise Error(f"`gpus` asks for {asks}, where a count would let the run take others")
        good = [gpu for gpu in node.gpus if gpu not in bad]
        try:
            pool = [gpu for gpu in gpu_candidates(machine, config, 0)[0] if gpu not in node.gpus]
        except NoDriver:
            raise Error("the NVIDIA driver does not answer") from None
        users = node.gpu_users(pool)
        free = [gpu for gpu in pool if gpu.uuid not in users]
        machine.release()
        taken = machine.claim([gpu.uuid for gpu in good + free], len(node.gpus), node.holder)
        others = [gpu for gpu in free if gpu.uuid in taken]
        if request.share or config.allow_busy_gpus:
            others += [gpu for gpu in free + pool if gpu not in others]
        elif len(taken) < len(node.gpus):
            raise Error(
                "the other healthy cards are busy" if len(pool) >= len(bad) else "too few healthy cards are left"
            )
        if len(others := list(dict.fromkeys(others))) < len(bad):
            raise Error("too few healthy cards are left")
        note = f"the next attempt takes {_numbers(others[: len(bad)])} in place of {_numbers(list(bad))}"
        node.gpus = [others.pop(0) if gpu in bad else gpu for gpu in node.gpus]
        event_log.append(self._run, events.Note(note + f" on {machine.host}" * bool(machine.host)))

    def _ready_spare(self, old: Node, host: str) -> Node:
        """Raises Error if it will not do."""
        plan, history = _with_host(self._nodes.plan, old.rank, host), read_history(self._run)
        spare = Node(plan, old.rank, SshMachine(host, plan.identity.key))
        wanted = len(old.gpus) if self._request.wanted == "all" else self._request.wanted
        try:
            check_node(spare, wanted, shards_for_spare(text_of(self._run.shards))).refuse()
            if (saved := last_saved(self._run, history)) and spare.machine.sh(f"[ -e {quote(saved)} ] || echo no"):
                raise Error(f"it cannot see the checkpoint {saved}, so the run would start again from nothing")
            spare.clear(plan.uid)
            builder = next((node for node in self._nodes if node is not old), old)
            spare.get_images(history.images, lambda _: None, builder, exact=False)
            check_same_images(old.host_name, old.images, host, spare.images)
            spare.take_gpus(self._request._replace(wanted=wanted))
        except Error:
            spare.machine.release()
            hang_up_on(host)
            raise
        return spare

    def _take_spare(self, old: Node, why: str, *, is_reachable: bool) -> None:
        config, run = self._nodes.plan.config, self._run
        if not (config.spare_hosts and old.machine.host):
            raise Error("there are no spare_hosts" if old.machine.host else "")
        if config.master_addr and old.rank == 0:
            raise Error("master_addr names this host, so no spare can take its place")
        refusals = []
        for host in config.spare_hosts:
            try:
                spare = self._ready_spare(old, host)
                break
            except Error as error:
                refusals.append(f"{host}: {' '.join(str(error).removeprefix(f'on {host}: ').split()).rstrip('.')}")
        else:
            raise Error(f"no spare host will do ({'; '.join(refusals)})")
        # Whoever looks for the run's ranks, with or without a driver, finds the hosts in the stored plan.
        write_plan(run, _with_host(run.plan, old.rank, spare.machine.host))
        self._nodes.replace(spare)
        event_log.append(run, events.HostReplaced(node=old.rank, host=host, was=old.machine.host, reason=why))
        event_log.append(run, events.Warned(f"{host} takes the place of {old.machine.host}: {why}"))
        self.left_behind = [node for node in self.left_behind if node.machine.host != host]
        if is_reachable:
            with passed_over(Error):
                old.clear(run.plan.uid)
            old.machine.release()
        else:
            hang_up_on(old.machine.host)
            self.left_behind.append(old)

    def can_replace(self, node: Node) -> bool:
        return Fence(self._run, self._nodes, node, set()).would_hold() and self._has_spare_for(node)

    def _has_spare_for(self, node: Node) -> bool:
        plan, saved = self._nodes.plan, last_saved(self._run, read_history(self._run))
        if plan.config.master_addr and node.rank == 0:
            return False

        def is_ready(host: str) -> bool:
            spare = Node(plan, node.rank, SshMachine(host, ""))
            try:
                if self._request.wanted:
                    spare.free_gpus(self._request)
                return not spare.machine.sh(f"[ -e {quote(saved or '/')} ] || echo no")
            except Error:
                return False
            finally:
                hang_up_on(host)

        return any(map(is_ready, plan.config.spare_hosts))

    def _shut_out(self, node: Node, silent: dict[int, float]) -> bool:
        """Wait until a silent node can write no checkpoint, or for `node_timeout`. False if it is back by then."""
        fence, has_told = Fence(self._run, self._nodes, node, set(silent)), False
        deadline = time.monotonic() + node.plan.config.node_timeout - silent.get(node.rank, 0)
        # A save that is under way is left to finish.
        while not (fence.would_hold() and fence.put_up()):
            if time.monotonic() >= deadline:
                fence.put_up()
                break
            if not has_told:
                if not self._has_spare_for(node):  # the retry itself waits for the node
                    raise Error("no spare host is ready to take its place")
                has_told, why = True, "it may still be writing a checkpoint"
                event_log.append(self._run, events.Warned(f"waiting out node_timeout for {node.host_name}: {why}"))
            time.sleep(1)
            if requests.is_asked_to_stop(self._run.stop_request) or self._bad_cards(node, None, {}) is not None:
                return False
        return True

    def move(self, failed_uuid: str | None, silent: dict[int, float]) -> None:
        """Raises BadGpus if there is nowhere to go. A lost host with no spare is waited for, as it may come back."""
        has_spares = bool(self._nodes.plan.config.spare_hosts)
        nodes = [node for node in self._nodes if has_spares or (node.gpus and node.rank not in silent)]
        found = in_parallel(lambda node: self._bad_cards(node, failed_uuid, silent), nodes)
        for node, bad in zip(nodes, found, strict=True):
            if bad is None and has_spares:
                try:
                    if self._shut_out(node, silent):
                        self._take_spare(node, "it cannot be reached", is_reachable=False)
                except Error as error:
                    event_log.append(self._run, events.Warned(f"waiting for {node.host_name}, as {error}"))
            elif bad:
                self._leave_cards(node, bad)

    def _leave_cards(self, node: Node, bad: dict[Gpu, str]) -> None:
        why = describe_bad(bad)
        try:
            self._take_other_cards(node, bad)
        except Error as no_cards:
            try:
                self._take_spare(node, why, is_reachable=True)
            except Error as no_spare:
                reasons = ", and ".join(filter(None, map(str, (no_cards, no_spare))))
                error = BadGpus(f"there is nowhere else to go: {reasons}")
                error.bad, error.node = bad, node.rank
                raise error from None
