"""What travels on a link: an ordered stream between a client, an agent and the head."""

from __future__ import annotations

from dataclasses import dataclass

from lease_core.errors import ErrorCode
from lease_core.labels import Pairs
from lease_core.leases import EndCause, LeaseInfo, LeaseRequest, RevokeCause
from lease_core.nodes import DrainProgress, DrainReason, Mark, NodeInfo, NodeLoad, NodeSpec

# Both ends of a link must have the same. Raise it with any change that an older end would misread.
PROTOCOL = 1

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


Message = (
    Calls | Results | TakeBack | TakenBack | Output
    | Hello | Resumed | Ack | Welcome | Shortcut | Register | Registered | Goodbye | Refused
    | Request | Cancel | Forward | Withdraw | Granted | Failed | Rejected
    | Claim | Claimed | Renew | Renewed | Return | Revoked | Ended | Retire | Recall
    | Status | Heard | Poll | Peers | Contended
    | Ask | Answer | Durably | Done | Drain | Cordon | Uncordon
    | ListNodes | NodeList | ListLeases | LeaseList | Why | Explanation
)  # fmt: skip


def weight_bytes(message: Message) -> int:
    """About what it takes to hold or send."""
    return 256 + len(message.payload) if isinstance(message, (Calls, Results, Output)) else 256


def refuse_protocol(theirs: int) -> Refused | None:
    if theirs == PROTOCOL:
        return None
    text = f"the cluster speaks protocol {PROTOCOL} and this Leaselet speaks {theirs}: install the same release on both"
    return Refused(ErrorCode.UNAVAILABLE, text)


def no_such_lease(lease_id: str) -> Refused:
    return Refused(ErrorCode.NOT_FOUND, f"lease {lease_id} has ended, or was never granted")
