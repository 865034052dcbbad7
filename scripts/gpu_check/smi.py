"""nvidia-smi as the witness. It is read here with none of containerrun's code."""

from typing import NamedTuple

from gpu_check.results import Failed
from gpu_check.supplies import capture


class Card(NamedTuple):
    number: int
    uuid: str
    name: str
    capability: str
    """As nvcc writes it. Empty if the driver is too old to say."""


def query(fields: str, uuids: list[str], subject: str = "gpu", form: str = "csv,noheader,nounits") -> list[str]:
    code, text = capture("nvidia-smi", f"--query-{subject}={fields}", f"--format={form}", f"--id={','.join(uuids)}")
    if code:
        raise Failed(f"nvidia-smi could not give {fields}: {text}")
    return text.splitlines()


def field(name: str, uuid: str, subject: str = "gpu") -> str | None:
    """None for what this driver or card does not have."""
    try:
        value = "".join(query(name, [uuid], subject)).strip()
    except Failed:
        return None
    return None if value in ("", "N/A") or value.startswith("[") else value


def card(uuid: str) -> Card:
    number, name = query("index,name", [uuid])[0].split(", ", 1)
    return Card(int(number), uuid, name, (field("compute_cap", uuid) or "").replace(".", ""))
