"""Pickles an instance of the script's class as it is, for a global.

A forked worker has the object itself. Pickle's usual way calls the class's `__new__`, `__init__`, `__setitem__` or
`__getattr__` on a half-made copy, which fails or changes it.
"""

import contextlib
import copyreg
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

from lease_core.blobs.mapped import Later
from lease_core.calls.module_state import builtin_base

_IMMUTABLE = (int, float, complex, str, bytes, tuple)
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_MUTABLE = (object, dict, OrderedDict, defaultdict, list, set)


def reduce_instance(obj: Any) -> Any:
    """None for one whose class says how it is to be pickled."""
    kind: Any = type(obj)
    argparse = sys.modules.get("argparse")
    if argparse and issubclass(kind, (argparse.Action, argparse.ArgumentParser)):
        # argparse tells this string by `is`.
        suppress = Later(getattr, argparse, "SUPPRESS")
        fields = {name: suppress if value is argparse.SUPPRESS else value for name, value in vars(obj).items()}
        return object.__new__, (kind,), fields
    is_own_dict = issubclass(kind, dict) and kind.__dictoffset__ and _attributes(obj) is obj
    base = builtin_base(kind) if kind.__module__ == "__main__" or is_own_dict else None
    if base not in _IMMUTABLE and base not in _MUTABLE:
        return None
    attributes = _attributes(obj) if kind.__dictoffset__ else None
    slots = _slots(obj)
    # Before the rest, since a set in a cycle hashes the object before all of it has arrived.
    early = {name: value for name, value in (attributes or {}).items() if type(value) in SCALARS}
    arguments = base.__getnewargs__(obj) if base in _IMMUTABLE else ()
    items = list(base.items(obj) if issubclass(base, dict) else base.__iter__(obj)) if base in _MUTABLE[1:] else None
    slots |= {"default_factory": obj.default_factory} if base is defaultdict else {}
    return new_instance, (base, kind, arguments, early), (base, attributes, slots, items), None, None, restore_instance


def _attributes(obj: object) -> Any:
    return object.__getattribute__(obj, "__dict__")


def _slots(obj: object) -> dict[str, Any]:
    found = {}
    for name in copyreg._slotnames(type(obj)):  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(obj, name)
    return found


# Pickles name these two, and stored actors keep them.


def new_instance(base: Any, kind: type, arguments: tuple[Any, ...], early: dict[str, Any]) -> object:
    obj = base.__new__(kind, *arguments)
    if early:
        _attributes(obj).update(early)
    return obj


def restore_instance(obj: Any, state: tuple[Any, Any, dict[str, Any], Iterable[Any] | None]) -> None:
    base, attributes, slots, items = state
    if attributes is not None:
        # The very dict, which the instance may share with others, or be itself.
        object.__setattr__(obj, "__dict__", attributes)
    for name, value in slots.items():
        object.__setattr__(obj, name, value)
    if items is not None and issubclass(base, dict):
        for key, value in items:
            base.__setitem__(obj, key, value)
    elif items is not None:
        base.extend(obj, items) if base is list else base.update(obj, items)
