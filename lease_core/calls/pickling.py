"""Pickles values so that `__main__` means the same in a client and in its workers.

Left to itself, cloudpickle gives each pickle of a function a private copy of its globals, so a global
that an initializer sets is not seen by the next call. Here the functions and classes of `__main__`
are pickled by name, as in a forked process, and their definitions and globals travel separately.
"""

import contextlib
import dis
import functools
import pickle
import sys
import threading
from collections.abc import Callable, Container, Iterator
from enum import EnumType
from itertools import groupby
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from lease_core import limits
from lease_core.blobs.content import Content, of_pickle
from lease_core.blobs.mapped import Later, assemble
from lease_core.calls import reducers
from lease_core.calls.reducers import CachedFunction
from lease_core.calls.wire import PROTOCOL
from lease_core.errors import LimitExceeded
from lease_core.quantities import format_size

# What pickle leaves on a class once it has pickled an instance. It must not count as a change.
PICKLE_CACHE = "__slotnames__"
_NAMED = (FunctionType, type, CachedFunction)
_SCALARS = frozenset({type(None), bool, int, float})
_SHORT = 64 * limits.KIB


def main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def main_name(obj: object) -> str:
    """The name under which `__main__` defines a function or class; empty if it does not."""
    if isinstance(obj, _NAMED) and getattr(obj, "__module__", None) == "__main__":
        name: str = getattr(obj, "__qualname__", "")
        if main_globals().get(name) is obj:
            return name
    return ""


def is_plain(value: object) -> bool:
    """Whether the standard pickler will do, which is several times faster to set up."""
    kind = type(value)
    return kind in _SCALARS or ((kind is str or kind is bytes) and len(value) < _SHORT)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname.endswith(("_GLOBAL", "LOAD_NAME"))]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += global_names(constant)
    return tuple(dict.fromkeys(names))


class _Sink:
    """Stops at the limit, before anything too large has been copied."""

    def __init__(self, what: str) -> None:
        self.pieces: list[Any] = []
        self.size_bytes = 0
        self.is_for_blobs = False
        self.apart_from_bytes = _SHORT
        self.buffers: list[memoryview] = []
        self._what = what

    def write(self, piece: Any) -> None:
        self.size_bytes += memoryview(piece).nbytes
        if self.size_bytes > limits.MAX_PAYLOAD_BYTES and not self.is_for_blobs:
            limit = format_size(limits.MAX_PAYLOAD_BYTES)
            raise LimitExceeded(f"pickled, {self._what} would be over the limit of {limit}; pass it by `put` instead")
        self.pieces.append(piece.raw() if isinstance(piece, pickle.PickleBuffer) else piece)

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if not self.is_for_blobs or memoryview(buffer).nbytes < self.apart_from_bytes:
            return True
        self.buffers.append(buffer.raw())
        return False


_noted = threading.local()


@contextlib.contextmanager
def noting_references() -> Iterator[list[Any]]:
    """Collects the references to blobs that this thread pickles meanwhile, for them to be kept alive."""
    outer, _noted.references = getattr(_noted, "references", None), []
    try:
        yield _noted.references
    finally:
        _noted.references = outer


def note_reference(reference: object) -> None:
    if (references := getattr(_noted, "references", None)) is not None:
        references.append(reference)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles exceptions whole, and by name what `_is_named` accepts of `__main__`."""

    def __init__(self, what: str) -> None:
        self._sink = _Sink(what)
        super().__init__(self._sink, PROTOCOL, self._sink.is_in_band)

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return b"".join(self._sink.pieces)

    def content(self, value: object) -> Content:
        """As one blob, of any size. It shares the value's memory."""
        self._sink.is_for_blobs = True
        self.dump(value)
        return of_pickle(self._sink.pieces, self._sink.buffers)

    def dumps_apart(self, value: object, keep: Callable[[Content], str]) -> bytes:
        """Each large part becomes a blob of its own, so that calls which share an array send it once."""
        sink = self._sink
        sink.is_for_blobs, sink.apart_from_bytes = True, limits.BLOB_FROM_BYTES
        self.dump(value)
        if sink.size_bytes < limits.BLOB_FROM_BYTES and not sink.buffers:
            return b"".join(sink.pieces)
        stream: list[bytes | str] = []
        for is_large, run in groupby(sink.pieces, key=lambda piece: len(piece) >= limits.BLOB_FROM_BYTES):
            for pieces in [[piece] for piece in run] if is_large else [list(run)]:
                stream.append(keep(Content(pieces)) if sum(map(len, pieces)) >= _SHORT else b"".join(pieces))
        return pickle.dumps(Later(assemble, stream, [keep(Content([buffer])) for buffer in sink.buffers]), PROTOCOL)

    def _is_named(self, name: str) -> bool:
        raise NotImplementedError

    def reducer_override(self, obj: Any) -> Any:
        if (name := main_name(obj)) and self._is_named(name):
            return name
        if (special := reducers.reduce(obj)) is not None:
            return special
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and isinstance(reduced, tuple) and len(reduced) > 2:
            _, arguments, (attributes, _), *_ = reduced
            attributes.pop(PICKLE_CACHE, None)
            if attributes.get("__slots__") and not isinstance(obj, EnumType):
                # cloudpickle sets them too late to count, and instances of its copy would not load into the original.
                arguments[3]["__slots__"] = attributes["__slots__"]
        return reduced


class ResultPickler(_Pickler):
    def __init__(self, what: str, known_to_client: Container[str]) -> None:
        super().__init__(what)
        self._known_to_client = known_to_client

    def _is_named(self, name: str) -> bool:
        return name in self._known_to_client


class CallPickler(_Pickler):
    """Notes which globals of `__main__` the pickle depends on, for them to be sent too."""

    def __init__(self, what: str, by_value: Container[str] = ()) -> None:
        super().__init__(what)
        self._by_value = by_value
        # Those that must exist to unpickle it, and those that its code uses when it runs.
        self.needs: dict[str, None] = {}
        self.reads: dict[str, None] = {}

    def _is_named(self, name: str) -> bool:
        if name in self._by_value:
            return False
        self.needs[name] = None
        return True

    def reducer_override(self, obj: Any) -> Any:
        if obj is sys.modules["__main__"]:
            return _main_module, ()
        reduced = super().reducer_override(obj)
        if type(obj) is FunctionType and isinstance(reduced, tuple) and obj.__globals__ is main_globals():
            make, (code, _, *rest), (attributes, slots), *tail = reduced
            self.reads.update(dict.fromkeys(global_names(code)))
            return make, (code, _SharedGlobals(), *rest), (attributes, {**slots, "__globals__": {}}), *tail
        return reduced


class _SharedGlobals:
    def __reduce__(self) -> tuple[Callable[[], object], tuple[()]]:
        return main_globals, ()


def _main_module() -> object:
    return sys.modules["__main__"]
