"""Imports the modules that a client has sent as source, in place of whatever the node has under their names."""

import importlib
import importlib.util
import linecache
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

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
        watcher.sources = watcher.sources | dict(sources)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        outdated = [sys.modules[name] for name in changed if name in sys.modules]
        for module in outdated:
            importlib.reload(module)
        return bool(outdated)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        source = self._sources.get(name)
        if source is None:
            has_sent_children = any(sent.startswith(f"{name}.") for sent in self._sources)
            return ModuleSpec(name, None, is_package=True) if has_sent_children and _is_missing(name, path) else None
        loader = None if source.text is None else _Loader(name, source.file, source.text)
        folders = None if source.folders is None else list(source.folders)
        return importlib.util.spec_from_file_location(
            name, source.file, loader=loader, submodule_search_locations=folders
        )


def _is_missing(name: str, path: Sequence[str] | None) -> bool:
    return not any(finder.find_spec(name, path) for finder in sys.meta_path if not isinstance(finder, SourceFinder))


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
