"""What travels on a link: an ordered stream between a client, an agent and the head."""

from msgspec import Struct

from lease_core.errors import ErrorCode
from lease_core.model.actors import ActorInfo, ActorSpec
from lease_core.model.events import Event, LeaseEndRecord, Span
from lease_core.model.field_types import Count, Measure, Seconds
from lease_core.model.jobs import Command, JobInfo, JobSpec, LogChunk
from lease_core.model.labels import Pairs
from lease_core.model.leases import Account, EndCause, LeaseInfo, LeaseRequest, RevokeCause
from lease_core.model.nodes import DrainProgress, DrainReason, Mark, Move, NodeInfo, NodeLoad, NodeSpec
from lease_core.model.queues import DEFAULT_QUEUE, QueueInfo, QueueSpec
from lease_core.model.services import Probe, ServiceInfo, ServiceSpec

# Both ends of a link must have the same. Raise it with any change that an older end would misread.
PROTOCOL = 4


class Tagged(Struct, frozen=True, tag=True, array_like=True):
    """Travels as its name and then its fields, in order. So a new field goes last, and has a default."""


# Calls: between a client and the agent that granted its lease.


class Calls(Tagged, frozen=True):
    """A batch, numbered from `first`. A count of 0 means that the payload goes on in the next."""

    lease_id: str
    first: Count
    count: Count
    payload: bytes


class Results(Tagged, frozen=True):
    """Whole result records, or a piece of a large one. Whole ones may come between the pieces."""

    lease_id: str
    payload: bytes
    piece: bool = False
    last: bool = False


class TakeBack(Tagged, frozen=True):
    """Asks for the calls that have not started."""

    lease_id: str


class TakenBack(Tagged, frozen=True):
    """The calls numbered above `after`, up to `through`, did not start and never will."""

    lease_id: str
    after: Count
    through: Count


class Output(Tagged, frozen=True):
    """What a worker printed, or else its log records."""

    stderr: bool
    payload: bytes
    is_log: bool = False


# Opening and closing a link.


class Hello(Tagged, frozen=True):
    """A client names its link, so that it can resume it after `received` of the agent's messages."""

    protocol: Count = PROTOCOL
    machine: str = ""
    session: str = ""
    resumes: bool = False
    received: Count = 0


class Resumed(Tagged, frozen=True):
    """An agent's first answer to a client, on each stream of a link."""

    received: Count


class Ack(Tagged, frozen=True):
    received: Count


class Welcome(Tagged, frozen=True):
    """Addresses for a client. `head` may be several, with commas. An empty one is the one that it has just dialled."""

    head: str
    home: str
    agents: tuple[str, ...]


class Shortcut(Tagged, frozen=True):
    """Comes with Resumed, for a client on the agent's machine: a Unix socket, and what to send first on it."""

    name: str
    ticket: bytes


class Register(Tagged, frozen=True):
    """An agent joins or rejoins, with its whole ledger."""

    protocol: Count
    spec: NodeSpec
    status: "Status"
    # Commands that have ended, and whose Reports will follow.
    unreported: tuple[str, ...] = ()
    seats: "tuple[SeatNews, ...]" = ()
    blobs: tuple[str, ...] = ()


class Registered(Tagged, frozen=True):
    """`mark` is set where the head knows better than the agent."""

    mark: Mark | None = None
    message: str = ""


class Goodbye(Tagged, frozen=True):
    """The link is not to be resumed. An exiting agent waits for the other end's, which shows that all was read."""


class Refused(Tagged, frozen=True):
    code: ErrorCode
    message: str


# Placement. Request and Cancel go to a cluster manager; Forward and Withdraw go from one to a node.


class Request(Tagged, frozen=True):
    request: LeaseRequest
    age_s: Seconds = 0.0


class Cancel(Tagged, frozen=True):
    """Only a `final` one leaves a tombstone; otherwise just the sender has stopped waiting."""

    lease_id: str
    final: bool = True


class Forward(Tagged, frozen=True):
    """Grant or reject: the node takes the request or hands it back, and never passes it on."""

    request: LeaseRequest
    age_s: Seconds = 0.0


class Withdraw(Tagged, frozen=True):
    lease_id: str
    final: bool


class Granted(Tagged, frozen=True):
    lease_id: str
    node: str
    address: str
    worker: str
    gpu_ids: tuple[str, ...]
    ttl_s: Seconds


