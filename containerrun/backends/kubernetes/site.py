"""Examines a cluster for `doctor`, and says what cron must share with the user's shell in order to reach it."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from containerrun.backends.base import SiteSetup
from containerrun.backends.kubernetes import checks, cluster
from containerrun.backends.kubernetes.kubectl import Kubectl
from containerrun.errors import Error, Findings
from containerrun.nodes.probes import OK, Finding, ask
from containerrun.plan.model import Plan

# From this release on, every cluster has backoffLimitPerIndex and podReplacementPolicy turned on.
_OLDEST = (1, 29)


def _server(kubectl: Kubectl) -> str:
    version = json.loads(kubectl.run("version", "--output=json"))["serverVersion"]["gitVersion"]
    if tuple(map(int, version.removeprefix("v").split(".")[:2])) < _OLDEST:
        raise Error(f"the cluster has {version}, and runs need {_OLDEST[0]}.{_OLDEST[1]} or later.")
    return f"the cluster answers, and has {version}"


def _accepted(plan: Plan) -> str:
    findings = Findings()
    for problem in checks.settings_problems(plan):
        findings.add(problem)
    findings.refuse()
    checks.check_cluster(plan, cluster.kubectl_for(plan), findings)
    findings.refuse()
    return f"{plan.name}: its volume is there, and the cluster would take its pods"


class KubernetesSetup(SiteSetup):
    def doctor(self, plans: list[Plan]) -> Iterator[Finding]:
        places: dict[tuple[str, ...], list[Plan]] = {}
        for plan in plans:
            places.setdefault(tuple(cluster.kubectl_for(plan).argv()), []).append(plan)
        for users in places.values():
            yield (server := ask("Kubernetes", partial(_server, cluster.kubectl_for(users[0])), users))
            if server.verdict == OK:
                yield from (ask("pods", partial(_accepted, plan), [plan]) for plan in users)

    def cron_settings(self, plan: Plan) -> dict[str, Any]:
        kubectl = cluster.kubectl_for(plan)
        try:
            return {"kubernetes.context": kubectl.context or kubectl.run("config", "current-context").strip()}
        except Error:  # inside a cluster there is none
            return {"kubernetes.context": ""}
