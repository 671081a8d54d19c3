"""The client, for asyncio. What talks to the cluster is awaited; `submit` gives an awaitable future at once."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Generic, ParamSpec, Self, TypeVar, Unpack

from lease_core.quantities import parse_duration
from leaselet import _actor, _client, _elastic, _executor, _job, _lease, _service
from leaselet._calls import mapping
from leaselet._calls.nested_wait import awaitable, blocked
from leaselet._records import ActorRecord, DrainRecord, JobRecord, LeaseRecord, MoveRecord, NodeRecord, QueueRecord
from leaselet._ref import Ref
from leaselet._service import MemberRecord, ServiceRecord
from leaselet._specs.job import Argument, ArrayLike
from leaselet._specs.options import ExecutorOptions, LeaseOptions
from leaselet._specs.service import Source

__all__ = ["ActorHandle", "Client", "ElasticPool", "Executor", "Job", "Lease", "Service", "connect"]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Resource = TypeVar("_Resource", "Client", "Lease")

_POLL_S = 0.05
_JOB_WAIT_S = 10.0


class _Opening(Coroutine[Any, Any, _Resource], Generic[_Resource]):
    """Can be awaited, made a task of, or entered with `async with`."""

    def __init__(self, opening: Coroutine[Any, Any, _Resource]) -> None:
        self._opening: Coroutine[Any, Any, _Resource] = opening

    def __await__(self) -> Generator[Any, None, _Resource]:
        return self._opening.__await__()

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> _Resource:
        self._opened: _Resource = await self._opening
        return self._opened

    async def __aexit__(self, *details: Any) -> None:
        await self._opened.__aexit__(*details)


async def _in_thread(function: Callable[[], _T]) -> _T:
    """Not the loop's own executor, which a few long waits would use up."""
    future: concurrent.futures.Future[_T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="leaselet aio", daemon=True).start()
    return await asyncio.wrap_future(future)


def connect(address: str | Sequence[str] | None = None, token: str | None = None) -> _Opening[Client]:
    """As `leaselet.connect`. Use it with `async with`, or await it."""

    async def opening() -> Client:
        return Client(await _in_thread(lambda: _client.connect(address, token)))

    return _Opening(opening())


