"""The pickle of one global, which may share objects with the pickles of others.

Each object that has an identity belongs to the first definition that reaches it, which *exports* it. A later
definition *borrows* it, by the first one's id and a position among its exports. A definition is up to three pickles
that share one memo: what it borrows, its value, and what it exports. One that does neither is its value's alone.
"""

import io
import pickle
import threading
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from enum import Enum
from logging import Logger
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from lease_core.blobs.mapped import Later
from lease_core.calls import classes, modules
from lease_core.calls.constants import canonical
from lease_core.calls.instances import reduce_instance
from lease_core.calls.pickling import CallPickler, main_name

# The pickler writes these with no call to `reducer_override`, so they are looked for in its memo.
_CONTAINERS = frozenset({list, dict, set, bytearray})
_WITHOUT_IDENTITY = (
    *(type(None), int, float, complex, str, bytes, Later, pickle.PickleBuffer),
    *(ModuleType, CodeType, BuiltinFunctionType, MethodType, Enum, Logger),
)


class Borrowed(NamedTuple):
    obj: object
    definition_id: int
    position: int


class DefinitionPickler(CallPickler):
    """Makes one attempt. If it meets objects that belong elsewhere, another attempt has to borrow them."""

    memo: Any

    def __init__(self, what: str, inlined: Container[str], most_bytes: int) -> None:
        """`inlined` are the names of functions and classes that go by value."""
        super().__init__(what)
        self._sink.most_bytes = most_bytes
        self._guards_shared_arrays = True
        self._inlined = inlined
        self.foreign: dict[int, object] = {}
        # Those of `inlined` that it met.
        self.met: dict[str, None] = {}
        self._own: dict[int, object] = {}
        self._is_foreign: Callable[[object], bool] | None = None
        self._borrowed: Mapping[int, Borrowed] = {}

    def write_value(
        self, value: object, borrowed: Mapping[int, Borrowed], is_foreign: Callable[[object], bool] | None
    ) -> None:
        """Without `is_foreign`, it is only to be compared with an earlier pickle."""
        self._is_foreign, self._borrowed = is_foreign, borrowed
        if borrowed:
            self._write_borrowed(borrowed)
        self.dump(value)

    def own_objects(self) -> dict[int, object]:
        """All that it has written and that has an identity, by id."""
        containers = {key: obj for key, (_, obj) in self.memo.copy().items() if type(obj) in _CONTAINERS}
        own = self._own | containers
        for key in self._borrowed:
            own.pop(key, None)
        return own

    def finish(self, exports: tuple[object, ...]) -> bytes:
        """Exports are written as references to the memo, so the bytes also tell if an equal has replaced one."""
        if exports or self._borrowed:
            self._is_foreign = None
            self.dump(exports)
        return b"".join(self._sink.pieces)

    def reducer_override(self, obj: Any) -> Any:
        if (name := main_name(obj)) and self._is_named(name):
            return name
        if self._is_foreign and has_identity(obj, is_constant=id(obj) in self._own):
            if self._is_foreign(obj):
                # A stand-in, as the object may well be one that cannot be pickled.
                self.foreign[id(obj)] = obj
                return int, ()
            self._own[id(obj)] = obj
        return self._reduce(obj)

    def _write_borrowed(self, borrowed: Mapping[int, Borrowed]) -> None:
        """Gives each object the memo's entry of a reference to it, so that the pickler writes it as that entry."""
        references = [Later(borrow, one.definition_id, one.position) for one in borrowed.values()]
        self.dump(references)
        memo = self.memo.copy()
        for reference, one in zip(references, borrowed.values(), strict=True):
            memo[id(one.obj)] = memo.pop(id(reference))[0], one.obj
        self.memo = memo
        self._cells.update(key for key, one in borrowed.items() if type(one.obj) is CellType)

    def _is_named(self, name: str) -> bool:
        if name in self._inlined:
            self.met[name] = None
            return False
        return super()._is_named(name)

    def _reduce_by_identity(self, obj: Any) -> Any:
        return None

    def _reduce_instance(self, obj: Any) -> Any:
        return reduce_instance(obj) or super()._reduce_instance(obj)

    def _constant(self, value: object) -> object:
        if self._is_foreign and has_identity(value, is_constant=True) and not main_name(value):
            self._own[id(value)] = value
        return canonical(value)


def has_identity(obj: Any, is_constant: bool = False) -> bool:
    """An object that hashes by value, such as a date or a dtype, has none, unless code may compare it by `is`."""
    kind: Any = type(obj)
    if issubclass(kind, _WITHOUT_IDENTITY):
        return False
    if issubclass(kind, type):
        return classes.goes_by_value(obj)
    if kind is FunctionType:
        return not modules.is_importable(obj)
    if kind is tuple or kind is frozenset:
        return is_constant and bool(obj)
    # A tensor defines equality by its elements, and so has to spell out that it hashes by `id`.
    is_hashed_by_id = kind.__hash__ is object.__hash__ or "id" in getattr(
        getattr(kind.__hash__, "__code__", None), "co_names", ()
    )
    return is_constant or kind.__hash__ is None or is_hashed_by_id or kind.__module__ == "__main__"


@dataclass(eq=False)
class Loaded:
    """A definition, in a worker."""

    id: int
    # Its value is the first.
    exports: tuple[Any, ...] = ()
    # Keeps those that it borrows from, since others may borrow the same objects later.
    lenders: tuple["Loaded", ...] = ()
    # For `kept_state`: the id of its object's first definition, and its entries as they arrived.
    first_id: int = 0
    summaries: dict[Any, object] | None = None


_loading = threading.local()


def load_definition(definition_id: int, loaded: Mapping[int, Loaded], blob: bytes) -> Loaded:
    stream, lenders = io.BytesIO(blob), dict[int, Loaded]()
    unpickler, parts = pickle.Unpickler(stream), []
    _loading.lend = lambda lender_id: lenders.setdefault(lender_id, loaded[lender_id])
    try:
        while stream.tell() < len(blob):
            parts.append(unpickler.load())
    finally:
        _loading.lend = None
    value, exports = parts[-2:] if len(parts) > 1 else (parts[0], ())
    return Loaded(definition_id, (value, *exports), tuple(lenders.values()))


def borrow(definition_id: int, position: int) -> object:
    """Pickles name this, and stored actors keep it."""
    return _loading.lend(definition_id).exports[position]
