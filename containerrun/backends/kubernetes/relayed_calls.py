"""Runs, with the user's own kubectl, the calls that containerrun in the gateway pod has made.

Any pod of the run can change the files on the volume, containerrun's among them. So only what the backend needs is
allowed: nothing that reads this machine's files or credentials, and nothing outside the one namespace.
"""

import fcntl
import json
import os
import re
import signal
import subprocess
import termios
from contextlib import suppress
from queue import SimpleQueue

from containerrun.backends.kubernetes import relay
from containerrun.backends.kubernetes.kubectl import Kubectl
from containerrun.backends.kubernetes.relay import Frames, in_background

_WRITTEN = "job|pod|service|secret"
_READ = f"{_WRITTEN}|event|persistentvolumeclaim|resourcequota|limitrange"
_NAME = r"[a-z0-9][\w.-]*"
_FLAG = (
    r"(-o |--output=)(json|name)|(-l |--selector=|--field-selector=)[\w.,/=!-]+|-f -|(-p |--patch=)\S+"
    r"|--(ignore-not-found|stdin|tty)|--(wait|timeout|cascade|grace-period|dry-run|type|tail|container)=[\w.-]+"
)
_ALLOWED = re.compile(
    rf"get( ({_READ})s?(,({_READ})s?)*([ /]{_NAME})?)|(delete|patch) ({_WRITTEN})s?(,({_WRITTEN})s?)*([ /]{_NAME})?"
    rf"|create|version|(exec|logs) (job/)?{_NAME}|auth can-i [a-z]+ [a-z]+( --subresource=exec)?"
)


def is_allowed(words: list[str]) -> bool:
    """Say whether the backend could have made this call. `words` lack the context and the namespace."""
    own = iter(words[: words.index("--")] if words[:1] == ["exec"] and "--" in words else words)
    rest = []
    for word in own:
        # With its spaces gone, no word can pass for two.
        text = re.sub(r"\s", "_", word)
        if word in ("-o", "-l", "-f", "-p"):
            text += " " + re.sub(r"\s", "_", next(own, ""))
        if not re.fullmatch(_FLAG, text):
            rest.append(text)
    return bool(_ALLOWED.fullmatch(" ".join(rest)))


def _has_only_our_kinds(manifest: bytes) -> bool:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        found = json.loads(manifest)
        objects = found["items"] if found["kind"] == "List" else [found]
        return all(re.fullmatch(_WRITTEN, one["kind"].lower()) and "items" not in one for one in objects)
    return False


class Call:
    """Runs one kubectl, with pipes or a terminal of its own, and sends its output back."""

    def __init__(self, kubectl: Kubectl, frames: Frames, number: int, request: bytes) -> None:
        self._kubectl, self._frames, self._number = kubectl, frames, number
        self._input: SimpleQueue[bytes] = SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        self._terminal: int | None = None
        in_background(self._answer, *json.loads(request))

    def take(self, kind: int, data: bytes) -> None:
        if kind == relay.STDIN:
            self._input.put(data)
        elif kind == relay.RESIZE and self._process and self._terminal is not None:
            with suppress(OSError):
                fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, data)
                self._process.send_signal(signal.SIGWINCH)

    def hang_up(self) -> None:
        self._input.put(b"")
        if self._process:
            self._process.kill()

    def _answer(self, words: list[str], window: str) -> None:
        # The volume's claim is in one namespace, and another machine may know the cluster by another name.
        while words and words[0].startswith(("--context=", "--namespace=")):
            del words[0]
        manifest = b"".join(iter(self._input.get, b"")) if "-f" in words[: [*words, "--"].index("--")] else None
        code, said = 1, ""
        if words == ["config", "current-context"]:
            self._frames.send(self._number, relay.STDOUT, self._kubectl.context.encode())
            code = 0
        elif not is_allowed(words) or not (manifest is None or _has_only_our_kinds(manifest)):
            said = f"this call is not passed on from the gateway pod: {' '.join(words)}"
        else:
            if manifest is not None:
                self._input.put(manifest)
                self._input.put(b"")
            try:
                code = self._run(self._kubectl.argv(*words), bytes.fromhex(window))
            except OSError as error:
                said = f"cannot run kubectl: {error.strerror}"
        self._frames.send(self._number, relay.STDERR, said.encode(errors="replace"))
        self._frames.send(self._number, relay.EXIT, b"%d" % (code if code >= 0 else 128 - code))

    def _run(self, argv: list[str], window: bytes) -> int:
        if window:
            self._terminal, inside = os.openpty()
            fcntl.ioctl(inside, termios.TIOCSWINSZ, window)
            ours, theirs = [os.dup(self._terminal), self._terminal], [inside] * 3
        else:
            (given, feed), (out, printed), (err, complained) = os.pipe(), os.pipe(), os.pipe()
            ours, theirs = [feed, out, err], [given, printed, complained]
        try:
            stdin, stdout, stderr = theirs
            self._process = subprocess.Popen(argv, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True)
        finally:
            for descriptor in set(theirs):
                os.close(descriptor)
        in_background(self._feed, ours[0])
        outputs = dict(enumerate(ours[1:], relay.STDOUT))
        for copying in [in_background(self._frames.copy_from, fd, self._number, kind) for kind, fd in outputs.items()]:
            copying.join()
        self._terminal = None
        for descriptor in outputs.values():
            os.close(descriptor)
        return self._process.wait()

    def _feed(self, descriptor: int) -> None:
        with suppress(OSError), open(descriptor, "wb") as stream:
            for data in iter(self._input.get, b""):
                stream.write(data)
                stream.flush()
