"""An executor's record of the functions and globals that it has pickled.

A call is pickled as things stand when it is submitted. What has not changed since the last call keeps
its id, and a worker is sent each id once.
"""

import builtins
import itertools
import pickle
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from lease_core import limits
from lease_core.blobs.content import Content
from lease_core.calls.fingerprint import Fingerprint, fingerprint, is_importable, is_same
from lease_core.calls.outcomes import with_note
from lease_core.calls.pickling import CallPickler, is_plain, main_globals, main_name
from lease_core.calls.wire import ABSENT, PROTOCOL, Bundle, Definition

_MAX_REMEMBERED = 1024
_MAX_REMEMBERED_BYTES = 64 * limits.MIB
_BUILTINS = vars(builtins)


@dataclass(slots=True)
class _Piece:
    definition: Definition
    needs: tuple[str, ...]
    reads: tuple[str, ...]
    fingerprint: Fingerprint | None


class Catalog:
    def __init__(self) -> None:
        # Reentrant, as a `__reduce__` or a finaliser may submit.
        self._lock = threading.RLock()
        self._ids = itertools.count(ABSENT + 1)
        # Weak, so that nothing of a finished call is kept alive.
        self._importable: WeakKeyDictionary[Callable[..., Any], Bundle] = WeakKeyDictionary()
        self._functions: WeakKeyDictionary[Callable[..., Any], _Piece] = WeakKeyDictionary()
        self._globals: dict[str, _Piece] = {}
        self._by_blob: dict[bytes, Definition] = {}
        self._bundles: dict[tuple[object, ...], Bundle] = {}
        self._remembered_bytes = 0

    def bundle(self, function: Callable[..., Any]) -> Bundle:
        is_function = type(function) is FunctionType or type(function) is BuiltinFunctionType
        if is_function and (bundle := self._importable.get(function)):
            return bundle
        with self._lock:
            piece = self._function_piece(function)
            definitions: dict[str, Definition | None] = {}
            self._gather(piece.needs, definitions, ())
            self._gather(piece.reads, definitions, ())
            is_named = not piece.needs and not piece.reads and is_function and is_importable(function)
            copied = not is_named and type(function) is not FunctionType
            bundle = self._intern(piece.definition, definitions, copied)
            if is_named:
                self._importable[function] = bundle
            return bundle

    def pack(
        self,
        bundle: Bundle,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        keep: Callable[[Content], str] | None = None,
    ) -> tuple[Bundle, bytes]:
        """Pickles arguments, and adds to the bundle what they need of `__main__`. `keep` takes their large parts."""
        if all(map(is_plain, args)) and (not kwargs or all(map(is_plain, kwargs.values()))):
            return bundle, pickle.dumps((args, kwargs), PROTOCOL)
        pickler = CallPickler("the call's arguments")
        blob = _dumps(pickler, (args, kwargs), "the call's arguments", keep)
        if pickler.needs or pickler.reads:
            with self._lock:
                definitions: dict[str, Definition | None] = {d.name: d for d in bundle.globals}
                self._gather([*pickler.needs, *pickler.reads], definitions, ())
                bundle = self._intern(bundle.function, definitions, bundle.copied)
        return bundle, blob

    def _function_piece(self, function: Callable[..., Any]) -> _Piece:
        parts = fingerprint(function) if type(function) is FunctionType else None
        if parts is not None and (piece := self._functions.get(function)) and is_same(piece.fingerprint, parts):
            return piece
        pickler = CallPickler("the function")
        blob = _dumps(pickler, function, "the function")
        definition = self._by_blob.get(blob)
        if definition is None:
            self._make_room(len(blob))
            definition = self._by_blob[blob] = Definition(next(self._ids), "", blob)
        piece = _Piece(definition, tuple(pickler.needs), tuple(pickler.reads), parts)
        if parts is not None:
            self._functions[function] = piece
        return piece

    def _gather(self, names: Iterable[str], found: dict[str, Definition | None], above: tuple[str, ...]) -> None:
        """Adds these globals and all that they use, each after what it needs in order to be unpickled.

        `above` are those that wait for these. Needing one of them would be a cycle, so it is inlined.
        """
        values = main_globals()
        for name in names:
            if name in found:
                continue
            if name not in values:
                if name not in _BUILTINS or name in self._globals:
                    found[name] = Definition(ABSENT, name, b"")
                continue
            if name == "__builtins__":
                continue
            piece = self._global_piece(name, values[name], above)
            if piece.needs:
                found[name] = None
                self._gather(piece.needs, found, (*above, name))
                del found[name]
            found[name] = piece.definition
            if piece.reads:
                self._gather(piece.reads, found, above)

    def _global_piece(self, name: str, value: object, above: tuple[str, ...]) -> _Piece:
        old = self._globals.get(name)
        parts = fingerprint(value, defining=main_name(value) == name)
        if parts is not None:
            parts.append(value)
        if old and is_same(old.fingerprint, parts) and not (above and set(above).intersection(old.needs)):
            return old
        what = f"the global {name!r}"
        pickler = CallPickler(what, by_value=(name, *above))
        blob = _dumps(pickler, value, f"{what}, which the call uses")
        if old and old.definition.blob == blob:
            definition = old.definition
        else:
            self._make_room(len(blob))
            definition = Definition(next(self._ids), name, blob)
        piece = self._globals[name] = _Piece(definition, tuple(pickler.needs), tuple(pickler.reads), parts)
        return piece

    def _intern(self, function: Definition, found: dict[str, Definition | None], copied: bool) -> Bundle:
        definitions = tuple(filter(None, found.values()))
        key = (function.id, *[d.id or d.name for d in definitions])
        bundle = self._bundles.get(key)
        if bundle is None:
            self._make_room(0)
            bundle = self._bundles[key] = Bundle(next(self._ids), function, definitions, copied)
        return bundle

    def _make_room(self, size_bytes: int) -> None:
        """Forgetting costs only a second sending."""
        if self._remembered_bytes > _MAX_REMEMBERED_BYTES or len(self._bundles) > _MAX_REMEMBERED:
            self._by_blob.clear()
            self._bundles.clear()
            self._remembered_bytes = 0
        self._remembered_bytes += size_bytes


def _dumps(pickler: CallPickler, value: object, what: str, keep: Callable[[Content], str] | None = None) -> bytes:
    try:
        return pickler.dumps_apart(value, keep) if keep else pickler.dumps(value)
    except Exception as error:
        with_note(error, f"Raised while pickling {what}.")
        raise
