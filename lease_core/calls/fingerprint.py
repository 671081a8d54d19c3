"""Tells cheaply that an object would pickle as it did last time."""

import enum
import logging
import re
from collections.abc import Iterable
from operator import is_
from pathlib import PosixPath, PurePosixPath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NewType

from lease_core.calls.classes import CACHES
from lease_core.calls.functions import global_names, home_module
from lease_core.calls.modules import is_importable, main_globals
from lease_core.calls.pickling import main_name
from lease_core.calls.reducers import CachedFunction

# The objects that a pickle is made from. While all are the very same, so is the pickle.
Fingerprint = list[object]

_UNCHANGING = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, object, NewType, ModuleType}
    | {re.Pattern, PosixPath, PurePosixPath}
)
_MISSING = object()
# Past this, pickling a container is quicker than looking through it.
_MAX_PARTS = 256


class _Mutable(Exception):
    pass


def fingerprint(obj: object, borrowed: Iterable[int], *, defining: bool) -> Fingerprint | None:
    """None if the object can change unseen, as an instance can: it must then be pickled to know.

    `defining` looks inside a function or class of `__main__`, where otherwise its name would do.
    `borrowed` are the ids of objects whose contents are no part of the pickle.
    """
    parts: Fingerprint = []
    try:
        if defining or (type(obj) is FunctionType and not _goes_by_name(obj)):
            _add_contents(obj, parts, {id(obj), *borrowed})
        elif not isinstance(obj, FunctionType):
            _add(obj, parts, set(borrowed))
    except (_Mutable, RecursionError):
        return None
    return parts


def is_same(old: Fingerprint | None, new: Fingerprint | None) -> bool:
    return old is not None and new is not None and len(old) == len(new) and all(map(is_, old, new))


def _goes_by_name(obj: object) -> bool:
    return bool(main_name(obj)) or is_importable(obj)


def _add(obj: Any, parts: Fingerprint, seen: set[int]) -> None:
    kind = type(obj)
    if kind in _UNCHANGING or id(obj) in seen:
        parts.append(obj)
    elif kind is tuple or kind is frozenset:
        parts.append(obj)
        for item in obj:
            if type(item) not in _UNCHANGING:
                _add(item, parts, seen)
    elif (kind is list or kind is dict or kind is set) and len(parts) + len(obj) < _MAX_PARTS:
        seen.add(id(obj))
        parts += obj, len(obj)
        for item in (*obj, *obj.values()) if kind is dict else tuple(obj):
            _add(item, parts, seen)
    elif isinstance(obj, (FunctionType, type, CachedFunction)):
        seen.add(id(obj))
        parts.append(obj)
        if not _goes_by_name(obj):
            _add_contents(obj, parts, seen)
    elif (
        isinstance(obj, (enum.Enum, logging.Logger))
        or (kind is BuiltinFunctionType and is_importable(obj))
        or ((kind is MethodType or kind is BuiltinFunctionType) and id(obj.__self__) in seen)
    ):
        parts.append(obj)
    elif kind is staticmethod or kind is classmethod:
        _add(obj.__func__, parts, seen)
    elif kind is property:
        for function in (obj.fget, obj.fset, obj.fdel):
            _add(function, parts, seen)
    else:
        raise _Mutable


def _add_contents(obj: Any, parts: Fingerprint, seen: set[int]) -> None:
    if isinstance(obj, type):
        _add(obj.__bases__, parts, seen)
        for name, value in vars(obj).items():
            if name in CACHES:
                continue
            # What dataclasses, enums and slots keep here is set once, when the class is made. A registry grows.
            is_machinery = (name[0] == name[-1] == "_") or name == "_field_defaults"
            if (is_machinery and type(value) is not FunctionType) or hasattr(type(value), "__objclass__"):
                parts += value, len(value) if type(value) in (dict, list, set) else 0
            else:
                _add(value, parts, seen)
    elif isinstance(obj, CachedFunction):
        _add(obj.__wrapped__, parts, seen)
    elif isinstance(obj, FunctionType):
        _add_function_contents(obj, parts, seen)


def _add_function_contents(function: FunctionType, parts: Fingerprint, seen: set[int]) -> None:
    parts.append(function.__code__)
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *vars(function).values()]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            values.append(_MISSING)
    if function.__globals__ is not main_globals() and not home_module(function):
        values += [function.__globals__.get(name, _MISSING) for name in global_names(function.__code__)]
    for value in values:
        _add(value, parts, seen)