class Failed(Tagged, frozen=True):
    lease_id: str
    code: ErrorCode
    message: str


class Rejected(Tagged, frozen=True):
    lease_id: str


# Holding a lease.


class Claim(Tagged, frozen=True):
    """Ties the lease to this link. `env` comes here, so that only the granting node sees it."""

    lease_id: str
    env: Pairs = ()


class Claimed(Tagged, frozen=True):
    lease_id: str


class Renew(Tagged, frozen=True):
    lease_id: str


class Renewed(Tagged, frozen=True):
    ttl_s: Seconds
    revoked: "Revoked | None" = None


class Return(Tagged, frozen=True):
    lease_id: str


class Revoked(Tagged, frozen=True):
    lease_id: str
    cause: RevokeCause
    deadline_s: Seconds | None


class Ended(Tagged, frozen=True):
    """Follows the lease's last result. Unanswered calls above `last_started` never started."""

    lease_id: str
    cause: EndCause
    detail: str = ""
    last_started: Count = 0


class Retire(Tagged, frozen=True):
    """The executor has shut down, so its warm workers can go. An agent answers once they have exited."""

    holder: str


class Retired(Tagged, frozen=True):
    holder: str


class Recall(Tagged, frozen=True):
    lease_id: str
    deadline_s: Seconds | None = None


# Nodes' state.


class Status(Tagged, frozen=True):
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
    poll: Count = 0
    # The node's own clock, for the head to echo. 0 asks for no echo.
    stamp: Seconds = 0.0
    endings: tuple[LeaseEndRecord, ...] = ()


class Heard(Tagged, frozen=True):
    stamp: Seconds


class Poll(Tagged, frozen=True):
    """Asks for a Status now, with this number in it."""

    number: Count = 0


class Peers(Tagged, frozen=True):
    """The peers that have changed, or all of them."""

    nodes: tuple[NodeInfo, ...]
    complete: bool = False


class Contended(Tagged, frozen=True):
    contended: bool


class Rules(Tagged, frozen=True):
    """What an agent may place without the head: only the head can count against a cap or a guarantee."""

    uncapped_queues: tuple[str, ...] = (DEFAULT_QUEUE,)
    has_guarantees: bool = False

    def allows(self, account: Account) -> bool:
        return account.queue in self.uncapped_queues and (account.is_revocable or not self.has_guarantees)


# Commands: between the head and the nodes that run one attempt of a job.


class Follower(Struct, frozen=True):
    """The first attempt of another item of the same array."""

    attempt: str
    array_index: Count


class Launch(Tagged, frozen=True):
    """One node's ranks of the attempt `request.id`. A gang's are only prepared; a plain command starts."""

    request: LeaseRequest
    command: Command
    job_id: str
    number: Count
    array_index: Count | None = None
    first_rank: Count = 0
    count: Count = 1
    node_rank: Count = 0
    # 0 for a plain command.
    world_size: Count = 0
    # To run in turn in the same room, which spares short items a trip to the head each.
    followers: tuple[Follower, ...] = ()
    # Set for a service's process, which is prepared first, with this port if it is free.
    probe: Probe | None = None
    port: Count = 0

    def lease_ids(self) -> list[str]:
        return [rank_id(self.request.id, rank) for rank in range(self.first_rank, self.first_rank + self.count)]


class Prepared(Tagged, frozen=True):
    """Rank 0's node offers free ports. A node that cannot prepare reports its ranks as withdrawn instead."""

    attempt: str
    ports: tuple[Count, ...] = ()


class Commit(Tagged, frozen=True):
    attempt: str
    host: str
    ports: tuple[Count, ...]
    variables: Pairs = ()


class Readiness(Tagged, frozen=True):
    lease_id: str
    is_ready: bool


class Stop(Tagged, frozen=True):
    """Its signal now, and the kill at the deadline."""

    lease_id: str
    deadline_s: Seconds


class Logged(Struct, frozen=True):
    lease_id: str
    offset: Count
    stderr: bool
    payload: bytes


class Exited(Struct, frozen=True):
    """WITHDRAWN: it never started. REVOKED: it must run again, whatever its code. RETURNED: its code stands."""

    lease_id: str
    cause: EndCause
    code: int | None = None
    detail: str = ""
    ran_s: Seconds = 0.0


