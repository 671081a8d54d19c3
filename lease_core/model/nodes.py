"""What a node is, and what it reports."""

from enum import StrEnum

from msgspec import Struct

from lease_core.model.field_types import Count, Seconds
from lease_core.model.labels import Pairs
from lease_core.model.resources import NodeResources, ResourceRequest


class NodeState(StrEnum):
    ALIVE = "alive"
    CORDONED = "cordoned"
    DRAINING = "draining"
    DRAINED = "drained"
    LEFT = "left"
    LOST = "lost"


GONE = frozenset({NodeState.LEFT, NodeState.LOST})


class DrainReason(StrEnum):
    MAINTENANCE = "maintenance"
    PREEMPTION = "preemption"
    IDLE = "idle"


class Mark(StrEnum):
    """What an operator has said of a node's name. It outlives the agent."""

    NONE = "none"
    CORDON = "cordon"
    MAINTENANCE = "maintenance"

    def cordoned(self) -> "Mark":
        return Mark.CORDON if self is Mark.NONE else self


class NodeSpec(Struct, frozen=True):
    """What stays the same while an agent lives."""

    name: str
    # Tells this agent from an earlier one of the same name.
    incarnation: str
    address: str
    total: NodeResources
    gpu_ids: tuple[str, ...] = ()
    labels: Pairs = ()
    python: str = ""
    # Lets a client find the agent on its own machine.
    machine: str = ""


class NodeLoad(Struct, frozen=True):
    # Rises with each change: a load can come both straight from its node and, later, by the head.
    version: Count
    state: NodeState
    free: NodeResources
    contended: bool = False


class DrainProgress(Struct, frozen=True):
    reason: DrainReason
    message: str = ""
    deadline_s: Seconds | None = None
    requeued: Count = 0
    revoked: Count = 0
    killed: Count = 0


class NodeInfo(Struct, frozen=True):
    spec: NodeSpec
    load: NodeLoad
    drain: DrainProgress | None = None
    # The jobs and requests for which the head holds room there.
    held_for: tuple[str, ...] = ()


class Move(Struct, frozen=True):
    """What a drain would do with one lease, or with one job's gang."""

    id: str
    user: str
    demand: ResourceRequest
    sources: tuple[str, ...]
    # Empty if there is no room for it.
    targets: tuple[str, ...]
    note: str = ""
