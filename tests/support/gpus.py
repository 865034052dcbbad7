"""A node's simulated GPUs, which are the lines of its /etc/testbed-gpus."""

from dataclasses import astuple, dataclass, replace

from support.host import Host


@dataclass(frozen=True)
class Gpu:
    """-1 means not supported; `pid` is a process that holds the card, or 0."""

    uuid: str
    util: int = 0
    used_mib: int = 0
    power_mw: int = 60000
    temperature: int = 30
    pid: int = 0


class Gpus:
    def __init__(self, host: Host) -> None:
        self._host = host

    def all(self) -> list[Gpu]:
        rows = (line.split() for line in self._host.path("/etc/testbed-gpus").read_text().splitlines())
        return [Gpu(uuid, *map(int, numbers)) for uuid, *numbers in rows]

    def __getitem__(self, index: int) -> Gpu:
        return self.all()[index]

    def set(self, *indexes: int, **fields: int) -> None:
        """Change these GPUs, or all of them if none is named."""
        self.write([replace(gpu, **fields) if not indexes or i in indexes else gpu for i, gpu in enumerate(self.all())])

    def write(self, gpus: list[Gpu]) -> None:
        # By rename, since a run may be sampling.
        new = self._host.path("/etc/testbed-gpus.new")
        new.write_text("".join(" ".join(map(str, astuple(gpu))) + "\n" for gpu in gpus))
        new.chmod(0o644)
        new.replace(new.with_suffix(""))
