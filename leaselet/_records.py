"""What the cluster says of its nodes and leases."""

from dataclasses import dataclass

from lease_core.rpc.gen import leaselet_v1_pb2 as pb


@dataclass(frozen=True, slots=True, kw_only=True)
class DrainRecord:
    """A node's drain, so far."""

    node: str
    #: The node's state: `draining` until it is empty.
    state: str
    reason: str
    message: str
    #: Seconds to the deadline, if there is one.
    seconds_left: float | None = None
    #: How many ungranted leases went back to be placed elsewhere.
    requeued: int = 0
    #: How many granted leases were given notice.
    revoked: int = 0
    #: How many of those were still there at the deadline.
    killed: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeRecord:
    name: str
    #: `alive`, `cordoned`, `draining`, `drained`, `left` or `lost`.
    state: str
    address: str
    #: Both have `cpus`, `gpus`, `memory` (bytes), `slots` and the node's custom resources.
    total: dict[str, float]
    free: dict[str, float]
    labels: dict[str, str]
    python: str
    drain: DrainRecord | None


@dataclass(frozen=True, slots=True, kw_only=True)
class LeaseRecord:
    """A live lease, or a request that waits."""

    id: str
    #: `queued`, `fetching`, `starting`, `running`, `suspended` or `revoking`.
    state: str
    #: None while queued.
    node: str | None
    queue: str
    user: str
    owner: str
    #: `cpus`, `gpus`, `memory` (bytes) and the custom resources asked for.
    resources: dict[str, float]
    gpu_ids: tuple[str, ...]
    #: Seconds since the grant, or since the request if there is no grant yet.
    age: float


def read_node(wire: pb.Node) -> NodeRecord:
    state = _word(pb.NodeState.Name(wire.state), "NODE_STATE_")
    drain = None
    if wire.HasField("drain"):
        drain = DrainRecord(
            node=wire.name,
            state=state,
            reason=_word(pb.DrainReason.Name(wire.drain.reason), "DRAIN_REASON_"),
            message=wire.drain.message,
            seconds_left=wire.drain.deadline_s if wire.drain.HasField("deadline_s") else None,
            requeued=wire.drain.requeued,
            revoked=wire.drain.revoked,
            killed=wire.drain.killed,
        )
    return NodeRecord(
        name=wire.name,
        state=state,
        address=wire.address,
        total=_amounts(wire.total, slots=wire.total.slots),
        free=_amounts(wire.free, slots=wire.free.slots),
        labels=dict(sorted(wire.labels.items())),
        python=wire.python,
        drain=drain,
    )


def read_lease(wire: pb.Lease) -> LeaseRecord:
    return LeaseRecord(
        id=wire.id,
        state=_word(pb.LeaseState.Name(wire.state), "LEASE_STATE_"),
        node=wire.node or None,
        queue=wire.queue,
        user=wire.user,
        owner=wire.owner,
        resources=_amounts(wire.resources),
        gpu_ids=tuple(wire.gpu_ids),
        age=round(wire.age_s, 3),
    )


def _word(name: str, prefix: str) -> str:
    return name.removeprefix(prefix).lower()


def _amounts(wire: pb.Resources, **more: float) -> dict[str, float]:
    amounts = {"cpus": wire.cpus, "gpus": wire.gpus, "memory": wire.memory_bytes, **more}
    amounts.update(sorted(wire.custom.items()))
    return {name: int(amount) if amount == int(amount) else amount for name, amount in amounts.items()}
