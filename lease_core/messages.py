"""What travels on a link: an ordered stream between a client, an agent and the head."""

from __future__ import annotations

from dataclasses import dataclass

from lease_core.actors import ActorInfo, ActorSpec
from lease_core.errors import ErrorCode
from lease_core.jobs import Command, JobInfo, JobSpec, LogChunk
from lease_core.labels import Pairs
from lease_core.leases import Account, EndCause, LeaseInfo, LeaseRequest, RevokeCause
from lease_core.nodes import DrainProgress, DrainReason, Mark, Move, NodeInfo, NodeLoad, NodeSpec
from lease_core.queues import DEFAULT_QUEUE, QueueInfo, QueueSpec
from lease_core.services import Probe, ServiceInfo, ServiceSpec

# Both ends of a link must have the same. Raise it with any change that an older end would misread.
PROTOCOL = 2

# Calls: between a client and the agent that granted its lease.


@dataclass(frozen=True, slots=True)
class Calls:
    """A batch, numbered from `first`. A count of 0 means that the payload goes on in the next."""

    lease_id: str
    first: int
    count: int
    payload: bytes


@dataclass(frozen=True, slots=True)
class Results:
    """Whole result records, or a piece of a large one. Whole ones may come between the pieces."""

    lease_id: str
    payload: bytes
    piece: bool = False
    last: bool = False


@dataclass(frozen=True, slots=True)
class TakeBack:
    """Asks for the calls that have not started."""

    lease_id: str


@dataclass(frozen=True, slots=True)
class TakenBack:
    """The calls numbered above `after`, up to `through`, did not start and never will."""

    lease_id: str
    after: int
    through: int


@dataclass(frozen=True, slots=True)
class Output:
    """What a worker printed."""

    stderr: bool
    payload: bytes


# Opening and closing a link.


@dataclass(frozen=True, slots=True)
class Hello:
    """A client names its link, so that it can resume it after `received` of the agent's messages."""

    protocol: int = PROTOCOL
    machine: str = ""
    session: str = ""
    resumes: bool = False
    received: int = 0


@dataclass(frozen=True, slots=True)
class Resumed:
    """An agent's first answer to a client, on each stream of a link."""

    received: int


@dataclass(frozen=True, slots=True)
class Ack:
    received: int


@dataclass(frozen=True, slots=True)
class Welcome:
    """Addresses for a client. `head` may be several, with commas. An empty one is the one that it has just dialled."""

    head: str
    home: str
    agents: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Shortcut:
    """Comes with Resumed, for a client on the agent's machine: a Unix socket, and what to send first on it."""

    name: str
    ticket: bytes


@dataclass(frozen=True, slots=True)
class Register:
    """An agent joins or rejoins, with its whole ledger."""

    protocol: int
    spec: NodeSpec
    status: Status
    # Commands that have ended, and whose Reports will follow.
    unreported: tuple[str, ...] = ()
    seats: tuple[SeatNews, ...] = ()
    blobs: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Registered:
    """`mark` is set where the head knows better than the agent."""

    mark: Mark | None = None
    message: str = ""


@dataclass(frozen=True, slots=True)
class Goodbye:
    """The link is not to be resumed. An exiting agent waits for the other end's, which shows that all was read."""


@dataclass(frozen=True, slots=True)
class Refused:
    code: ErrorCode
    message: str


# Placement. Request and Cancel go to a cluster manager; Forward and Withdraw go from one to a node.


@dataclass(frozen=True, slots=True)
class Request:
    request: LeaseRequest
    age_s: float = 0.0


@dataclass(frozen=True, slots=True)
class Cancel:
    """Only a `final` one leaves a tombstone; otherwise just the sender has stopped waiting."""

    lease_id: str
    final: bool = True


@dataclass(frozen=True, slots=True)
class Forward:
    """Grant or reject: the node takes the request or hands it back, and never passes it on."""

    request: LeaseRequest
    age_s: float = 0.0


@dataclass(frozen=True, slots=True)
class Withdraw:
    lease_id: str
    final: bool


@dataclass(frozen=True, slots=True)
class Granted:
    lease_id: str
    node: str
    address: str
    worker: str
    gpu_ids: tuple[str, ...]
    ttl_s: float


@dataclass(frozen=True, slots=True)
class Failed:
    lease_id: str
    code: ErrorCode
    message: str


@dataclass(frozen=True, slots=True)
class Rejected:
    lease_id: str


# Holding a lease.


@dataclass(frozen=True, slots=True)
class Claim:
    """Ties the lease to this link. `env` comes here, so that only the granting node sees it."""

    lease_id: str
    env: Pairs = ()


@dataclass(frozen=True, slots=True)
class Claimed:
    lease_id: str


@dataclass(frozen=True, slots=True)
class Renew:
    lease_id: str


