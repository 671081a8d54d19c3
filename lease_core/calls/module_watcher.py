"""Finds the client's modules that must travel as source: those loaded from a path, and those edited and reloaded.

A worker could not import the first by name. Of the second it may have the old code, in memory or on its disk.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from lease_core import limits
from lease_core.calls import modules
from lease_core.calls.modules import Origin
from lease_core.calls.wire import Source

# A little earlier, as a file's times come from a coarser clock.
_STARTED_AT = time.time() - 2


class _Loaded(NamedTuple):
    """What changes when a module is loaded again."""

    module: object = None
    spec: object = None
    # Counts only under IPython's autoreload, which can patch functions in place.
    changed_at: float = 0.0

    @staticmethod
    def of(name: str) -> "_Loaded":
        is_autoreloaded = "IPython.extensions.autoreload" in sys.modules
        return _Loaded(sys.modules.get(name), _contents(name).get("__spec__"), is_autoreloaded and _changed_at(name))

    def is_same(self, other: "_Loaded") -> bool:
        was_patched = bool(self.changed_at) and self.changed_at != other.changed_at
        return self.module is other.module and self.spec is other.spec and not was_patched


class ModuleWatcher:
    """One for the process. It is on `sys.meta_path` only to hear of reloads, and finds nothing there."""

    def __init__(self) -> None:
        # Replaced, never changed in place.
        self.sources: dict[str, Source] = {}
        # The rest of the user's own modules, as they were when first seen.
        self.snapshots: dict[str, Source] = {}
        # How often code that a worker may have imported has been replaced.
        self.reloads = 0
        # Rises whenever a module may have been added or replaced.
        self.version = 0
        self._lock = threading.RLock()
        self._seen: set[str] = set()
        # The user's own modules, and any other that has been reloaded.
        self._watched: dict[str, _Loaded] = {}
        # A notebook's cells so far. IPython's autoreload acts between them.
        self._cells: Sequence[str] = ()
        self._module_count = self._cell_count = 0
        self._snapshot_room_bytes = limits.MAX_SNAPSHOT_BYTES

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if target is not None:
            self._watched.setdefault(name, _Loaded())
        if name in self._watched:
            self._module_count = 0

    def refresh(self) -> None:
        """Cheap enough for every call."""
        if len(sys.modules) != self._module_count or len(self._cells) != self._cell_count:
            with self._lock:
                self._cells = modules.main_globals().get("_ih", ())
                counts = len(sys.modules), len(self._cells)
                self._add_new_modules()
                self._check(self._watched)
                self._on_change()
                self._module_count, self._cell_count = counts

    def check_sources(self) -> None:
        """A module can be loaded from its path again, and no import tells of that."""
        if self.sources:
            with self._lock:
                self._check(self.sources)

    def _add_new_modules(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        # Sorted, so that parents come first: a module in a package that travels has to travel too.
        for name in sorted(set(modules.loaded()) - self._seen):
            self._seen.add(name)
            origin, names = modules.origin(name), _contents(name)
            has_no_files = bool(names) and not names.get("__file__") and not names.get("__path__")
            if origin is Origin.OWN:
                self._watched.setdefault(name, _Loaded.of(name))
                if name not in self.sources and not self._is_found_by_name(name):
                    self._read(name)
                elif name not in self.sources:
                    self._take_snapshot(name)
            elif origin is Origin.INSTALLED and has_no_files and "." not in name and self._find(name) is None:
                modules.sourceless.add(name)

    def _check(self, names: Iterable[str]) -> None:
        for name in list(names):
            now = _Loaded.of(name)
            old, self._watched[name] = self._watched.get(name, now), now
            if old.is_same(now):
                continue
            modules.sourceless.discard(name)
            self.snapshots.pop(name, None)
            if now.module is None:
                self.sources = {kept: source for kept, source in self.sources.items() if kept != name}
            elif _changed_at(name) > _STARTED_AT or not self._is_found_by_name(name):
                self.reloads += self._read(name)
            self._on_change()

    def _on_change(self) -> None:
        self.version += 1
        modules.attributes.expire()

    def _read(self, name: str) -> bool:
        """Says whether its source is new."""
        names, old = _contents(name), self.sources.get(name)
        file = os.path.abspath(names.get("__file__") or "")
        folders = tuple(names["__path__"]) if "__path__" in names else None
        try:
            with open(file, "rb") as stream:
                source = Source(file, None if file.endswith((".so", ".pyc")) else stream.read(), folders)
        except OSError:
            modules.sourceless.add(name)
            return False
        self.sources = self.sources | {name: source}
        return source != old

    def _take_snapshot(self, name: str) -> None:
        file = _contents(name)["__file__"]
        with contextlib.suppress(OSError):
            if file.endswith(".py") and os.path.getsize(file) <= self._snapshot_room_bytes:
                with open(file, "rb") as stream:
                    self.snapshots[name] = Source(file, text := stream.read(), None, is_on_node=True)
                self._snapshot_room_bytes -= len(text)

    def _is_found_by_name(self, name: str) -> bool:
        parent = name.rpartition(".")[0]
        if parent and (parent in self.sources or parent not in sys.modules or not self._is_found_by_name(parent)):
            return False
        spec, file = self._find(name), _contents(name).get("__file__")
        return spec is not None and (not file or os.path.realpath(spec.origin or "") == os.path.realpath(file))

    def _find(self, name: str) -> ModuleSpec | None:
        parent = name.rpartition(".")[0]
        path = _contents(parent).get("__path__", []) if parent else None
        for finder in [finder for finder in sys.meta_path if finder is not self]:
            # Some other library's finder may not expect to be asked again.
            with contextlib.suppress(Exception):
                if spec := finder.find_spec(name, path):
                    return spec
        return None


def _contents(name: str) -> dict[str, Any]:
    return modules.contents(sys.modules.get(name))


def _changed_at(name: str) -> float:
    try:
        return os.stat(_contents(name)["__file__"]).st_ctime
    except (KeyError, TypeError, OSError):
        return 0.0


watcher = ModuleWatcher()
