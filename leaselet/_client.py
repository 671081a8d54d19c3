"""A connection to a cluster."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Self, Unpack

from lease_core import limits
from lease_core.leases import LeaseKind
from lease_core.quantities import parse_duration
from leaselet import _home
from leaselet._control import Control
from leaselet._executor import Executor, executor_on
from leaselet._lease import Lease, LeaseOwner
from leaselet._options import ExecutorOptions, LeaseOptions, check_options
from leaselet._records import DrainRecord, LeaseRecord, NodeRecord
from leaselet._session import Session


def connect(address: str | Sequence[str] | None = None, token: str | None = None) -> "Client":
    """Connects to the head, or any agent, at `address`. Standby heads go in a list, or with commas.

    What is not given comes from LEASELET_ADDRESS and LEASELET_TOKEN, or else from the cluster that
    `leaselet up` started. In a worker, it is the worker's own cluster.
    """
    return Client(address, token)


class Client:
    """Safe to share between threads. Once connected, its work waits out a failure rather than fails."""

    def __init__(self, address: str | Sequence[str] | None = None, token: str | None = None) -> None:
        address, token = _home.find_cluster(address, token)
        self.address: str = address
        self._session = Session(address, token)
        # Long enough for a standby to take over.
        patience_s = limits.HEAD_TERM_S + limits.CONNECT_TIMEOUT_S
        # A drain of the agent that was dialled works even with the head down.
        self._control = Control([*self._session.router.heads, *address.split(",")], self._session.security, patience_s)
        weakref.finalize(self, self._session.close_soon).atexit = False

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
        """An `Executor` on this connection. Without `max_workers`, it uses as much as it has work for."""
        self._check_open()
        return executor_on(self._session, self, max_workers, initializer, initargs, max_tasks_per_child, options)

    def request_lease(self, **options: Unpack[LeaseOptions]) -> Future[Lease]:
        """Asks for a raw lease. Cancelling the future withdraws the request."""
        checked = check_options(options, LeaseKind.RAW)
        self._check_open()
        return LeaseOwner(self._session, self, checked).future

    def lease(self, timeout: float | str | None = None, **options: Unpack[LeaseOptions]) -> Lease:
        """Waits for a raw lease. At the timeout, it withdraws the request and raises `TimeoutError`."""
        timeout_s = None if timeout is None else parse_duration("timeout", timeout)
        future = self.request_lease(**options)
        try:
            return future.result(timeout_s)
        except TimeoutError:
            if future.cancel():
                raise TimeoutError(f"no lease was granted within {timeout_s:g} s") from None
            return future.result()
        except KeyboardInterrupt:
            if not future.cancel() and future.exception() is None:
                future.result().release()
            raise

    def nodes(self) -> list[NodeRecord]:
        """Every node that the cluster has known, by name."""
        return self._control.nodes()

    def leases(self) -> list[LeaseRecord]:
        """All live leases and waiting requests, oldest first."""
        return self._control.leases()

    def why(self, id: str) -> str:
        """Says what a request waits for, or what a lease or a node is doing."""
        return self._control.why(id)

    def drain(
        self,
        node: str,
        *,
        deadline: float | str | None = None,
        reason: str = "maintenance",
        message: str = "",
        wait: bool = True,
    ) -> DrainRecord:
        """Moves all work off a node. What still runs at the deadline is killed, and runs again elsewhere.

        After `maintenance` the node stays drained until it is uncordoned. After `preemption` or `idle`
        its agent exits, and `idle` raises `DrainRefused` if the node has any lease.
        """
        record = self._control.drain(node, deadline, reason, message)
        return deque(self._control.follow([record]), maxlen=1)[0][0] if wait else record

    def cordon(self, node: str) -> NodeRecord:
        """Stops new grants on a node, and leaves what runs there alone."""
        return self._control.cordon(node)

    def uncordon(self, node: str) -> NodeRecord:
        """Undoes a cordon or a drain."""
        return self._control.uncordon(node)

    def close(self) -> None:
        """Gives up every lease now: waiting calls are cancelled, and running ones are killed.

        To let calls finish, shut their executor down first.
        """
        self._session.close()
        self._control.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client {self._session.id} of {self.address}>"

    def _check_open(self) -> None:
        if self._session.closed:
            raise self._session.closed()
