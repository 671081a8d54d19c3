"""Pickles a class by value.

The copy is made empty, and then given the original's attributes. The script's own metaclasses and
`__init_subclass__` hooks do not run again, since all that they did arrives with those attributes and with the script's
globals. A library's do run, since they may keep state in the library.
"""

import abc
import contextlib
import copyreg
import enum
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any
from weakref import WeakSet

import cloudpickle

from lease_core.blobs.mapped import Later
from lease_core.calls import class_hooks
from lease_core.calls.functions import annotations_of
from lease_core.calls.modules import is_importable
from lease_core.calls.notes import with_note
from lease_core.calls.wire import PROTOCOL

# What Python leaves on a class as it is used. It must not count as a change.
CACHES = frozenset({"__slotnames__", "__annotations_cache__", "_abc_impl"})
# These count only while the class is being made.
_AT_CREATION = ("__module__", "__slots__", "__orig_bases__", "__dict__", "__name__", "__class__")
_BEHAVIOUR = (FunctionType, staticmethod, classmethod, property)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
# cloudpickle's record of the classes that it has seen. Stored actors have their tokens from it.
_tracker: Any = cloudpickle.cloudpickle
_creating = threading.RLock()
# Those that were unpickled here, and those among them that still lack attributes.
_copies: WeakSet[type] = WeakSet()
_unfinished: WeakSet[type] = WeakSet()


