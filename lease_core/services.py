"""Services: numbered groups of commands, each of which serves on a port."""

from dataclasses import dataclass
from enum import StrEnum

from lease_core.jobs import Command
from lease_core.leases import LeaseRequest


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


@dataclass(frozen=True, slots=True)
class Probe:
    """With neither check, a process is ready once it has started."""

    http: str = ""
    tcp: bool = False
    # Past this without being ready, it halts a rollout. It is left to go on trying.
    timeout_s: float = 60.0

    @property
    def checks(self) -> bool:
        return bool(self.http or self.tcp)


@dataclass(frozen=True, slots=True)
class Role:
    name: str
    replicas: int
    command: Command
    request: LeaseRequest
    probe: Probe


@dataclass(frozen=True, slots=True)
class Template:
    # A hash of what was written for the roles, less their counts.
    revision: str
    roles: tuple[Role, ...]


@dataclass(frozen=True, slots=True)
class ServiceSpec:
    name: str
    replicas: int
    template: Template
    max_unavailable: int = 1
    # The ordinals below it stay on the old revision.
    partition: int = 0
    surge: bool = True
    # From leaving the endpoints to the signal, so that clients notice first.
    linger_s: float = 2.0
    # Whether one process's failure restarts its whole group.
    recovers_group: bool = False


@dataclass(frozen=True, slots=True)
class Endpoint:
    role: str
    address: str
    # Whether it is one of the member's endpoints when no role is named.
    is_main: bool


@dataclass(frozen=True, slots=True)
class MemberInfo:
    ordinal: int
    revision: str
    state: MemberState
    nodes: tuple[str, ...]
    # Empty unless it is to be sent requests.
    endpoints: tuple[Endpoint, ...]
    reason: str


@dataclass(frozen=True, slots=True)
class ServiceInfo:
    name: str
    replicas: int
    revision: str
    state: ServiceState
    reason: str
    members: tuple[MemberInfo, ...]
    # Changes whenever any of the rest does.
    version: str


def signal_lead_s(grace_s: float, notice_s: float) -> float:
    """How long before a deadline a member gets its signal. Most of the notice is left for its replacement to start."""
    return min(grace_s, notice_s / 4)
