"""Services: numbered groups of commands, each of which serves on a port."""

from enum import StrEnum

from msgspec import Struct

from lease_core.model.field_types import Count, Seconds
from lease_core.model.jobs import Command
from lease_core.model.leases import LeaseRequest


class ServiceState(StrEnum):
    STARTING = "starting"
    UPDATING = "updating"
    READY = "ready"
    HALTED = "halted"
    DELETING = "deleting"


class MemberState(StrEnum):
    PENDING = "pending"
    STARTING = "starting"
    READY = "ready"
    LEAVING = "leaving"


class Probe(Struct, frozen=True):
    """With neither check, a process is ready once it has started."""

    http: str = ""
    tcp: bool = False
    # Past this without being ready, it halts a rollout. It is left to go on trying.
    timeout_s: Seconds = 60.0

    @property
    def checks(self) -> bool:
        return bool(self.http or self.tcp)


class Role(Struct, frozen=True):
    name: str
    replicas: Count
    command: Command
    request: LeaseRequest
    probe: Probe


class Template(Struct, frozen=True):
    # A hash of what was written for the roles, less their counts.
    revision: str
    roles: tuple[Role, ...]


class ServiceSpec(Struct, frozen=True):
    name: str
    replicas: Count
    template: Template
    max_unavailable: Count = 1
    # The ordinals below it stay on the old revision.
    partition: Count = 0
    surge: bool = True
    # From leaving the endpoints to the signal, so that clients notice first.
    linger_s: Seconds = 2.0
    # Whether one process's failure restarts its whole group.
    recovers_group: bool = False


class Endpoint(Struct, frozen=True):
    role: str
    address: str
    # Whether it is one of the member's endpoints when no role is named.
    is_main: bool


class MemberInfo(Struct, frozen=True):
    ordinal: Count
    revision: str
    state: MemberState
    nodes: tuple[str, ...]
    # Empty unless it is to be sent requests.
    endpoints: tuple[Endpoint, ...]
    reason: str


class ServiceInfo(Struct, frozen=True):
    name: str
    replicas: Count
    revision: str
    state: ServiceState
    reason: str
    members: tuple[MemberInfo, ...]
    # Changes whenever any of the rest does.
    version: str


def signal_lead_s(grace_s: float, notice_s: float) -> float:
    """How long before a deadline a member gets its signal. Most of the notice is left for its replacement to start."""
    return min(grace_s, notice_s / 4)