@dataclass(frozen=True, slots=True)
class Renewed:
    ttl_s: float
    revoked: Revoked | None = None


@dataclass(frozen=True, slots=True)
class Return:
    lease_id: str


@dataclass(frozen=True, slots=True)
class Revoked:
    lease_id: str
    cause: RevokeCause
    deadline_s: float | None


@dataclass(frozen=True, slots=True)
class Ended:
    """Follows the lease's last result. Unanswered calls above `last_started` never started."""

    lease_id: str
    cause: EndCause
    detail: str = ""
    last_started: int = 0


@dataclass(frozen=True, slots=True)
class Retire:
    """The executor has shut down, so its warm workers can go."""

    holder: str


@dataclass(frozen=True, slots=True)
class Recall:
    lease_id: str
    deadline_s: float | None = None


# Nodes' state.


@dataclass(frozen=True, slots=True)
class Status:
    """A node's load, which already counts the forwarded requests named in `settled`.

    To the head it is also the heartbeat, and carries what has changed in the ledger.
    """

    node: str
    incarnation: str
    load: NodeLoad
    settled: tuple[str, ...] = ()
    leases: tuple[LeaseInfo, ...] = ()
    ended: tuple[str, ...] = ()
    mark: Mark = Mark.NONE
    drain: DrainProgress | None = None
    poll: int = 0
    # The node's own clock, for the head to echo. 0 asks for no echo.
    stamp: float = 0.0


@dataclass(frozen=True, slots=True)
class Heard:
    stamp: float


@dataclass(frozen=True, slots=True)
class Poll:
    """Asks for a Status now, with this number in it."""

    number: int = 0


@dataclass(frozen=True, slots=True)
class Peers:
    """The peers that have changed, or all of them."""

    nodes: tuple[NodeInfo, ...]
    complete: bool = False


@dataclass(frozen=True, slots=True)
class Contended:
    contended: bool


@dataclass(frozen=True, slots=True)
class Rules:
    """What an agent may place without the head: only the head can count against a cap or a guarantee."""

    uncapped_queues: tuple[str, ...] = (DEFAULT_QUEUE,)
    has_guarantees: bool = False

    def allows(self, account: Account) -> bool:
        return account.queue in self.uncapped_queues and (account.is_revocable or not self.has_guarantees)


# Commands: between the head and the nodes that run one attempt of a job.


@dataclass(frozen=True, slots=True)
class Follower:
    """The first attempt of another item of the same array."""

    attempt: str
    array_index: int


@dataclass(frozen=True, slots=True)
class Launch:
    """One node's ranks of the attempt `request.id`. A gang's are only prepared; a plain command starts."""

    request: LeaseRequest
    command: Command
    job_id: str
    number: int
    array_index: int | None = None
    first_rank: int = 0
    count: int = 1
    node_rank: int = 0
    # 0 for a plain command.
    world_size: int = 0
    # To run in turn in the same room, which spares short items a trip to the head each.
    followers: tuple[Follower, ...] = ()
    # Set for a service's process, which is prepared first, with this port if it is free.
    probe: Probe | None = None
    port: int = 0

    def lease_ids(self) -> list[str]:
        return [rank_id(self.request.id, rank) for rank in range(self.first_rank, self.first_rank + self.count)]


@dataclass(frozen=True, slots=True)
class Prepared:
    """Rank 0's node offers free ports. A node that cannot prepare reports its ranks as withdrawn instead."""

    attempt: str
    ports: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Commit:
    attempt: str
    host: str
    ports: tuple[int, ...]
    variables: Pairs = ()


@dataclass(frozen=True, slots=True)
class Readiness:
    lease_id: str
    is_ready: bool


@dataclass(frozen=True, slots=True)
class Stop:
    """Its signal now, and the kill at the deadline."""

    lease_id: str
    deadline_s: float


@dataclass(frozen=True, slots=True)
class Logged:
    lease_id: str
    offset: int
    stderr: bool
    payload: bytes


@dataclass(frozen=True, slots=True)
class Exited:
    """WITHDRAWN: it never started. REVOKED: it must run again, whatever its code. RETURNED: its code stands."""

    lease_id: str
    cause: EndCause
    code: int | None = None
    detail: str = ""
    ran_s: float = 0.0


@dataclass(frozen=True, slots=True)
class Report:
    """The node keeps it, and repeats it to each new head, until it is Stored."""

    number: int
    logged: tuple[Logged, ...]
    exited: tuple[Exited, ...]


@dataclass(frozen=True, slots=True)
class Stored:
    number: int


# Between `leaselet run` and the nodes. Output comes back as it does from workers.


@dataclass(frozen=True, slots=True)
class Attach:
    """Answered by Claimed once the command has started."""

    lease_id: str