class Report(Tagged, frozen=True):
    """The node keeps it, and repeats it to each new head, until it is Stored."""

    number: Count
    logged: tuple[Logged, ...]
    exited: tuple[Exited, ...]


class Stored(Tagged, frozen=True):
    number: Count


# Between `leaselet run` and the nodes. Output comes back as it does from workers.


class Attach(Tagged, frozen=True):
    """Answered by Claimed once the command has started."""

    lease_id: str


class Input(Tagged, frozen=True):
    """An empty one closes the command's standard input. Each other is answered by InputTaken."""

    lease_id: str
    payload: bytes


class InputTaken(Tagged, frozen=True):
    lease_id: str


class Signal(Tagged, frozen=True):
    lease_id: str
    name: str


class Resize(Tagged, frozen=True):
    lease_id: str
    rows: Count
    columns: Count


# Blobs. Their content goes by RPCs of its own, so that it holds up no link.


class Hold(Tagged, frozen=True):
    """A client's references. They last as long as its link to the head."""

    added: tuple[str, ...]
    removed: tuple[str, ...] = ()


class Cached(Tagged, frozen=True):
    added: tuple[str, ...]
    removed: tuple[str, ...]


class Locate(Tagged, frozen=True):
    blob_id: str


class Located(Tagged, frozen=True):
    blob_id: str
    # Of other nodes that have it.
    addresses: tuple[str, ...]
    is_kept: bool


class Forget(Tagged, frozen=True):
    blob_id: str


class Want(Tagged, frozen=True):
    """Asks a client to upload a large argument, or else to say that it is Lacking."""

    blob_id: str


class Lacking(Tagged, frozen=True):
    blob_id: str


# Actors. Each place that one lives in is a seat, named by its lease.


class Watch(Tagged, frozen=True):
    """Answered by an ActorList now, and at each change. One that `owns` it ends it by going."""

    actor_id: str
    owns: bool = False


class ActorCalls(Tagged, frozen=True):
    """Answered by Results under these numbers, or by Ended, whose `last_started` is one of them."""

    lease_id: str
    numbers: tuple[Count, ...]
    payload: bytes


class Seat(Tagged, frozen=True):
    """Starts an actor under a granted lease: from its saved state if there is one, else by its constructor."""

    lease_id: str
    recipe: str
    saved: str
    attempt: Count
    env: Pairs = ()


class SeatNews(Tagged, frozen=True):
    """An actor instance's status. One that has `saved` or a `cause` is that instance's final message.

    A cause of RETURNED means that the actor could not be made, and never will be.
    """

    lease_id: str
    is_ready: bool = False
    saved: str = ""
    pins: tuple[str, ...] = ()
    cause: EndCause | None = None
    detail: str = ""


class Dismiss(Tagged, frozen=True):
    lease_id: str


# Elastic pools.


class PoolReport(Tagged, frozen=True):
    pool: str
    # For each member.
    request: LeaseRequest
    remaining: Measure
    min_members: Count = 0
    # 0: any number.
    max_members: Count = 0
    is_closed: bool = False


class PoolTarget(Tagged, frozen=True):
    pool: str
    members: Count


class Pause(Tagged, frozen=True):
    """Lends an idle member's devices. That settles a recall."""

    lease_id: str


class Wake(Tagged, frozen=True):
    """Answered by Woken once the same devices are free, unless it is taken back first."""

    lease_id: str
    is_wanted: bool = True


class Woken(Tagged, frozen=True):
    lease_id: str


# Questions and orders. Each travels in an Ask, so that whoever gets it can pass it on.


class Ask(Tagged, frozen=True):
    number: Count
    message: "Message"


class Answer(Tagged, frozen=True):
    number: Count
    message: "Message"


class Durably(Tagged, frozen=True):
    """Asks the head to answer with this message once all that it has been told is stored."""

    message: "Message"


class Done(Tagged, frozen=True):
    pass


class Drain(Tagged, frozen=True):
    node: str
    reason: DrainReason = DrainReason.MAINTENANCE
    deadline_s: Seconds | None = None
    message: str = ""


class Cordon(Tagged, frozen=True):
    node: str
    until_exit: bool = False


class Uncordon(Tagged, frozen=True):
    node: str


class ListNodes(Tagged, frozen=True):
    names: tuple[str, ...] = ()


