"""How a worker gets at blobs: it maps its node's one copy. Pickled arguments name the functions here."""

import contextlib
import fcntl
import io
import mmap
import os
import pickle
from collections import deque
from collections.abc import Callable
from typing import IO, Any

from lease_core.blobs.content import load_pickle
from lease_core.calls.context import running


class Later:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, ...]]:
        return self._call


class _Joined(io.RawIOBase):
    """Spares a copy of the whole."""

    def __init__(self, parts: list[memoryview]) -> None:
        self._parts = deque(parts)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._parts:
            return 0
        part = self._parts.popleft()
        size = min(len(buffer), len(part))
        buffer[:size] = part[:size]
        if size < len(part):
            self._parts.appendleft(part[size:])
        return size


def open_blob(blob_id: str, is_the_callers: bool = False) -> IO[bytes]:
    """The lock keeps the agent from evicting it, for as long as the file or a mapping of it lives."""
    while True:
        with contextlib.suppress(FileNotFoundError):
            file = open(os.path.join(running.blob_folder, blob_id), "rb")  # noqa: SIM115
            fcntl.flock(file, fcntl.LOCK_SH)
            os.utime(file.fileno())
            return file
        assert running.fetch
        running.fetch(blob_id, is_the_callers)


def map_blob(blob_id: str, is_the_callers: bool = False, is_writable: bool = False) -> memoryview:
    """A writable one is still shared, but for the pages that are written to."""
    with open_blob(blob_id, is_the_callers) as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY if is_writable else mmap.ACCESS_READ))


def value_of(blob_id: str) -> Any:
    return load_pickle(map_blob(blob_id))


def assemble(stream: list[bytes | str], buffers: list[str]) -> Any:
    """A pickle whose large parts have travelled as blobs, each named by a str."""
    parts = [map_blob(part, True) if isinstance(part, str) else memoryview(part) for part in stream]
    mapped = [map_blob(blob_id, True, is_writable=True) for blob_id in buffers]
    return pickle.load(io.BufferedReader(_Joined(parts)), buffers=mapped)


def fill_in(arguments: bytes, places: list[int | str], values: bytes) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Puts futures' results where the futures were among a call's arguments."""
    given, kwargs = pickle.loads(arguments)
    args: Any = list(given)
    for place, value in zip(places, pickle.loads(values)[0], strict=True):
        target = kwargs if isinstance(place, str) else args
        target[place] = value
    return tuple(args), kwargs
