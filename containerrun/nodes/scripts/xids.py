"""Appends "UUID XID" to FILE while PID lives. A host's own python3 runs it, as nvidia-smi reports no Xids.

Arguments: FILE PID UUID...
"""

import ctypes
import os
import sys
import time

XID_EVENT, TIMEOUT = 8, 10


def listen(file: str, shell: str, *uuids: str) -> None:
    nvml, events = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    if nvml.nvmlInitWithFlags(0) or nvml.nvmlEventSetCreate(ctypes.byref(events)):
        return
    cards = {}
    for uuid in uuids:
        handle = ctypes.c_void_p()
        is_found = not nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle))
        if is_found and not nvml.nvmlDeviceRegisterEvents(handle, ctypes.c_ulonglong(XID_EVENT), events):
            cards[handle.value] = uuid
    event = (ctypes.c_uint64 * 4)()  # the device, the type, the Xid, and MIG's instances
    with open(file, "a", buffering=1) as output:
        if cards:
            print("listening", file=output)
        while cards and os.path.exists("/proc/" + shell):
            result = nvml.nvmlEventSetWait_v2(events, event, 500)
            if not result and event[0] in cards:
                print(cards[event[0]], event[2], file=output)
            elif result != TIMEOUT:
                time.sleep(0.5)


if __name__ == "__main__":
    listen(*sys.argv[1:])
