"""Carries commands to a cluster whose volume this machine does not mount, through a small pod that does.

That gateway pod is a Job, which the first command starts and which ends by itself once it is idle. It has no rights
in the API: what containerrun asks of kubectl there comes back over a second `kubectl exec`, and is run here.
"""

import hashlib
import json
import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

import msgspec
from msgspec.structs import replace

from containerrun.backends.kubernetes import helper_pod, manifest, relay
from containerrun.backends.kubernetes.kubectl import NOT_INSTALLED, Kubectl
from containerrun.backends.kubernetes.relayed_calls import Call
from containerrun.config.schema import Kubernetes, Run
from containerrun.errors import Error, Refusal, Unreachable
from containerrun.log import passed_over
from containerrun.machines.transport import Transport
from containerrun.plan.paths import is_within
from containerrun.users import user_name

_PREFIX = "kubernetes:"
_DEFAULT_UID = 1000
_ANSWER_SECONDS = 15
_RELAY = "#!/usr/bin/env python3\n" + Path(relay.__file__).read_text(encoding="utf-8")
_KEEP = 'mkdir -p "${0%/*}" && printf %s "$1" >"$0.new" && chmod +x "$0.new" && mv "$0.new" "$0" && exec "$0" --keep'


def _is_mounted_here(config: Run, settings: Kubernetes) -> bool:
    """Tell whether we see the volume. A laptop may have its own /data, so outside a pod only `mount` says so."""
    is_known = settings.mount or "KUBERNETES_SERVICE_HOST" in os.environ
    return bool(is_known) and is_within(os.path.realpath(config.workspace), os.path.realpath(settings.path))


def address_of(config: Run) -> str:
    """Return all that a later command needs to reach the same place, whatever kubectl's context is by then."""
    settings = config.kubernetes
    if not (settings and settings.volume) or relay.SOCKET_VARIABLE in os.environ or _is_mounted_here(config, settings):
        return ""
    context, namespace = settings.context, settings.namespace
    if not (context and namespace):
        with passed_over(Error):  # inside a cluster there is no context, and `open` tells of any other fault
            current = Kubectl(context).json("config", "view", "--minify")["contexts"][0]
            context, namespace = current["name"], namespace or current["context"].get("namespace", "default")
    needed = replace(settings, context=context, namespace=namespace, queue="", cpus_per_node=None, memory="")
    return _PREFIX + msgspec.json.encode(needed).decode()


def transport_for(address: str) -> Transport:
    return Gateway(address, msgspec.json.decode(address.removeprefix(_PREFIX), type=Kubernetes))


class _GatewaySession:
    """Holds the gateway pod for one command, and answers the calls to kubectl that come from it."""

    def __init__(self, kubectl: Kubectl, target: str) -> None:
        argv = kubectl.argv("exec", "--stdin", f"--container={manifest.DRIVER}", target, "--", relay.PROGRAM, "--serve")
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
        assert self._process.stdin and self._process.stdout
        self._kubectl, self._frames = kubectl, relay.Frames(self._process.stdout, self._process.stdin)
        self._answers: SimpleQueue[bytes] = SimpleQueue()
        self._complaints = b""
        self._threads = [relay.in_background(self._listen), relay.in_background(self._hear_complaints)]

    def _hear_complaints(self) -> None:
        assert self._process.stderr
        self._complaints = self._process.stderr.read()

    def _listen(self) -> None:
        calls: dict[int, Call] = {}
        for number, kind, data in self._frames:
            if kind in (relay.HELLO, relay.GOODBYE):
                self._answers.put(data)
            elif kind == relay.START:
                calls[number] = Call(self._kubectl, self._frames, number, data)
            elif number in calls and kind == relay.HANG_UP:
                calls.pop(number).hang_up()
            elif number in calls:
                calls[number].take(kind, data)
        for call in calls.values():
            call.hang_up()
        self._answers.put(b"")

    def answer(self, seconds: float) -> bytes:
        """Wait for the pod's greeting or farewell. It is empty if none comes."""
        with suppress(Empty):
            return self._answers.get(timeout=seconds)
        return b""

    def may_delete_pod(self, *, is_unwanted: bool) -> bool:
        """Say goodbye. Whichever command leaves an unwanted pod last is to delete it."""
        self._frames.send(0, relay.GOODBYE, b"1" * is_unwanted)
        return bool(self.answer(3))

    def end(self) -> str:
        """Hang up, and return what kubectl complained of."""
        self._process.kill()
        self._process.wait()
        for thread in self._threads:
            thread.join(1)
        return " ".join(self._complaints.decode(errors="replace").split()).rstrip(".")


