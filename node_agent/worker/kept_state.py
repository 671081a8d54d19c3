"""Keeps what a worker has put in a dict, an object or a class, when the client changes another part of it.

An initializer sets `STATE["model"]`, and the script then counts in `STATE["done"]`. The whole of `STATE` arrives
again, but an entry that the client has left as it was keeps the worker's value.
"""

from types import FunctionType, ModuleType
from typing import Any

from lease_core.calls.classes import set_attributes
from lease_core.calls.instances import SCALARS

_MAX_ENTRIES = 1000

# For each entry, what tells whether the client has changed it. None where nothing cheap does.
Summaries = dict[Any, object]


def entries(value: object) -> dict[Any, Any] | None:
    """A copy. None for a value that has too many to look through."""
    found: Any = {}
    if issubclass(type(value), dict):
        found = value
    elif type(value).__dictoffset__ and not issubclass(type(value), (FunctionType, ModuleType)):
        found = vars(value) if issubclass(type(value), type) else object.__getattribute__(value, "__dict__")
    return dict(found.items()) if len(found) <= _MAX_ENTRIES else None


def summarise(value: object) -> Summaries | None:
    found = entries(value)
    return None if found is None else {key: _summary(entry) for key, entry in found.items()}


def keep(workers: dict[Any, Any], sent_before: Summaries, value: Any, sent_now: Summaries) -> None:
    """`workers` are the entries that the last value had come to have."""
    fresh, kept = entries(value) or {}, {}
    for key, own in workers.items():
        is_added = key not in sent_before and key not in sent_now
        is_untouched = sent_now.get(key) is not None and sent_now[key] == sent_before.get(key)
        if is_added or is_untouched:
            new: Any = fresh.get(key)
            if type(new) in (dict, list, set) and type(own) is type(new) and own is not new:
                # In place, as other globals may share it.
                new.clear()
                new.extend(own) if type(new) is list else new.update(own)
            elif key not in fresh or own is not new:
                kept[key] = own
    if issubclass(type(value), type):
        set_attributes(value, kept, replaces=True)
    elif kept:
        (value if issubclass(type(value), dict) else vars(value)).update(kept)


def _summary(value: Any) -> object:
    kind = type(value)
    if kind in SCALARS:
        return kind, value
    if kind in (dict, list, set) and len(value) <= _MAX_ENTRIES:
        items = [*value, *value.values()] if kind is dict else list(value)
        return (kind, [(type(item), item) for item in items]) if SCALARS.issuperset(map(type, items)) else None
    return None
