"""How much of the cluster each user, client and executor holds, and whose turn that makes it."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator

from cluster_mgr.line import Ticket, WaitingLine
from lease_core.leases import Account, Shape
from lease_core.resources import UNIT, Demand, Room

# A user, a user's owner, or an owner's holder.
Party = tuple[str, ...]


def parties(account: Account) -> tuple[Party, Party, Party]:
    return (account.user,), (account.user, account.owner), (account.user, account.owner, account.holder)


class Shares:
    def __init__(self) -> None:
        self._total: dict[str, int] = {}
        self._held: dict[Party, dict[str, int]] = {}

    def copy(self) -> Shares:
        """One to try things on."""
        other = Shares()
        other._total = self._total
        other._held = {party: dict(held) for party, held in self._held.items()}
        return other

    def add_capacity(self, room: Room, sign: int = 1) -> None:
        for name, amount in room.amounts().items():
            self._total[name] = self._total.get(name, 0) + sign * amount

    def add(self, account: Account, demand: Demand, sign: int = 1) -> None:
        amounts = [*demand.amounts(), ("slots", UNIT)]
        for party in parties(account):
            held = self._held.setdefault(party, {})
            for name, amount in amounts:
                held[name] = held.get(name, 0) + sign * amount
            if not held["slots"]:
                del self._held[party]

    def of(self, party: Party) -> float:
        """The dominant share: the largest fraction held of any one resource."""
        held = self._held.get(party)
        if not held:
            return 0.0
        return max(amount / total if (total := self._total.get(name)) else 0.0 for name, amount in held.items())

    def standing(self, account: Account) -> tuple[float, ...]:
        return tuple(self.of(party) for party in parties(account)) if self._held else (0.0, 0.0, 0.0)


def serve_fairly(
    line: WaitingLine,
    shapes: Iterable[Shape],
    shares: Shares,
    serve: Callable[[Ticket], bool],
    passed_over: Callable[[Ticket], bool] = lambda _: False,
) -> None:
    """Offers tickets to `serve` one at a time: the lowest share first, then the oldest.

    `serve` takes the ticket out of the line, or gets it passed over, and adds it to `shares`. When it
    returns False instead, that account's other tickets of that shape are skipped, and no others.
    """

    def next_of(shape: Shape, account: Account) -> Iterator[tuple[tuple[float, ...], Ticket]]:
        for ticket in line.oldest_first(shape, account):
            if not passed_over(ticket):
                yield (*shares.standing(account), *ticket.seniority()), ticket
                return

    turns = [turn for shape in shapes for account in line.accounts(shape) for turn in next_of(shape, account)]
    heapq.heapify(turns)
    while turns:
        key, ticket = heapq.heappop(turns)
        request = ticket.request
        # Serving one of a user's groups raises the keys of the others, which are then queued again.
        if key[:3] != shares.standing(request.account) or serve(ticket):
            for turn in next_of(request.shape, request.account):
                heapq.heappush(turns, turn)
