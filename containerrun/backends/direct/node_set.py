"""Holds the nodes of a run that we reach ourselves: this machine, or `hosts` over ssh."""

import os
from collections.abc import Callable, Iterator
from shlex import quote
from typing import TypeVar

from containerrun.config.schema import Run
from containerrun.machines.base import Machine
from containerrun.machines.local import LocalMachine
from containerrun.machines.ssh import SshMachine
from containerrun.nodes.node import Node
from containerrun.parallel import in_parallel
from containerrun.plan.model import Plan
from containerrun.record.layout import RunDir

T = TypeVar("T")


def machine_for(config: Run, node: int, by_hand: bool, claim_mark: str) -> Machine:
    return SshMachine(config.hosts[node], claim_mark) if config.hosts and not by_hand else LocalMachine()


class NodeSet:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        by_hand = plan.node_rank is not None
        self._nodes = {n: Node(plan, n, machine_for(plan.config, n, by_hand, plan.identity.key)) for n in plan.nodes}
        self.first, self.last = self._nodes[plan.nodes[0]], self._nodes[plan.nodes[-1]]
        self.is_remote = bool(self.first.machine.host)
        self.knows_who_shares = False
        """Whether a command has asked the nodes already which of them see the run directory."""

    def __getitem__(self, number: int) -> Node:
        return self._nodes[number]

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes.values())

    def replace(self, node: Node) -> None:
        """Put a spare host in the place of the node with that rank."""
        self.plan, self._nodes[node.rank] = node.plan, node
        self.first, self.last = self._nodes[self.plan.nodes[0]], self._nodes[self.plan.nodes[-1]]

    def on_each(self, function: Callable[[Node], T]) -> list[T]:
        def call(node: Node) -> T:
            with node.named():
                return function(node)

        return in_parallel(call, self)

    def reader(self, node: int) -> Machine:
        """A machine on which that node's files can be read."""
        return self[node].sync_machine or LocalMachine()

    def find_who_shares(self, run: RunDir, node: Node) -> None:
        if node.machine.host:
            # Only the real run directory has a plan: it is never copied out.
            answer = node.machine.sh(f"grep -qsF {run.plan.uid} {quote(str(run.plan_file))} && echo yes || true")
            node.shares_run_dir = answer.strip() == "yes"

    def seems_shared(self) -> bool:
        """Whether every node will see our run directory, as far as can be told before there is one."""
        folder = self.plan.config.run_root
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)

        def sees_it(node: Node) -> bool:
            script = f"stat -L -c '%i %.9Z' {quote(folder)} 2>/dev/null; true"
            # Another run may change the folder meanwhile, so we look before and after.
            before, theirs, after = (machine.sh(script) for machine in (LocalMachine(), node.machine, LocalMachine()))
            return theirs in (before, after)

        return all(self.on_each(sees_it))
