"""An idle worker's exit.

It does what the user's code can notice of an interpreter's exit. The rest, taking every module apart, would cost more
than starting the worker did, and would finalise the copies of the client's objects.
"""

import atexit
import contextlib
import gc
import io
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from node_agent.worker.stdio import exit_now

# A file writes its last bytes into the one below it, as text does into gzip (1), and gzip into a buffer.
_DEPTHS: dict[type, int] = {io.TextIOWrapper: 0, io.BufferedWriter: 2, io.BufferedRandom: 2, io.FileIO: 3}


def exit_with_handlers(release_objects: Callable[[], None]) -> NoReturn:
    try:
        # This one waits for threads that are not daemons. The next includes `multiprocessing`'s finalisers.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        release_objects()
        _close_files()
    finally:
        exit_now(0)


def _close_files() -> None:
    # The template's objects are frozen, so this lists only those that were made since.
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    # Still needed, for what closing the others prints.
    standard = {id(layer) for stream in (sys.__stdout__, sys.__stderr__) for layer in _layers(stream)}
    files = [obj for obj in objects if type(obj) in kinds and id(obj) not in standard]
    for file in sorted(files, key=lambda file: _DEPTHS.get(type(file), 1)):
        with contextlib.suppress(Exception):
            if file.writable():
                file.close()


def _layers(stream: Any) -> tuple[object, ...]:
    buffer = getattr(stream, "buffer", None)
    return stream, buffer, getattr(buffer, "raw", None)
