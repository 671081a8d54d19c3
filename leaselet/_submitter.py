"""Turns a function and its arguments into a call, in the submitting thread."""

import os
import site
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from lease_core.calls.catalog import Catalog
from lease_core.calls.outcomes import unpack_exception
from lease_core.calls.wire import Bundle, Setup
from lease_core.errors import WorkerLost
from leaselet._session import Session
from leaselet.dispatch.calls import Call, Cost
from leaselet.dispatch.pool import Pool
from leaselet.dispatch.raw import RawLease

_MAX_COSTS = 1024

Initializer = tuple[Callable[..., object], tuple[Any, ...]]


class Submitter:
    def __init__(
        self, session: Session, holder: Pool | RawLease, cwd: str | None, initializer: Initializer | None
    ) -> None:
        self._session = session
        self._holder = holder
        self._pending = holder.feeder.pending
        self._cwd = cwd
        self._initializer = initializer
        self._catalog = Catalog()
        self._costs: dict[object, Cost] = {}
        self._setup_lock = threading.RLock()
        self._is_set_up = False

    def prepare(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | Future[Any]:
        """A call to `enqueue`; or, if it cannot be pickled, a future that has failed with the cause."""
        try:
            bundle, cost = self.describe(function)
        except Exception as error:
            return failed(error)
        return self.prepare_described(bundle, cost, args, kwargs)

    def describe(self, function: Callable[..., Any]) -> tuple[Bundle, Cost]:
        if not self._is_set_up:
            self._set_up()
        key = getattr(function, "__code__", None) or _cost_key(function)
        cost = self._costs.get(key)
        if cost is None:
            if len(self._costs) > _MAX_COSTS:
                self._costs.clear()
            cost = self._costs[key] = Cost()
        return self._catalog.bundle(function), cost

    def prepare_described(
        self, bundle: Bundle, cost: Cost, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | Future[Any]:
        try:
            bundle, arguments = self._catalog.pack(bundle, args, kwargs)
        except Exception as error:
            return failed(error)
        return Call(Future(), bundle, arguments, cost)

    def enqueue(self, call: Call | Future[Any]) -> Future[Any]:
        if isinstance(call, Future):
            return call
        self._pending.append(call)
        self._session.wake(self._holder)
        return call.future

    def _set_up(self) -> None:
        """At the first call and not before, which is when a process pool would fork."""
        with self._setup_lock:
            if self._is_set_up:
                return
            feeder, packed = self._holder.feeder, None
            if self._initializer:
                function, args = self._initializer
                feeder.initializer, arguments = self._catalog.pack(self._catalog.bundle(function), args, {})
                packed = feeder.initializer.id, arguments
            feeder.setup = Setup(_own_paths(), self._cwd or _current_directory(), self._cwd is not None, packed)
            self._is_set_up = True


def failed(error: BaseException) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def setup_error(packed: bytes) -> BaseException:
    cause = unpack_exception(packed)
    error = WorkerLost(f"a worker's initializer or cwd failed, so no call can run: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def _cost_key(function: object) -> object:
    if isinstance(function, partial):
        return tuple(_cost_key(part) for part in (function.func, *function.args[:1]) if callable(part))
    return getattr(function, "__code__", None) or getattr(function, "__qualname__", None) or type(function).__qualname__


def _own_paths() -> tuple[str, ...]:
    """What the script has on `sys.path` beyond its interpreter's own, such as its own folder."""
    standard = os.path.dirname(os.__file__)
    installed = {*site.getsitepackages(), site.getusersitepackages(), standard, os.path.join(standard, "lib-dynload")}
    paths = [entry or _current_directory() for entry in sys.path if isinstance(entry, str) and entry not in installed]
    return tuple(os.path.abspath(path) for path in paths if path)


def _current_directory() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""
