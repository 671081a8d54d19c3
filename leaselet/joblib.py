"""Runs joblib's loops, and so scikit-learn's, on a cluster. Importing it registers the backend "leaselet"."""

import operator
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Unpack

try:
    import joblib
    from joblib.parallel import AutoBatchingMixin, ParallelBackendBase, register_parallel_backend
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("leaselet.joblib needs joblib: pip install joblib", name=error.name) from None

from lease_core.leases import LeaseKind
from leaselet._capacity import capacity
from leaselet._client import Client, connect
from leaselet._executor import Executor
from leaselet._options import ExecutorOptions, check_options

__all__ = ["parallel_config"]


def parallel_config(
    client: Client | None = None, *, n_jobs: int = -1, **options: Unpack[ExecutorOptions]
) -> AbstractContextManager[object]:
    """Within it, joblib runs on `client`, or else where `leaselet.connect()` does. The options are an executor's."""
    config: AbstractContextManager[object] = joblib.parallel_config(_Backend(client=client, **options), n_jobs=n_jobs)
    return config


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(
        self, nesting_level: int | None = None, client: Client | None = None, **options: Unpack[ExecutorOptions]
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        self._shape = check_options(options, LeaseKind.EXECUTOR).request.shape
        self._options = options
        self._client = client or connect()
        # By `max_workers`. They outlive each `Parallel`, so that the next finds workers that have done their imports.
        self._executors: dict[int | None, Executor] = {}
        self._max_workers: int | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs cannot be 0; -1 is the whole cluster")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        # With 1, joblib would run everything in this process.
        return max(2, capacity(self._client._session, self._shape) + 1 + (n_jobs or -1))

    def configure(self, n_jobs: int | None = 1, parallel: object = None, **_: object) -> int:
        self.parallel, count = parallel, self.effective_n_jobs(n_jobs)
        self._max_workers = None if n_jobs in (-1, None) else count
        return count

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], object] | None = None) -> Future[Any]:
        if (executor := self._executors.get(self._max_workers)) is None:
            executor = self._executors[self._max_workers] = self._client.executor(self._max_workers, **self._options)
        # As an argument, so that its large arrays go to each node once.
        future = executor.submit(operator.call, func)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if executor := self._executors.pop(self._max_workers, None):
            executor._core.interrupt(wait=False)


register_parallel_backend("leaselet", _Backend)
