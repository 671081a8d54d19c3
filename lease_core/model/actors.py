"""Actors: objects that live in a worker, and move with their state."""

from enum import StrEnum

from msgspec import Struct

from lease_core.model.field_types import Count
from lease_core.model.labels import Pairs
from lease_core.model.leases import LeaseRequest
from lease_core.model.resources import ResourceRequest


class ActorState(StrEnum):
    # For room, at first or with its state at the head.
    WAITING = "waiting"
    STARTING = "starting"
    RUNNING = "running"
    DEAD = "dead"


class ActorSpec(Struct, frozen=True):
    id: str
    # With one, it outlives the client that made it.
    name: str
    class_name: str
    methods: tuple[str, ...]
    request: LeaseRequest
    # The blob with its class and its constructor's arguments, and the blobs that those refer to.
    recipe: str
    pins: tuple[str, ...] = ()
    env: Pairs = ()
    restarts: Count = 0


class ActorInfo(Struct, frozen=True):
    id: str
    state: ActorState
    reason: str = ""
    name: str = ""
    class_name: str = ""
    methods: tuple[str, ...] = ()
    user: str = ""
    demand: ResourceRequest = ResourceRequest()
    rerun: bool = True
    # Each began it afresh from its constructor.
    crashes: Count = 0
    moves: Count = 0
    lease_id: str = ""
    node: str = ""
    address: str = ""
