"""What has happened lately: events, and the span of each lease."""

from msgspec import Struct

from lease_core.model.field_types import Count, Seconds
from lease_core.model.leases import Account, EndCause, LeaseKind
from lease_core.model.resources import ResourceRequest
from lease_core.names import printable

# The outcome of a lease that a drain or a cordon handed back before its grant.
REQUEUED = "requeued"
OUTCOMES = (*(cause.value for cause in EndCause), REQUEUED)


class LeaseEndRecord(Struct, frozen=True):
    """A node's word on a lease that it no longer has. It may be all that the head ever hears of a short one."""

    id: str
    kind: LeaseKind
    account: Account
    demand: ResourceRequest
    outcome: str
    # How long before the message was sent it was granted, was given notice, and ended.
    granted_s: Seconds
    revoked_s: Seconds | None
    ended_s: Seconds


class Span(Struct, frozen=True, gc=False):
    """Times are Unix times by the head's clock."""

    id: str
    node: str
    kind: LeaseKind
    account: Account
    demand: ResourceRequest
    granted_at: float
    revoked_at: float | None
    ended_at: float
    # Empty while it lasts, and `ended_at` is then the present.
    outcome: str

    @property
    def work(self) -> str:
        """The same for all leases of one job, actor, service member, executor or pool, wherever they are."""
        if self.kind is LeaseKind.COMMAND:
            return self.id.rsplit(".", 2)[0]
        if self.kind is LeaseKind.ACTOR:
            return self.id.rpartition(".")[0]
        if self.kind is LeaseKind.RAW:
            return f"client {self.account.owner}"
        return f"executor {self.account.holder}" if self.kind is LeaseKind.EXECUTOR else self.account.holder


class Event(Struct, frozen=True):
    number: Count
    at: float
    kind: str
    fields: dict[str, str | int | float | None]

    def describe(self) -> str:
        """Its fields, on one line that is safe to print."""
        return printable(
            " ".join(f"{name}={_quoted(value)}" for name, value in self.fields.items() if value is not None)
        )


def _quoted(value: object) -> str:
    return f'"{value}"' if value == "" or " " in str(value) else str(value)