class Client:
    """See `leaselet.Client`."""

    def __init__(self, client: _client.Client) -> None:
        self.address: str = client.address
        self._client = client

    def executor(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        **options: Unpack[ExecutorOptions],
    ) -> Executor:
        make = self._client.executor
        return Executor(
            make(max_workers, mp_context, initializer, initargs, max_tasks_per_child=max_tasks_per_child, **options)
        )

    def request_lease(self, **options: Unpack[LeaseOptions]) -> asyncio.Future[Lease]:
        """Cancelling the future withdraws the request."""
        loop = asyncio.get_running_loop()
        requested = self._client.request_lease(**options)
        future: asyncio.Future[Lease] = loop.create_future()

        def hand_over() -> None:
            if requested.cancelled():
                future.cancel()
            elif error := requested.exception():
                if not future.done():
                    future.set_exception(error)
            elif future.done():
                # The grant has crossed with the cancel.
                requested.result()._owner.release()
            else:
                future.set_result(Lease(requested.result()))

        requested.add_done_callback(lambda _: _call_on(loop, hand_over))
        future.add_done_callback(lambda _: requested.cancel())
        return future

    def lease(self, timeout: float | str | None = None, **options: Unpack[LeaseOptions]) -> _Opening[Lease]:
        """Use it with `async with`, or await it."""
        timeout_s = None if timeout is None else parse_duration("timeout", timeout)
        future = self.request_lease(**options)

        async def opening() -> Lease:
            try:
                with blocked():
                    return await asyncio.wait_for(future, timeout_s)
            except BaseException:
                # The task can be cancelled after the grant, and before it has run to take it.
                if future.done() and not future.cancelled() and future.exception() is None:
                    future.result()._lease._owner.release()
                raise

        return _Opening(opening())

    async def put(self, value: object) -> Ref:
        return await _in_thread(lambda: self._client.put(value))

    async def actor(
        self,
        cls: type,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        restarts: int = 0,
        **options: Unpack[LeaseOptions],
    ) -> ActorHandle:
        args = (
            [await value if asyncio.isfuture(value) else value for value in args]
            if isinstance(args, (list, tuple))
            else args
        )
        kwargs = {key: await value if asyncio.isfuture(value) else value for key, value in (kwargs or {}).items()}
        make = partial(self._client.actor, cls, args, kwargs, name=name, restarts=restarts, **options)
        return self._wrap(await _in_thread(make))

    async def get_actor(self, name: str) -> ActorHandle:
        return self._wrap(await _in_thread(lambda: self._client.get_actor(name)))

    async def stop_actor(self, actor: _actor.ActorHandle | str) -> None:
        await _in_thread(lambda: self._client.stop_actor(actor))

    async def actors(self) -> list[ActorRecord]:
        return await _in_thread(self._client.actors)

    def _wrap(self, handle: _actor.ActorHandle) -> ActorHandle:
        return ActorHandle(*handle._leaselet, self._client._session)

    async def submit_job(
        self,
        command: Sequence[Argument],
        *,
        name: str | None = None,
        nodes: int | None = None,
        ranks: int | None = None,
        min_ranks: int | None = None,
        layout: str = "pack",
        array: ArrayLike | None = None,
        after: Job | str | Iterable[Job | str] = (),
        signal: str | int = "TERM",
        **options: Unpack[LeaseOptions],
    ) -> Job:
        earlier = [
            job.id if isinstance(job, Job) else job for job in ([after] if isinstance(after, (Job, str)) else after)
        ]
        submit = partial(self._client.submit_job, command, name=name, nodes=nodes, ranks=ranks, min_ranks=min_ranks)
        return Job(
            await _in_thread(partial(submit, layout=layout, array=array, after=earlier, signal=signal, **options))
        )

    async def job(self, id: str) -> Job:
        return Job(await _in_thread(lambda: self._client.job(id)))

    async def jobs(self) -> list[JobRecord]:
        return await _in_thread(self._client.jobs)

    async def apply(self, spec: Source) -> Service:
        return Service(await _in_thread(lambda: self._client.apply(spec)))

    async def service(self, name: str) -> Service:
        return Service(await _in_thread(lambda: self._client.service(name)))

    async def services(self) -> list[ServiceRecord]:
        return await _in_thread(self._client.services)

    def elastic_pool(
        self,
        cls: type,
        args: Iterable[Any] = (),
        *,
        estimate: float,
        min_members: int = 0,
        max_members: int | None = None,
        hold_time: float | str = 5,
        **options: Unpack[LeaseOptions],
    ) -> ElasticPool:
        sizes = partial(self._client.elastic_pool, min_members=min_members, max_members=max_members)
        return ElasticPool(sizes(cls, args, estimate=estimate, hold_time=hold_time, **options))

    async def set_queue(
        self,
        name: str,
        *,
        weight: float = 1,
        guarantee: Mapping[str, float | str] | None = None,
        cap: Mapping[str, float | str] | None = None,
    ) -> QueueRecord:
        return await _in_thread(lambda: self._client.set_queue(name, weight=weight, guarantee=guarantee, cap=cap))

    async def delete_queue(self, name: str) -> None:
        await _in_thread(lambda: self._client.delete_queue(name))

    async def queues(self) -> list[QueueRecord]:
        return await _in_thread(self._client.queues)

    async def preview_drain(self, *nodes: str) -> list[MoveRecord]:
        return await _in_thread(lambda: self._client.preview_drain(*nodes))

    async def nodes(self) -> list[NodeRecord]:
        return await _in_thread(self._client.nodes)

    async def leases(self) -> list[LeaseRecord]:
        return await _in_thread(self._client.leases)

    async def why(self, id: str | _actor.ActorHandle) -> str:
        return await _in_thread(lambda: self._client.why(id))

    async def drain(
        self,
        node: str,
        *,
        deadline: float | str | None = None,
        reason: str = "maintenance",
        message: str = "",
        wait: bool = True,
    ) -> DrainRecord:
        return await _in_thread(
            lambda: self._client.drain(node, deadline=deadline, reason=reason, message=message, wait=wait)
        )

    async def cordon(self, node: str) -> NodeRecord:
        return await _in_thread(lambda: self._client.cordon(node))

    async def uncordon(self, node: str) -> NodeRecord:
        return await _in_thread(lambda: self._client.uncordon(node))

    async def close(self) -> None:
        await _in_thread(self._client.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Executor:
    """See `leaselet.Executor`."""

    def __init__(self, executor: _executor.Executor) -> None:
        self._executor = executor

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> asyncio.Future[_T]:
        return _awaitable(self._executor.submit(fn, *args, **kwargs))

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        ordered: bool = True,
        return_exceptions: bool = False,
        progress: bool = False,
    ) -> AsyncIterator[_T]:
        """Use it with `async for`."""
        loop = asyncio.get_running_loop()
        until = None if timeout is None else loop.time() + timeout
        finished: asyncio.Queue[concurrent.futures.Future[Any]] = asyncio.Queue()

        def on_done(future: concurrent.futures.Future[Any]) -> None:
            _call_on(loop, lambda: finished.put_nowait(future))

        async def results(calls: mapping.MapCalls) -> AsyncIterator[_T]:
            try:
                with calls.showing():
                    while calls.open:
                        if ordered:
                            calls.next_in_order().add_done_callback(on_done)
                        async with asyncio.timeout_at(until):
                            with blocked():
                                future = await finished.get()
                        calls.submit_next()
                        count, outcomes = calls.open[future], calls.outcomes(future, return_exceptions)
                        # With no variable, which would keep the last result alive.
                        for _ in range(count):
                            yield next(outcomes)
            finally:
                calls.cancel()

        return results(
            self._executor._map_calls(fn, iterables, chunksize, buffersize, None if ordered else on_done, progress)
        )

    async def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        await _in_thread(lambda: self._executor.shutdown(wait, cancel_futures=cancel_futures))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # Ctrl-C reaches a coroutine as a cancellation.
        is_interrupted = isinstance(error, (asyncio.CancelledError, KeyboardInterrupt))
        await (_in_thread(self._executor._core.interrupt) if is_interrupted else self.shutdown())


