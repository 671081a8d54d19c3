"""Lease requests, and the states that a lease goes through."""

from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from lease_core import limits
from lease_core.model.field_types import Seconds
from lease_core.model.labels import Pairs
from lease_core.model.queues import DEFAULT_QUEUE
from lease_core.model.resources import ResourceRequest

# Seconds on one process's monotonic clock. Only durations cross to another machine.
Instant = float


class LeaseState(StrEnum):
    QUEUED = "queued"
    FETCHING = "fetching"
    STARTING = "starting"
    RUNNING = "running"
    SUSPENDED = "suspended"
    REVOKING = "revoking"
    RELEASED = "released"


_S = LeaseState
TRANSITIONS: dict[LeaseState, frozenset[LeaseState]] = {
    _S.QUEUED: frozenset({_S.FETCHING, _S.STARTING, _S.RELEASED}),
    _S.FETCHING: frozenset({_S.STARTING, _S.QUEUED, _S.RELEASED}),
    _S.STARTING: frozenset({_S.RUNNING, _S.QUEUED, _S.RELEASED}),
    _S.RUNNING: frozenset({_S.SUSPENDED, _S.REVOKING}),
    _S.SUSPENDED: frozenset({_S.RUNNING, _S.REVOKING}),
    _S.REVOKING: frozenset({_S.SUSPENDED, _S.RELEASED}),
    _S.RELEASED: frozenset(),
}
UNGRANTED = frozenset({_S.FETCHING, _S.STARTING})
GRANTED = frozenset({_S.RUNNING, _S.SUSPENDED, _S.REVOKING})
OCCUPYING = GRANTED | {_S.STARTING}


class Strategy(StrEnum):
    HYBRID = "hybrid"
    SPREAD = "spread"
    PACK = "pack"


class LeaseKind(StrEnum):
    # Its calls can run anywhere, so it goes back as soon as the running one ends.
    EXECUTOR = "executor"
    # Only its owner knows when it is done with it.
    RAW = "raw"
    # One rank of a job. The head owns it, and it ends when its command does.
    COMMAND = "command"
    # The head asks for it, and the node moves the actor out when it is revoked.
    ACTOR = "actor"
    # Of an elastic pool. Its client gives it back, or pauses it, once the running call has ended.
    MEMBER = "member"


class RevokeCause(StrEnum):
    MAINTENANCE = "maintenance"
    PREEMPTION = "preemption"
    RECALL = "recall"
    # Like a recall, but with a deadline.
    RECLAIM = "reclaim"


class EndCause(StrEnum):
    RETURNED = "returned"
    # Nobody waits for the grant any more, but the id may be asked for again.
    WITHDRAWN = "withdrawn"
    EXPIRED = "expired"
    # Revoked, and left in time.
    REVOKED = "revoked"
    # Revoked, and still there at the deadline.
    KILLED = "killed"
    CRASHED = "crashed"
    OUT_OF_MEMORY = "out_of_memory"
    TIME_LIMIT = "time_limit"
    # Killed because the node had no word from the head.
    FENCED = "fenced"
    # What a client concludes when its link to the node breaks.
    NODE_LOST = "node_lost"


# They come back without losing anything, once their running call has ended.
RECALLABLE = frozenset({LeaseKind.EXECUTOR, LeaseKind.MEMBER})


class Shape(Struct, frozen=True, cache_hash=True):
    """All that decides where a request can go, so that like requests are decided once."""

    demand: ResourceRequest
    selectors: Pairs = ()
    strategy: Strategy = Strategy.HYBRID
    node: str = ""
    # major.minor, where the lease runs pickled functions: bytecode differs between them.
    python: str = ""
    # Runs only while its node hears from the head.
    fenced: bool = False


class Account(Struct, frozen=True, cache_hash=True):
    """Who a lease counts against: a queue, a user, one of their clients, and an executor. And on what terms."""

    user: str
    owner: str
    holder: str = ""
    queue: str = DEFAULT_QUEUE
    priority: int = 0
    # True: may be revoked for a share or a priority. None: only for a guarantee. False: only by a drain.
    preemptible: bool | None = None
    best_effort: bool = False
    rerun: bool = True
    grace_s: Seconds = limits.GRACE_S

    @property
    def is_revocable(self) -> bool:
        """Whether another queue's guarantee can have the room back by a deadline."""
        return self.best_effort or (self.rerun if self.preemptible is None else self.preemptible)


class LeaseRequest(Struct, frozen=True):
    id: str
    shape: Shape
    account: Account
    kind: LeaseKind = LeaseKind.RAW
    prefer_node: str = ""
    # The node that the request was first sent to, which wins ties.
    home: str = ""
    # Whether its worker may go on to the same holder's next lease.
    reuse_worker: bool = False
    ttl_s: Seconds = limits.LEASE_TTL_S
    infeasible_after_s: Seconds | None = limits.INFEASIBLE_AFTER_S
    inputs: tuple[str, ...] = ()
    # For each call, or each attempt of a command.
    time_limit_s: Seconds | None = None
    # The lease of the call that asks, if it is nested.
    parent: str = ""


class LeaseInfo(Struct, frozen=True):
    id: str
    state: LeaseState
    node: str
    account: Account
    kind: LeaseKind
    shape: Shape
    gpu_ids: tuple[str, ...]
    # Since the grant, or since the request if there is no grant yet.
    age_s: Seconds
    parent: str = ""
    # It waits for nested work, and has lent its CPUs.
    is_blocked: bool = False
    # A pool has suspended it, and it has lent its CPUs and GPUs.
    is_paused: bool = False
    # Since its notice, if it has had one.
    revoked_s: Seconds | None = None

    @property
    def demand(self) -> ResourceRequest:
        """What it holds now."""
        if self.is_paused:
            return replace(self.shape.demand, cpus=0, gpus=0)
        return replace(self.shape.demand, cpus=0) if self.is_blocked else self.shape.demand