class NodeList(Tagged, frozen=True):
    nodes: tuple[NodeInfo, ...]


class ListLeases(Tagged, frozen=True):
    node: str = ""


class LeaseList(Tagged, frozen=True):
    leases: tuple[LeaseInfo, ...]


class Why(Tagged, frozen=True):
    id: str


class Explanation(Tagged, frozen=True):
    text: str


class PreviewDrain(Tagged, frozen=True):
    names: tuple[str, ...]


class MoveList(Tagged, frozen=True):
    moves: tuple[Move, ...]


class SetQueue(Tagged, frozen=True):
    spec: QueueSpec


class DeleteQueue(Tagged, frozen=True):
    name: str


class ListQueues(Tagged, frozen=True):
    pass


class QueueList(Tagged, frozen=True):
    queues: tuple[QueueInfo, ...]


class SubmitJob(Tagged, frozen=True):
    spec: JobSpec


class ListJobs(Tagged, frozen=True):
    pass


class WaitJob(Tagged, frozen=True):
    """Answered at the job's end or the timeout. With `attached_to`, also once rank 0's lease is another."""

    id: str
    timeout_s: Seconds = 0.0
    attached_to: str | None = None


class CancelJob(Tagged, frozen=True):
    id: str
    # Without the grace.
    now: bool = False


class RetryJob(Tagged, frozen=True):
    id: str


class JobList(Tagged, frozen=True):
    jobs: tuple[JobInfo, ...]


class ReadLogs(Tagged, frozen=True):
    id: str
    cursor: Count = 0
    item: Count | None = None
    rank: Count | None = None


class LogPage(Tagged, frozen=True):
    chunks: tuple[LogChunk, ...]
    cursor: Count
    # Whether the job had ended before this was read, so that an empty page is the last.
    has_ended: bool


class CreateActor(Tagged, frozen=True):
    spec: ActorSpec


class ListActors(Tagged, frozen=True):
    # A name or an id. Empty: all that live.
    name: str = ""


class StopActor(Tagged, frozen=True):
    name: str


class ActorList(Tagged, frozen=True):
    actors: tuple[ActorInfo, ...]


class ApplyService(Tagged, frozen=True):
    spec: ServiceSpec


class ChangeService(Tagged, frozen=True):
    name: str
    replicas: Count | None = None
    # The revision to go back from.
    undoes: str = ""
    deletes: bool = False


class WatchService(Tagged, frozen=True):
    """Answered once it differs from that version, or at the timeout. With no name, it lists them all."""

    name: str = ""
    version: str = ""
    timeout_s: Seconds = 0.0


class ServiceList(Tagged, frozen=True):
    services: tuple[ServiceInfo, ...]


class ReadEvents(Tagged, frozen=True):
    """Those after that number; or all, if the head is not the one that gave the last page."""

    head: float = 0.0
    after: Count = 0


class EventPage(Tagged, frozen=True):
    head: float
    events: tuple[Event, ...]


class ListSpans(Tagged, frozen=True):
    last_s: Seconds


class SpanList(Tagged, frozen=True):
    now: float
    spans: tuple[Span, ...]


class FindDashboard(Tagged, frozen=True):
    pass


class Dashboard(Tagged, frozen=True):
    """Each URL has a key in it."""

    page: str
    metrics: str


Message = (
    Calls | Results | TakeBack | TakenBack | Output
    | Hello | Resumed | Ack | Welcome | Shortcut | Register | Registered | Goodbye | Refused
    | Request | Cancel | Forward | Withdraw | Granted | Failed | Rejected
    | Claim | Claimed | Renew | Renewed | Return | Revoked | Ended | Retire | Retired | Recall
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
    | ReadEvents | EventPage | ListSpans | SpanList | FindDashboard | Dashboard
)  # fmt: skip


_BULKY = frozenset({Calls, Results, Output, Input, ActorCalls, Launch, Report})


def weight_bytes(message: Message) -> int:
    """About what it takes to hold or send."""
    if type(message) not in _BULKY:
        return 256
    if isinstance(message, (Calls, Results, Output, Input, ActorCalls)):
        return 256 + len(message.payload)
    if isinstance(message, Launch):
        return 256 + len(message.command.env) + sum(map(len, message.command.argv))
    assert isinstance(message, Report)
    return 256 + sum(64 + len(chunk.payload) for chunk in message.logged)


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