class ActorHandle(_actor.ActorHandle):
    """Its methods give awaitable futures. Wherever it is passed, it arrives as a plain `leaselet.ActorHandle`."""

    def _leaselet_submit(self, method: str, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        return _awaitable(super()._leaselet_submit(method, *args, **kwargs))


class Job:
    """See `leaselet.Job`."""

    def __init__(self, job: _job.Job) -> None:
        self.id: str = job.id
        self._job = job

    async def status(self) -> JobRecord:
        return await _in_thread(self._job.status)

    async def wait(self, timeout: float | str | None = None) -> JobRecord:  # noqa: ASYNC109
        # In short waits, so that cancelling the task leaves no thread behind for long.
        async with asyncio.timeout(None if timeout is None else parse_duration("timeout", timeout)):
            while True:
                with contextlib.suppress(TimeoutError):
                    return await _in_thread(lambda: self._job.wait(_JOB_WAIT_S))

    async def logs(self, *, item: int | None = None, rank: int | None = None) -> str:
        return await _in_thread(lambda: self._job.logs(item=item, rank=rank))

    async def cancel(self, *, now: bool = False) -> JobRecord:
        return await _in_thread(lambda: self._job.cancel(now=now))

    async def retry(self) -> JobRecord:
        return await _in_thread(self._job.retry)


class Service:
    """See `leaselet.Service`."""

    def __init__(self, service: _service.Service) -> None:
        self.name: str = service.name
        self._service = service

    async def status(self) -> ServiceRecord:
        return await _in_thread(self._service.status)

    async def members(self) -> list[MemberRecord]:
        return await _in_thread(self._service.members)

    async def endpoints(self, role: str | None = None) -> list[str]:
        return await _in_thread(lambda: self._service.endpoints(role))

    async def watch(self, role: str | None = None) -> AsyncIterator[list[str]]:
        changes = self._service.watch(role)
        while (endpoints := await _in_thread(lambda: next(changes, None))) is not None:
            yield endpoints

    async def wait(self, timeout: float | str | None = None) -> ServiceRecord:  # noqa: ASYNC109
        return await _in_thread(lambda: self._service.wait(timeout))

    async def logs(self, ordinal: int | None = None) -> str:
        return await _in_thread(lambda: self._service.logs(ordinal))

    async def scale(self, replicas: int) -> ServiceRecord:
        return await _in_thread(lambda: self._service.scale(replicas))

    async def undo(self) -> ServiceRecord:
        return await _in_thread(self._service.undo)

    async def delete(self) -> None:
        await _in_thread(self._service.delete)


class ElasticPool:
    """See `leaselet.ElasticPool`."""

    def __init__(self, pool: _elastic.ElasticPool) -> None:
        self.id: str = pool.id
        self.report, self.new_round, self.members = pool.report, pool.new_round, pool.members
        self._pool = pool

    def submit(self, method: str, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        return _awaitable(self._pool.submit(method, *args, **kwargs))

    def broadcast(self, method: str, /, *args: Any, **kwargs: Any) -> asyncio.Future[list[Any]]:
        return _awaitable(self._pool.broadcast(method, *args, **kwargs))

    async def close(self) -> None:
        await _in_thread(self._pool.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class _Notice:
    """A `threading.Event`, seen from a loop."""

    def __init__(self, event: threading.Event) -> None:
        self._event = event

    def is_set(self) -> bool:
        return self._event.is_set()

    async def wait(self) -> bool:
        while not self._event.is_set():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        return True


class Lease:
    """See `leaselet.Lease`. `revoked` has `is_set()`, and a `wait()` to await."""

    def __init__(self, lease: _lease.Lease) -> None:
        self.id: str = lease.id
        self.node: str = lease.node
        self.gpu_ids: tuple[str, ...] = lease.gpu_ids
        self.revoked = _Notice(lease.revoked)
        self._lease = lease

    def seconds_left(self) -> float | None:
        return self._lease.seconds_left()

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> asyncio.Future[_T]:
        return _awaitable(self._lease.submit(fn, *args, **kwargs))

    async def release(self) -> None:
        await _in_thread(self._lease.release)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()


def _awaitable(future: concurrent.futures.Future[_T]) -> asyncio.Future[_T]:
    wrapped: asyncio.Future[_T] = awaitable(future, asyncio.get_running_loop())
    return wrapped


def _call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    # The loop may have closed.
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)