@dataclass(frozen=True, slots=True)
class Input:
    """An empty one closes the command's standard input. Each other is answered by InputTaken."""

    lease_id: str
    payload: bytes


@dataclass(frozen=True, slots=True)
class InputTaken:
    lease_id: str


@dataclass(frozen=True, slots=True)
class Signal:
    lease_id: str
    name: str


@dataclass(frozen=True, slots=True)
class Resize:
    lease_id: str
    rows: int
    columns: int


# Blobs. Their content goes by RPCs of its own, so that it holds up no link.


@dataclass(frozen=True, slots=True)
class Hold:
    """A client's references. They last as long as its link to the head."""

    added: tuple[str, ...]
    removed: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Cached:
    added: tuple[str, ...]
    removed: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Locate:
    blob_id: str


@dataclass(frozen=True, slots=True)
class Located:
    blob_id: str
    # Of other nodes that have it.
    addresses: tuple[str, ...]
    is_kept: bool


@dataclass(frozen=True, slots=True)
class Forget:
    blob_id: str


@dataclass(frozen=True, slots=True)
class Want:
    """Asks a client to upload a large argument, or else to say that it is Lacking."""

    blob_id: str


@dataclass(frozen=True, slots=True)
class Lacking:
    blob_id: str


# Actors. Each place that one lives in is a seat, named by its lease.


@dataclass(frozen=True, slots=True)
class Watch:
    """Answered by an ActorList now, and at each change. One that `owns` it ends it by going."""

    actor_id: str
    owns: bool = False


@dataclass(frozen=True, slots=True)
class ActorCalls:
    """Answered by Results under these numbers, or by Ended, whose `last_started` is one of them."""

    lease_id: str
    numbers: tuple[int, ...]
    payload: bytes


@dataclass(frozen=True, slots=True)
class Seat:
    """Starts an actor under a granted lease: from its saved state if there is one, else by its constructor."""

    lease_id: str
    recipe: str
    saved: str
    attempt: int
    env: Pairs = ()


@dataclass(frozen=True, slots=True)
class SeatNews:
    """With `saved` or a `cause` it is the last. RETURNED: the actor could not be made, and never will be."""

    lease_id: str
    is_ready: bool = False
    saved: str = ""
    pins: tuple[str, ...] = ()
    cause: EndCause | None = None
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Dismiss:
    lease_id: str


# Elastic pools.


@dataclass(frozen=True, slots=True)
class PoolReport:
    pool: str
    # For each member.
    request: LeaseRequest
    remaining: float
    min_members: int = 0
    # 0: any number.
    max_members: int = 0
    is_closed: bool = False


@dataclass(frozen=True, slots=True)
class PoolTarget:
    pool: str
    members: int


@dataclass(frozen=True, slots=True)
class Pause:
    """Lends an idle member's devices. That settles a recall."""

    lease_id: str


@dataclass(frozen=True, slots=True)
class Wake:
    """Answered by Woken once the same devices are free, unless it is taken back first."""

    lease_id: str
    is_wanted: bool = True


@dataclass(frozen=True, slots=True)
class Woken:
    lease_id: str


# Questions and orders. Each travels in an Ask, so that whoever gets it can pass it on.


@dataclass(frozen=True, slots=True)
class Ask:
    number: int
    message: Message


@dataclass(frozen=True, slots=True)
class Answer:
    number: int
    message: Message


@dataclass(frozen=True, slots=True)
class Durably:
    """Asks the head to answer with this message once all that it has been told is stored."""

    message: Message


@dataclass(frozen=True, slots=True)
class Done:
    pass


@dataclass(frozen=True, slots=True)
class Drain:
    node: str
    reason: DrainReason = DrainReason.MAINTENANCE
    deadline_s: float | None = None
    message: str = ""


@dataclass(frozen=True, slots=True)
class Cordon:
    node: str
    until_exit: bool = False


@dataclass(frozen=True, slots=True)
class Uncordon:
    node: str


@dataclass(frozen=True, slots=True)
class ListNodes:
    names: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class NodeList:
    nodes: tuple[NodeInfo, ...]


@dataclass(frozen=True, slots=True)
class ListLeases:
    node: str = ""


@dataclass(frozen=True, slots=True)
class LeaseList:
    leases: tuple[LeaseInfo, ...]


@dataclass(frozen=True, slots=True)
class Why:
    id: str


@dataclass(frozen=True, slots=True)
class Explanation:
    text: str


@dataclass(frozen=True, slots=True)
class PreviewDrain:
    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class MoveList:
    moves: tuple[Move, ...]


@dataclass(frozen=True, slots=True)
class SetQueue:
    spec: QueueSpec


@dataclass(frozen=True, slots=True)
class DeleteQueue:
    name: str


@dataclass(frozen=True, slots=True)
class ListQueues:
    pass