def goes_by_value(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not is_importable(cls)


def reduce_class(cls: Any, replaces: bool, constant: Callable[[Any], object]) -> tuple[Any, ...]:
    """With `replaces`, a copy that the reader has already takes these attributes. An original never does."""
    attributes = {name: value for name, value in vars(cls).items() if not _is_made_with(cls, name, value)}
    if attributes.pop("__annotate_func__", None):
        attributes["__annotations__"] = annotations_of(cls)
    namespace = {name: attributes.pop(name) for name in _AT_CREATION if name in attributes}
    namespace["__qualname__"] = cls.__qualname__
    members = _members(cls, attributes) if isinstance(cls, enum.EnumType) else None
    keywords, read_by_hooks = ({}, {}) if members is not None else class_hooks.inputs(cls)
    # First, since an instance among the other attributes needs its methods in order to be unpickled.
    behaviour = {name: value for name, value in attributes.items() if _is_behaviour(cls, name, value)}
    rest = {name: constant(value) for name, value in attributes.items() if name not in behaviour}
    registered = [reference() for reference in abc._get_dump(cls)[0]] if "_abc_impl" in vars(cls) else []  # type: ignore[attr-defined]
    member_states = [(member, _member_state(member)) for member in cls._member_map_.values()] if members else []
    reducer = copyreg.dispatch_table.get(cls)
    token = _tracker._get_or_create_tracker_id(cls)
    # Some that are written in C, as those of `ctypes`, can be reached in no other way.
    metaclass = next((Later(type, base) for base in cls.__bases__ if type(base) is type(cls)), type(cls))
    made = token, metaclass, cls.__name__, cls.__bases__, namespace | read_by_hooks, keywords, members
    state = Later(set_attributes, cls, behaviour, replaces), rest, member_states, registered, reducer, replaces
    return new_class, made, state, None, None, finish_class


def reduce_member(member: enum.Enum) -> Any:
    """By its name, which unlike its value can be looked up while its class is still being unpickled."""
    cls = type(member)
    return (enum_member, (cls, member._name_)) if cls._member_map_.get(member._name_) is member else None


def subclasses_by_base(classes: tuple[type, ...]) -> list[tuple[type, list[type]]]:
    bases = {id(base): base for cls in classes for base in cls.__bases__}.values()
    return [(base, list(filter(classes.__contains__, type.__subclasses__(base)))) for base in bases]


def _is_made_with(cls: type, name: str, value: object) -> bool:
    is_descriptor = type(value) is MemberDescriptorType or type(value) is GetSetDescriptorType
    is_ctypes_field = type(value).__name__ == "CField"
    return name in CACHES or is_ctypes_field or (is_descriptor and value.__objclass__ is cls)  # type: ignore[attr-defined]


def _is_behaviour(cls: type, name: str, value: object) -> bool:
    is_enum_machinery = isinstance(cls, enum.EnumType) and name[0] == name[-1] == "_"
    return is_enum_machinery or issubclass(type(value), _BEHAVIOUR)


def _members(cls: Any, attributes: dict[str, Any]) -> tuple[Any, ...]:
    """What makes each member without running the enum's own constructor."""
    base, named = cls._member_type_, cls._member_map_
    # The others are combinations of flags, which are made again on first use.
    by_value = attributes["_value2member_map_"].items()
    attributes["_value2member_map_"] = {value: one for value, one in by_value if named.get(one._name_) is one}
    return base, [(name, member._name_, _base_arguments(base, member)) for name, member in named.items()]


def _base_arguments(base: Any, member: Any) -> tuple[Any, ...]:
    if hasattr(base, "__getnewargs__"):
        return tuple(base.__getnewargs__(member))
    if issubclass(base, (list, dict, set, frozenset)):
        return (base(member),)
    if base.__reduce_ex__ is not object.__reduce_ex__:
        return tuple(base.__reduce_ex__(member, PROTOCOL)[1])
    return () if base.__reduce__ is object.__reduce__ else tuple(base.__reduce__(member)[1])


def _member_state(member: enum.Enum) -> dict[str, Any]:
    state: Any = object.__getstate__(member)
    fields = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state
    return {name: value for name, value in fields.items() if name != "_inverted_"}


@functools.lru_cache(maxsize=256)
def _library_metaclass(metaclass: type) -> Any:
    """The nearest that has to take part in making a class. Those of `enum` and `typing` only set attributes."""
    if issubclass(metaclass, enum.EnumType):
        return type
    bases = (base for base in metaclass.__mro__ if base.__module__ not in ("typing", "typing_extensions"))
    return next(base for base in bases if issubclass(base, type) and not goes_by_value(base))


@contextlib.contextmanager
def _without_own_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    ancestors = {id(ancestor): ancestor for base in bases for ancestor in base.__mro__}.values()
    hooks = [(cls, hook) for cls in ancestors if (hook := vars(cls).get("__init_subclass__")) and goes_by_value(cls)]
    for cls, _ in hooks:
        _library_metaclass(type(cls)).__delattr__(cls, "__init_subclass__")
    try:
        yield
    finally:
        for cls, hook in hooks:
            _library_metaclass(type(cls)).__setattr__(cls, "__init_subclass__", hook)


def _add_members(cls: Any, base: Any, members: list[tuple[str, str, tuple[Any, ...]]]) -> None:
    named: dict[str, Any] = {}
    for alias, name, arguments in members:
        if name not in named:
            member = named[name] = base.__new__(cls, *arguments)
            if issubclass(base, (list, dict, set)):
                base.__init__(member, *arguments)
            # Its hash is that of its name.
            vars(member)["_name_"] = name
        named[alias] = named[name]
    type.__setattr__(cls, "_member_map_", named)


def _takes_attributes(cls: type, replaces: bool) -> bool:
    return cls in (_copies if replaces else _unfinished)


# Pickles name the functions below, and stored actors keep them.


def new_class(
    token: str,
    metaclass: Any,
    name: str,
    bases: tuple[type, ...],
    namespace: dict[str, Any],
    keywords: dict[str, Any],
    members: tuple[Any, ...] | None,
) -> type:
    with _creating:
        cls: Any = _tracker._DYNAMIC_CLASS_TRACKER_BY_ID.get(token)
        if cls is not None:
            return cls  # type: ignore[no-any-return]
        library = _library_metaclass(metaclass)
        try:
            with _without_own_hooks(bases):
                body = library.__prepare__(name, bases, **keywords)
                for key, value in namespace.items():
                    body[sys.intern(key)] = value
                cls = library.__new__(metaclass, name, bases, body, **keywords)
                library.__init__(cls, name, bases, body, **keywords)
        except Exception as error:
            remedy = f"define {name} in a module that the nodes can import"
            raise with_note(error, f"A library's hook failed as the class {name} was rebuilt; {remedy}.") from None
        if isinstance(cls, abc.ABCMeta) and "_abc_impl" not in vars(cls):
            abc._abc_init(cls)  # type: ignore[attr-defined]
        if members is not None:
            _add_members(cls, *members)
        _copies.add(cls)
        _unfinished.add(cls)
        return _tracker._lookup_class_or_track(token, cls)  # type: ignore[no-any-return]


def set_attributes(cls: type, attributes: dict[str, Any], replaces: bool) -> None:
    if _takes_attributes(cls, replaces):
        set_attribute = _library_metaclass(type(cls)).__setattr__
        for name, value in attributes.items():
            set_attribute(cls, name, value)


def finish_class(cls: Any, state: tuple[Any, ...]) -> None:
    _, attributes, member_states, registered, reducer, replaces = state
    if _takes_attributes(cls, replaces):
        set_attributes(cls, attributes, replaces)
        for member, fields in member_states:
            for name, value in fields.items():
                object.__setattr__(member, name, value)
        for subclass in filter(None, registered):
            abc.ABCMeta.register(cls, subclass)
        if reducer:
            copyreg.pickle(cls, reducer)
        _unfinished.discard(cls)


def enum_member(cls: Any, name: str) -> object:
    return cls._member_map_[name]


def order_subclasses(classes: tuple[type, ...], by_base: list[tuple[type, list[type]]]) -> tuple[type, ...]:
    """Makes `__subclasses__()` list them as the client does, whichever was unpickled first."""
    if subclasses_by_base(classes) != by_base:
        for cls in classes:
            # This moves it to the end of each base's list.
            _library_metaclass(type(cls)).__setattr__(cls, "__bases__", cls.__bases__)
    return classes
