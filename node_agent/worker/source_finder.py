"""Imports the modules that a client has sent as source, in place of whatever the node has under their names."""

import importlib
import importlib.util
import linecache
import logging
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

from lease_core.calls.context import context, running
from lease_core.calls.module_watcher import watcher
from lease_core.calls.wire import Source


class SourceFinder:
    def __init__(self) -> None:
        self._sources: dict[str, Source] = {}

    def update(self, sources: Mapping[str, Source]) -> bool:
        """Says whether it had to reload a module. That happens only to a worker that cannot be replaced."""
        changed = [name for name, source in sources.items() if self._sources.get(name) != source]
        if not changed:
            return False
        self._sources.update(sources)
        # For nested work.
        watcher.sources = watcher.sources | {name: one for name, one in sources.items() if not one.is_on_node}
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        outdated = [sys.modules[name] for name in changed if name in sys.modules and not sources[name].is_on_node]
        for module in outdated:
            importlib.reload(module)
        return bool(outdated)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        source = self._sources.get(name)
        if source is None:
            below = (one for sent, one in self._sources.items() if sent.startswith(f"{name}."))
            is_needed = any(not one.is_on_node for one in below) and _on_node(name, path) is None
            return ModuleSpec(name, None, is_package=True) if is_needed else None
        if source.is_on_node:
            return _checked(_on_node(name, path), source)
        loader = None if source.text is None else _Loader(name, source.file, source.text)
        folders = None if source.folders is None else list(source.folders)
        return importlib.util.spec_from_file_location(
            name, source.file, loader=loader, submodule_search_locations=folders
        )


def _on_node(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    others = (finder for finder in sys.meta_path if not isinstance(finder, SourceFinder) and finder is not watcher)
    return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)


def _checked(spec: ModuleSpec | None, source: Source) -> ModuleSpec | None:
    """The node's file may be an older copy, or have been edited since the client imported it."""
    loader = spec and spec.loader
    if (
        spec
        and type(loader) is SourceFileLoader
        and source.text is not None
        and loader.get_data(loader.path) != source.text
    ):
        node = context().node if running.make_context else "this node"
        logging.getLogger("leaselet").warning("leaselet: %s differs on %s; the client's is used", loader.path, node)
        spec.loader = _Loader(spec.name, loader.path, source.text)
    return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, text: bytes) -> None:
        super().__init__(name, path)
        self._text = text

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._text)

    def get_code(self, fullname: str) -> CodeType:
        # So that tracebacks and `inspect` show this text, and not the node's file.
        linecache.cache[self.path] = len(self._text), None, self.get_source(fullname).splitlines(True), self.path
        return compile(self._text, self.path, "exec", dont_inherit=True)
