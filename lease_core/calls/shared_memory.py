"""Arrays over memory that processes share. Writes to a worker's copy would be lost, so the copy is read-only."""

import ctypes
import mmap
import sys
from typing import Any

from lease_core.calls.wire import PROTOCOL

_CTYPES_DATA = ctypes.Array.__mro__[1]


def reduce_shared_array(obj: Any) -> Any:
    """None for anything else."""
    if issubclass(type(obj), _CTYPES_DATA) and _is_shared(obj):
        raise TypeError(f"cannot pickle a {type(obj).__name__} in shared memory")
    if _is_array(obj) and obj.flags.writeable and _is_shared(obj):
        return read_only, (obj.__reduce_ex__(PROTOCOL)[:3],)
    return None


def _is_array(obj: object) -> bool:
    return issubclass(type(obj), getattr(sys.modules.get("numpy"), "ndarray", ()))


def _is_shared(obj: Any) -> bool:
    if type(obj) is mmap.mmap:
        # A mapping tells its mode in no other way.
        return "ACCESS_COPY" not in repr(obj)
    if issubclass(type(obj), _CTYPES_DATA):
        kept = obj._objects.values() if type(obj._objects) is dict else [obj._objects]
        return _is_shared(obj._b_base_) or any(_is_shared(under) for under in kept if type(under) is memoryview)
    return _is_shared(obj.obj) if type(obj) is memoryview else _is_array(obj) and _is_shared(obj.base)


def read_only(reduced: tuple[Any, ...]) -> object:
    make, arguments, *state = reduced
    array = make(*arguments)
    if state:
        array.__setstate__(*state)
    array.flags.writeable = False
    return array