@dataclass(frozen=True, slots=True)
class QueueList:
    queues: tuple[QueueInfo, ...]


@dataclass(frozen=True, slots=True)
class SubmitJob:
    spec: JobSpec


@dataclass(frozen=True, slots=True)
class ListJobs:
    pass


@dataclass(frozen=True, slots=True)
class WaitJob:
    """Answered at the job's end or the timeout. With `attached_to`, also once rank 0's lease is another."""

    id: str
    timeout_s: float = 0.0
    attached_to: str | None = None


@dataclass(frozen=True, slots=True)
class CancelJob:
    id: str
    # Without the grace.
    now: bool = False


@dataclass(frozen=True, slots=True)
class RetryJob:
    id: str


@dataclass(frozen=True, slots=True)
class JobList:
    jobs: tuple[JobInfo, ...]


@dataclass(frozen=True, slots=True)
class ReadLogs:
    id: str
    cursor: int = 0
    item: int | None = None
    rank: int | None = None


@dataclass(frozen=True, slots=True)
class LogPage:
    chunks: tuple[LogChunk, ...]
    cursor: int
    # Whether the job had ended before this was read, so that an empty page is the last.
    has_ended: bool


@dataclass(frozen=True, slots=True)
class CreateActor:
    spec: ActorSpec


@dataclass(frozen=True, slots=True)
class ListActors:
    # A name or an id. Empty: all that live.
    name: str = ""


@dataclass(frozen=True, slots=True)
class StopActor:
    name: str


@dataclass(frozen=True, slots=True)
class ActorList:
    actors: tuple[ActorInfo, ...]


@dataclass(frozen=True, slots=True)
class ApplyService:
    spec: ServiceSpec


@dataclass(frozen=True, slots=True)
class ChangeService:
    name: str
    replicas: int | None = None
    # The revision to go back from.
    undoes: str = ""
    deletes: bool = False


@dataclass(frozen=True, slots=True)
class WatchService:
    """Answered once it differs from that version, or at the timeout. With no name, it lists them all."""

    name: str = ""
    version: str = ""
    timeout_s: float = 0.0


@dataclass(frozen=True, slots=True)
class ServiceList:
    services: tuple[ServiceInfo, ...]


Message = (
    Calls | Results | TakeBack | TakenBack | Output
    | Hello | Resumed | Ack | Welcome | Shortcut | Register | Registered | Goodbye | Refused
    | Request | Cancel | Forward | Withdraw | Granted | Failed | Rejected
    | Claim | Claimed | Renew | Renewed | Return | Revoked | Ended | Retire | Recall
    | Status | Heard | Poll | Peers | Contended | Rules
    | Launch | Prepared | Commit | Stop | Report | Stored
    | Hold | Cached | Locate | Located | Forget | Want | Lacking
    | Watch | ActorCalls | Seat | SeatNews | Dismiss | CreateActor | ListActors | StopActor | ActorList
    | ApplyService | ChangeService | WatchService | ServiceList | Readiness
    | PoolReport | PoolTarget | Pause | Wake | Woken
    | Attach | Input | InputTaken | Signal | Resize
    | Ask | Answer | Durably | Done | Drain | Cordon | Uncordon
    | ListNodes | NodeList | ListLeases | LeaseList | Why | Explanation | PreviewDrain | MoveList
    | SetQueue | DeleteQueue | ListQueues | QueueList
    | SubmitJob | ListJobs | WaitJob | CancelJob | RetryJob | JobList | ReadLogs | LogPage
)  # fmt: skip


def weight_bytes(message: Message) -> int:
    """About what it takes to hold or send."""
    if isinstance(message, (Calls, Results, Output, Input, ActorCalls)):
        return 256 + len(message.payload)
    if isinstance(message, Launch):
        return 256 + len(message.command.env) + sum(map(len, message.command.argv))
    return 256 + sum(64 + len(chunk.payload) for chunk in message.logged) if isinstance(message, Report) else 256


def rank_id(attempt: str, rank: int) -> str:
    """The id of one rank's lease."""
    return f"{attempt}.{rank}"


def refuse_protocol(theirs: int) -> Refused | None:
    if theirs == PROTOCOL:
        return None
    text = f"the cluster speaks protocol {PROTOCOL} and this Leaselet speaks {theirs}: install the same release on both"
    return Refused(ErrorCode.UNAVAILABLE, text)


def no_such_blob(blob_id: str) -> Refused:
    causes = "nothing referred to it any more, or it is another cluster's"
    return Refused(ErrorCode.NOT_FOUND, f"the stored value {blob_id[:12]} is gone: {causes}")


def no_such_lease(lease_id: str) -> Refused:
    return Refused(ErrorCode.NOT_FOUND, f"lease {lease_id} has ended, or was never granted")
