"""Runs the user's own kubectl, so that every way of logging in works."""

import json
import re
import subprocess
from typing import Any

from containerrun.errors import Refusal, Unreachable

NOT_INSTALLED = "kubernetes: kubectl is not on the PATH. Install it."
_SECONDS = 60
_SERVER_SAYS = re.compile(r"Error from server|is invalid|error validating data|doesn't have a resource type")
_NO_ANSWER = re.compile(r"Error from server \((ServiceUnavailable|Timeout|TooManyRequests|InternalError)\)")


class Kubectl:
    def __init__(self, context: str = "", namespace: str = "") -> None:
        self.context, self.namespace = context, namespace

    def argv(self, *words: str) -> list[str]:
        flags = {"context": self.context, "namespace": self.namespace}
        return ["kubectl", *(f"--{name}={value}" for name, value in flags.items() if value), *words]

    def run(self, *words: str, stdin: str = "") -> str:
        """Raises Refusal if the server says no, and Unreachable if it does not answer, or does not know the user."""
        try:
            done = subprocess.run(self.argv(*words), input=stdin.encode(), capture_output=True, timeout=_SECONDS)
        except FileNotFoundError:
            raise Unreachable(NOT_INSTALLED) from None
        except subprocess.TimeoutExpired:
            raise Unreachable(f"kubernetes: kubectl had no answer in {_SECONDS}s. Check the network.") from None
        if not done.returncode:
            return done.stdout.decode(errors="replace")
        lines = done.stderr.decode(errors="replace").splitlines()
        said = " ".join(line.strip() for line in lines if not re.match(r"[EWI]\d{4} |Warning: ", line)).rstrip(".")
        if _SERVER_SAYS.search(said) and not _NO_ANSWER.search(said):
            raise Refusal(f"kubernetes: {said}.").saying(said, done.returncode)
        raise Unreachable(f"kubernetes: kubectl failed: {said}. Check that `kubectl get pods` works.")

    def json(self, *words: str, stdin: str = "") -> Any:
        return json.loads(self.run(*words[:1], "--output=json", *words[1:], stdin=stdin))
