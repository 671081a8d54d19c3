"""A worker's copy of its client's functions, and of the globals of the client's `__main__`."""

import builtins
import os
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lease_core.blobs.mapped import open_blob
from lease_core.calls.context import running
from lease_core.calls.outcomes import with_note
from lease_core.calls.wire import ABSENT, News, Setup, WireBundle


class Namespace:
    def __init__(self) -> None:
        # Kept, since this very code may be running in it.
        self._own_main = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")
        self._globals = vars(sys.modules["__main__"])
        self._globals["__builtins__"] = builtins
        # Which definition each global last got from the client.
        self.applied: dict[str, int] = {}
        self.setup: Setup | None = None
        self._blobs: dict[int, bytes] = {}
        self._bundles: dict[int, WireBundle] = {}
        self._functions: dict[int, Callable[..., Any]] = {}
        self._is_set_up = False
        self._last: tuple[int, Callable[..., Any] | None] = ABSENT, None

    def learn(self, news: News) -> None:
        """Unpickles nothing of the user's yet: a failure must belong to a call."""
        forget, blobs, bundles, setup = news
        if forget:
            self._blobs, self._bundles, self._functions = {}, {}, {}
        self._blobs.update(blobs)
        self._bundles.update(bundles)
        if setup and not self._is_set_up:
            self.setup = setup

    def set_up(self, setup: Setup) -> None:
        cwd = setup.cwd
        if setup.workdir:
            # Only now, as the template is kept small.
            from lease_core.blobs.archive import unpack

            with open_blob(setup.workdir) as archive:
                unpack(archive, cwd := os.path.join(running.scratch, "workdir"))
        paths = (os.path.normpath(os.path.join(cwd, entry)) for entry in setup.sys_path)
        sys.path[:0] = [entry for entry in paths if entry not in sys.path and os.path.exists(entry)]
        try:
            os.chdir(cwd)
        except OSError as error:
            if setup.needs_cwd:
                raise with_note(error, "Raised while going to the executor's cwd.") from None
        if setup.initializer:
            bundle_id, arguments = setup.initializer
            function = self.function(bundle_id)
            args, kwargs = load(arguments, "the initializer's arguments")
            function(*args, **kwargs)
        self.setup, self._is_set_up = None, True

    def function(self, bundle_id: int) -> Callable[..., Any]:
        """The bundle's function, with the globals as they were when its call was submitted."""
        last_id, function = self._last
        if bundle_id == last_id and function is not None:
            return function
        function_id, definitions, copied = self._bundles[bundle_id]
        self._last = ABSENT, None
        for definition_id, name in definitions:
            if self.applied.get(name) != definition_id:
                self._apply(definition_id, name)
        function = self._functions.get(function_id) or load(self._blobs[function_id], "the function")
        if not copied:
            self._last = bundle_id, function
            # One that uses `__main__` may be only a name, whose definition changes under it.
            if not definitions:
                self._functions[function_id] = function
        return function

    def _apply(self, definition_id: int, name: str) -> None:
        # A global is set only when the client's value changes, so what an initializer or an earlier
        # call has put there stays, as it does in a forked worker.
        is_own = name not in self.applied and name in self._globals and not name.startswith("__")
        if definition_id == ABSENT:
            if not is_own:
                self._globals.pop(name, None)
        elif not is_own:
            self._globals[name] = load(self._blobs[definition_id], f"the global {name!r}")
        self.applied[name] = definition_id


def load(blob: bytes, what: str) -> Any:
    try:
        return pickle.loads(blob)
    except Exception as error:
        with_note(error, f"Raised while unpickling {what} in the worker.")
        raise
