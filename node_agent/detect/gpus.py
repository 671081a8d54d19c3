"""The NVIDIA devices that this process may use, named as CUDA_VISIBLE_DEVICES takes them."""

import glob
import os

_MASK = "CUDA_VISIBLE_DEVICES"


def detect(count: int | None) -> tuple[str, ...]:
    """`count` takes the first so many. On a machine with no GPU, it makes up that many."""
    if count == 0:
        return ()
    mask, installed = os.environ.get(_MASK), _installed()
    if count is None:
        return usable(mask, installed)
    found = usable(mask, installed or None)
    if not installed and mask is None:
        return tuple(map(str, range(count)))
    if count > len(found):
        limit = f"{_MASK}={mask} allows" if mask is not None else "this machine has"
        raise ValueError(f"cannot offer {count} GPUs: {limit} {len(found)}")
    return found[:count]


def usable(mask: str | None, installed: list[str] | None) -> tuple[str, ...]:
    """Applies an inherited mask to the installed devices' UUIDs; None takes the mask at its word."""
    if mask is None:
        return tuple(map(str, range(len(installed or ()))))
    ids: list[str] = []
    for entry in map(str.strip, mask.split(",")):
        # CUDA stops at the first entry that names no device.
        if entry in ids or not _names_a_device(entry, installed):
            break
        ids.append(entry)
    return tuple(ids)


def _names_a_device(entry: str, installed: list[str] | None) -> bool:
    if entry.isdecimal():
        return installed is None or int(entry) < len(installed)
    if entry.startswith("MIG-"):
        return installed != []
    if entry.startswith("GPU-"):
        # A UUID may be cut short while it stays unique. One that is not known cannot be ruled out.
        return installed is None or "" in installed or sum(uuid.startswith(entry) for uuid in installed) == 1
    return False


def _installed() -> list[str]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        # A container can have the devices and CUDA, yet no NVML.
        return ["" for _ in glob.glob("/dev/nvidia[0-9]*")]
    try:
        uuids = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                uuids.append(str(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index))))
            except pynvml.NVMLError:
                # It is barred to this process, or broken, and CUDA does not count it either.
                continue
        return uuids
    finally:
        pynvml.nvmlShutdown()
