"""Arrays over memory that processes share. Writes to a worker's copy would be lost, so the copy is read-only."""

import mmap
import sys
from typing import Any

from lease_core.calls.wire import PROTOCOL


def reduce_shared_array(obj: Any) -> Any:
    """None for anything else."""
    numpy: Any = sys.modules.get("numpy")
    if numpy is None or not issubclass(type(obj), getattr(numpy, "ndarray", ())) or not obj.flags.writeable:
        return None
    base = obj.base
    while issubclass(type(base), (numpy.ndarray, memoryview)):
        base = base.obj if type(base) is memoryview else base.base
    # A mapping tells its mode in no other way.
    if type(base) is not mmap.mmap or "ACCESS_COPY" in repr(base):
        return None
    return read_only, (obj.__reduce_ex__(PROTOCOL)[:3],)


def read_only(reduced: tuple[Any, ...]) -> object:
    make, arguments, *state = reduced
    array = make(*arguments)
    if state:
        array.__setstate__(*state)
    array.flags.writeable = False
    return array
