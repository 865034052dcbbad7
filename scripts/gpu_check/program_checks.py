"""The checks that compile probe.cu and run it: the build, the cards that ranks get, and two diagnoses."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from gpu_check.results import Skipped, require
from gpu_check.smi import Card
from gpu_check.supplies import capture, find_nvcc
from gpu_check.workspace import Run, Workspace, last_lines

_TOOLKIT_CAUSES = ("old-driver", "forward-compatibility", "ptx-toolchain")
_OTHER_NVCC = "Give --nvcc PATH of a toolkit that suits this machine"


@contextmanager
def _listening(card: Card) -> Iterator[Callable[[], list[int]]]:
    """A second listener for Xids, to tell a driver that sends none from a containerrun that misses them."""
    import pynvml

    def heard() -> list[int]:
        found: list[int] = []
        with suppress(pynvml.NVMLError):  # a timeout, once there are no more
            while events and len(found) < 100:
                found.append(pynvml.nvmlEventSetWait_v2(events, 1000).eventData)
        return sorted(set(found))

    pynvml.nvmlInit()
    events = None
    with suppress(pynvml.NVMLError):
        events = pynvml.nvmlEventSetCreate()
        handle = pynvml.nvmlDeviceGetHandleByUUID(card.uuid)
        pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
    try:
        yield heard
    finally:
        if events:
            pynvml.nvmlEventSetFree(events)
        pynvml.nvmlShutdown()


class ProgramChecks:
    """`architecture` comes first, and finds the compiler for the others."""

    def __init__(self, workspace: Workspace, cards: list[Card], *, simulated: bool) -> None:
        self._workspace, self._cards, self._simulated = workspace, cards, simulated
        self._nvcc = ""
        self._illegal_address: tuple[list[int], str] | None = None

    def up(self, name: str, words: str, cards: list[Card], **keys: Any) -> AbstractContextManager[Run]:
        if not self._nvcc:
            raise Skipped("it needs the CUDA program: see the build's row")
        flags = " -DSIMULATED" * self._simulated
        compile_it = f'nvcc -arch="sm_$GPU_COMPUTE_CAPABILITY"{flags} -o probe probe.cu'
        build = {"shell": compile_it, "inputs": ["probe.cu"], "outputs": ["probe"]}
        return self._workspace.up(name, cards, command=f"${{build_dir}}/probe {words}", build=build, **keys)

    def _answers(self, run: Run) -> list[dict[str, str]]:
        """What each rank of `probe where` printed."""
        require(not run.status()["failure"], f"the program failed:\n{run.said}")
        return [dict(re.findall(r"(?m)^(\w+)=(.*)$", run.text(f"rank{rank}.log"))) for rank in range(len(self._cards))]

    def _skip_if_the_toolkit_is_at_fault(self, run: Run, nvcc: str) -> None:
        failure = run.status()["failure"] or {}
        if failure.get("cause") in _TOOLKIT_CAUSES:
            raise Skipped(f"{nvcc} is too new for the driver ({failure['message']}). {_OTHER_NVCC}")
        if failure.get("kind") == "build":
            (empty := self._workspace.folder / "empty.cu").write_text("int main() {}\n")
            code, text = capture(nvcc, "-o", empty.with_suffix(""), empty, env=self._workspace.env)
            if code:
                raise Skipped(
                    f"{nvcc} cannot compile an empty program. It needs a g++ that it knows:\n{last_lines(text)}"
                )

    def architecture(self, given_nvcc: str | None, driver_cuda: str) -> str:
        nvcc, release = find_nvcc(given_nvcc, driver_cuda)
        if not (capability := self._cards[0].capability):
            raise Skipped("this nvidia-smi does not know compute_cap. Upgrade the driver")
        known = map(int, re.findall(r"(?m)^sm_(\d+)$", capture(nvcc, "--list-gpu-code")[1]))
        if not (expected := max((code for code in known if code <= int(capability)), default=0)):
            raise Skipped(f"nvcc {release} lists no code for a card of sm_{capability}. {_OTHER_NVCC}")
        self._workspace.env["PATH"] = os.pathsep.join([os.path.dirname(nvcc), *os.get_exec_path()])
        self._nvcc = nvcc
        try:
            with self.up("build", "where", self._cards, seconds=120) as run:
                self._skip_if_the_toolkit_is_at_fault(run, nvcc)
                ran = {answer["architecture"] for answer in self._answers(run)}
                shutil.copy(self._answers(run)[0]["program"], self._workspace.folder / "built-probe")
        except Exception:
            self._nvcc = ""
            raise
        require(ran == {str(expected)}, f"expected code for sm_{expected}, and the kernel that ran was for {ran}")
        return f"the card is sm_{capability}, and nvcc {release} built the kernel for sm_{expected}"

    def _own_cards(self, answers: list[dict[str, str]], **also: str) -> str:
        for rank, (card, answer) in enumerate(zip(self._cards, answers, strict=True)):
            expected = {"uuid": card.uuid, "visible": str(len(self._cards)), **also}
            require(answer.items() >= expected.items(), f"rank {rank} should have {expected}, and has {answer}")
        found = ", ".join(f"rank {rank} has GPU {card.number}" for rank, card in enumerate(self._cards))
        return f"by CUDA's own UUIDs, {found}, and no other card is visible"

    def cards_of_ranks(self, form: str) -> str:
        variable = ",".join(card.uuid if form == "uuid" else str(card.number) for card in self._cards)
        with self.up(form, "where", self._cards, gpu_id_format=form) as run:
            return self._own_cards(self._answers(run), variable=variable)

    def cards_in_container(self, runtime: str, image: str | None) -> str:
        """A container may number the cards anew, so only CUDA's UUIDs tell whether a rank's index is right."""
        if not self._nvcc:
            raise Skipped("it needs the CUDA program: see the build's row")
        if not image:
            raise Skipped(f"give --{runtime} IMAGE: any image that is here already, and no older than this system")
        keys: dict[str, Any] = {"runtime": runtime, "image": image, "command": "./built-probe where"}
        if self._simulated:
            keys["mounts"] = ["/etc/testbed-gpus:/etc/testbed-gpus:ro"]
        with self._workspace.up(runtime, self._cards, **keys) as run:
            if run.status()["failure"] and re.search(r"version `(GLIBC|CXXABI)", run.text("rank0.log")):
                raise Skipped(f"{image} is older than this system, on which the program was built. Give a newer one")
            answers = self._answers(run)
        return f"with CUDA_VISIBLE_DEVICES={answers[0]['variable']} in {image}, {self._own_cards(answers)}"

    def out_of_memory(self) -> str:
        with self.up("memory", "out-of-memory", self._cards[:1]) as run:
            return str(run.diagnosis("gpu-memory", "out of memory")["message"])

    def illegal_address(self) -> str:
        card = self._cards[0]
        with _listening(card) as heard, self.up("address", "illegal-address", [card]) as run:
            message = str(run.diagnosis("illegal-access", "illegal memory access")["message"])
            self._illegal_address = heard(), message
        [after] = (gpu for gpu in self._workspace.json("gpus")["gpus"] if gpu["index"] == card.number)
        require(after["usable"], f"GPU {card.number} is now out of use, as {after['reason']}")
        return f"{message}. The card stays in use"

    def xid(self) -> str:
        if not self._illegal_address:
            raise Skipped("it needs the illegal address of the row above")
        heard, message = self._illegal_address
        if named := re.search(r"Xid \d+", message):
            return f"the failure names {named[0]} as the program's fault"
        require(not heard, f"the driver sent Xid {heard}, and the failure names none")
        raise Skipped("the driver sent no Xid to a second listener either, as happens in some virtual machines")

    @contextmanager
    def working(self) -> Iterator[Run]:
        """A run that keeps the cards busy. Without the program it only holds them."""
        if self._nvcc:
            starting = self.up("work", "work ${run_dir}/stop", self._cards)
        else:
            idle = 'echo idle; until [ -e "$CR_RUN_DIR/stop" ]; do sleep 1; done'
            starting = self._workspace.up("work", self._cards, shell=idle)
        with starting as run:
            logs = [f"rank{rank}.log" for rank in range(len(self._cards))]
            require(run.reaches(lambda: all(map(run.text, logs))), f"the ranks did not start:\n{run.said}")
            time.sleep(0 if self._simulated else 3)  # a card's use and power are averages over about a second
            yield run
            (run.folder / "stop").touch()
            require(not run.status()["failure"], f"the program failed:\n{run.said}")
