"""Keeps `value is UNSET` true where UNSET is a string or a number, which pickle copies wherever it meets one."""

import functools
import sys
from typing import Any

from lease_core.blobs.mapped import Later
from lease_core.calls import modules
from lease_core.calls.module_state import own_object

_MAX_CHARS = 256


def canonical(value: Any) -> object:
    """What to pickle for a global, a default or a class's attribute, so that equal ones arrive as one object."""
    kind = type(value)
    if kind is str and len(value) <= _MAX_CHARS:
        return Later(sys.intern, value)
    if kind is float and value != value and (attribute := modules.attributes.find(value)):
        return Later(own_object, *attribute, "float", value)
    # Python keeps one of each small integer itself.
    if kind is float or (kind is int and not -5 <= value <= 256 and value.bit_length() <= 64):
        return Later(number, kind, repr(value))
    return value


@functools.lru_cache(maxsize=4096)
def number(kind: type[float], text: str) -> float:
    return kind(text)
