"""Requests that wait for a node."""

from collections.abc import Iterator, KeysView
from dataclasses import dataclass, field

from sortedcontainers import SortedKeyList

from lease_core.effects import Link
from lease_core.leases import Account, Instant, LeaseRequest, Shape


@dataclass(slots=True, eq=False)
class Ticket:
    """A request that has had no final reply. The manager that it was sent to keeps it until then."""

    request: LeaseRequest
    since: Instant
    # Breaks ties between requests of one age.
    number: int
    # Who waits for the reply: more than one, if the request was repeated. A dict keeps the order.
    reply_to: dict[Link, None] = field(default_factory=dict)
    # Where it is now. Empty: in the line.
    sent_to: Link = ""
    rejections: int = 0

    @property
    def id(self) -> str:
        return self.request.id

    def seniority(self) -> tuple[Instant, int]:
        return self.since, self.number


class WaitingLine:
    """Grouped by shape, so that one look at the nodes settles a whole group; then by account; then by age."""

    def __init__(self) -> None:
        self._groups: dict[Shape, dict[Account, SortedKeyList[Ticket, tuple[Instant, int]]]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Ticket]:
        for shape in self._groups:
            yield from self.with_shape(shape)

    @property
    def shapes(self) -> KeysView[Shape]:
        return self._groups.keys()

    def accounts(self, shape: Shape) -> list[Account]:
        return list(self._groups.get(shape, ()))

    def with_shape(self, shape: Shape) -> list[Ticket]:
        return [ticket for group in self._groups.get(shape, {}).values() for ticket in group]

    def oldest_first(self, shape: Shape, account: Account) -> Iterator[Ticket]:
        return iter(self._groups.get(shape, {}).get(account, ()))

    def add(self, ticket: Ticket) -> None:
        accounts = self._groups.setdefault(ticket.request.shape, {})
        group = accounts.get(ticket.request.account)
        if group is None:
            group = accounts[ticket.request.account] = SortedKeyList(key=Ticket.seniority)
        group.add(ticket)
        self._count += 1

    def remove(self, ticket: Ticket) -> None:
        accounts = self._groups[ticket.request.shape]
        group = accounts[ticket.request.account]
        group.remove(ticket)
        self._count -= 1
        if not group:
            del accounts[ticket.request.account]
            if not accounts:
                del self._groups[ticket.request.shape]
