"""Calls into the C library. `os` lacks them, or does in some builds of Python, such as conda's."""

import ctypes
import os

_MFD_CLOEXEC = _IOLBF = 1
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(name: str, *args: object) -> int:
    result: int = getattr(_libc, name)(*args)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def prctl(option: int, value: object) -> None:
    _checked("prctl", option, value, ctypes.c_ulong(0), ctypes.c_ulong(0), ctypes.c_ulong(0))


def memfd_create(name: str) -> int:
    """A file in memory, which a full disk cannot fail."""
    return _checked("memfd_create", name.encode(), _MFD_CLOEXEC)


def line_buffer_stdout() -> None:
    _checked("setvbuf", ctypes.c_void_p.in_dll(_libc, "stdout"), None, _IOLBF, ctypes.c_size_t(0))


def flush_streams() -> None:
    _libc.fflush(None)