class Gateway(Transport):
    def __init__(self, address: str, settings: Kubernetes) -> None:
        self.address, self._settings = address, settings
        self.name = _PREFIX + "/".join(filter(None, [settings.context, settings.namespace, settings.volume]))
        self._kubectl = Kubectl(settings.context, settings.namespace)
        self._user = re.sub(r"[^\w.-]", "-", user_name(os.getuid()))
        what = ascii((address, self._user, manifest.driver_image(settings), _RELAY))
        self._job = f"cr-gateway-{hashlib.sha256(what.encode()).hexdigest()[:10]}"

    def _manifest(self) -> manifest.Object:
        settings, identity = self._settings, self._settings.pod.get("securityContext")
        uid = identity.get("runAsUser", _DEFAULT_UID) if isinstance(identity, dict) else _DEFAULT_UID
        home = f"{settings.path}/containerrun-{self._user}" + (f"-{uid}" if uid != _DEFAULT_UID else "")
        container = manifest.driver_container(settings, ["sh", "-c", _KEEP, relay.PROGRAM, _RELAY])
        container["env"] = [
            {"name": "HOME", "value": home},
            {"name": "USER", "value": self._user},
            {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        ]
        return helper_pod.helper_job(settings, self._job, container, uid, uid)

    def _enter(self, target: str) -> str:
        """Start the session. Returns why that failed, if it did."""
        try:
            self._session = _GatewaySession(self._kubectl, target)
        except OSError:
            raise Unreachable(NOT_INSTALLED) from None
        if not (greeting := self._session.answer(_ANSWER_SECONDS)):
            return self._session.end() or "it does not answer"
        self._pod, self._socket, problem = json.loads(greeting)
        if problem:
            self._session.end()
            helper_pod.delete(self._kubectl, self._job, wait=True)
            fix = "Name a user who may, as in kubernetes.pod.securityContext = { runAsUser = 1234, runAsGroup = 1234 }."
            raise Error(f"kubernetes.volume: {problem}. {fix}")
        return ""

    def _make(self) -> None:
        try:
            helper_pod.create(self._kubectl, self._settings, self._manifest())
        except Refusal as refusal:
            if "AlreadyExists" not in refusal.said:  # otherwise another command was quicker
                raise Error(f"{refusal} That is the small pod through which commands reach the volume.") from None

    def open(self, *, may_ask: bool) -> None:
        if not self._enter(f"job/{self._job}"):
            return
        for _ in range(4):  # it may end as idle at this very moment, or not have written the relay yet
            pod = helper_pod.await_pod(self._kubectl, self._job, self._make, 300 if may_ask else 30)
            if not (why := self._enter(pod)):
                return
            time.sleep(0.3)
        needs = "You need the right to create pods/exec, and kubernetes.driver_image needs python3."
        raise Unreachable(f"cannot reach {self.name}: cannot enter the pod {pod}: {why}. {needs}")

    def argv(self) -> list[str]:
        start = f"PATH={relay.FOLDER}:$PATH {relay.SOCKET_VARIABLE}={self._socket} exec sh"
        return self._kubectl.argv(
            "exec", "--stdin", f"--container={manifest.DRIVER}", self._pod, "--", "sh", "-c", start
        )

    def close(self) -> None:
        try:
            if self._session.may_delete_pod(is_unwanted=self.leaves_nothing):
                helper_pod.delete(self._kubectl, self._job, wait=True)
        finally:
            self._session.end()
