"""A worker's output, and its exit."""

import faulthandler
import os
import sys
from typing import NoReturn

from lease_core import libc


def prepare() -> None:
    """New streams, since the template's were made for other files. Like a terminal's, they pass on each line."""
    for fd, name in ((1, "stdout"), (2, "stderr")):
        stream = open(fd, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    libc.line_buffer_stdout()
    faulthandler.enable(2)


def flush() -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except Exception:
        # A call has closed or replaced them.
        pass
    libc.flush_streams()


def write_all(fd: int, data: bytes) -> None:
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


def exit_now(code: int) -> NoReturn:
    flush()
    os._exit(code)
