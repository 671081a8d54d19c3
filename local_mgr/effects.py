"""What the local manager asks of the agent, and what it tells the node about its leases."""

from dataclasses import dataclass

from lease_core.effects import Effect, Link
from lease_core.labels import Pairs
from lease_core.leases import EndCause, Instant, LeaseRequest
from local_mgr.lease import Lease


@dataclass(frozen=True, slots=True)
class FetchInputs(Effect):
    """Answered by `on_inputs_fetched`."""

    lease_id: str
    inputs: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class CancelFetch(Effect):
    lease_id: str


@dataclass(frozen=True, slots=True)
class StartWorker(Effect):
    """Answered by `on_worker_started` or `on_worker_exited`."""

    worker: str


@dataclass(frozen=True, slots=True)
class StopWorker(Effect):
    """Answered by `on_worker_exited`, once the worker's whole process tree is gone."""

    worker: str


@dataclass(frozen=True, slots=True)
class AttachWorker(Effect):
    """From now on, the lease's calls on this link go to this worker."""

    worker: str
    request: LeaseRequest
    link: Link
    gpu_ids: tuple[str, ...]
    env: Pairs


@dataclass(frozen=True, slots=True)
class WarnWorker(Effect):
    """Lets the running call see that its lease is revoked."""

    worker: str
    kill_at: Instant | None
    is_revoked: bool = True


@dataclass(frozen=True, slots=True)
class HaltCalls(Effect):
    """No further call may start. Answered by `on_calls_halted`, and again once the worker is idle."""

    worker: str


@dataclass(frozen=True, slots=True)
class KillCommand(Effect):
    """Answered by `on_command_exited`."""

    lease_id: str


@dataclass(frozen=True, slots=True)
class LeaseGranted(Effect):
    lease: Lease


@dataclass(frozen=True, slots=True)
class LeaseBounced(Effect):
    """Its room was taken while it fetched its inputs, so it needs placing again."""

    lease: Lease


@dataclass(frozen=True, slots=True)
class LeaseEnded(Effect):
    lease: Lease
    cause: EndCause
    detail: str = ""
    last_started: int = 0
