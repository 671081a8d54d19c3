"""Takes leases back from executors that hold more than their share. A recall loses no work."""

from dataclasses import dataclass

from cluster_mgr.holdings import Holding, Holdings
from cluster_mgr.line import Ticket
from cluster_mgr.manager import ClusterLeaseManager
from cluster_mgr.planning.shares import Party, Shares, parties, serve_fairly
from cluster_mgr.view import NodeView
from lease_core.effects import Effect, Send, log
from lease_core.leases import Account, Instant, LeaseRequest
from lease_core.messages import Recall
from lease_core.resources import Room

_PLAN_EVERY_S = 0.02
# A party that holds nothing gets its turn once the other's lease is this old.
_TURN_S = 1.0
# A recalled lease may be in a long call while its neighbours finish short ones. After this long
# another is recalled too, so that the claimant gets about the next one that comes free.
_PATIENCE_S = 0.1
_MAX_ROUNDS = 16
_MAX_PROMISES = 256
_EPSILON = 1e-9


@dataclass(slots=True)
class _Promise:
    ticket: Ticket
    node: NodeView
    # The first round makes room on `node`; each later one would do instead.
    rounds: list[list[Holding]]
    made_at: Instant

    @property
    def key(self) -> str:
        # No lease id has a space in it.
        return f"promise {self.ticket.id}"


class Recaller:
    def __init__(self, manager: ClusterLeaseManager, holdings: Holdings) -> None:
        self._manager = manager
        self._view = manager.view
        self._holdings = holdings
        self._promises: dict[str, _Promise] = {}
        self._plan_at: Instant = 0.0

    def recalled_for(self, lease_id: str) -> list[Holding]:
        promise = self._promises.get(lease_id)
        return [held for victims in promise.rounds for held in victims if held in self._holdings] if promise else []

    def keep_promises(self, now: Instant) -> list[Effect]:
        """Serves claimants ahead of the line, and holds their room while the rest of it comes free.

        Otherwise the victim's own older requests would take each piece straight back.
        """
        if not self._promises or (self._manager.line and not self._manager.is_due and now < self._plan_at):
            return []
        for promise in self._promises.values():
            self._view.update(promise.node, promise.node.load, [promise.key])
        effects: list[Effect] = []
        for lease_id, promise in list(self._promises.items()):
            ticket = promise.ticket
            waits = self._manager.tickets.get(lease_id) is ticket and not ticket.sent_to
            placed = self._manager.place(ticket, now) if waits else []
            effects += placed
            is_coming = self._view.takes_grants(promise.node) and any(h in self._holdings for h in promise.rounds[0])
            if waits and not placed and is_coming:
                self._view.propose(promise.node, promise.key, ticket.request.shape.demand)
            else:
                del self._promises[lease_id]
        return effects

    def plan(self, now: Instant) -> list[Effect]:
        """Run after scheduling, when nothing in the line fits."""
        if now < self._plan_at or not self._manager.line:
            return []
        self._plan_at = now + _PLAN_EVERY_S
        effects: list[Effect] = []
        # As they will be once the promises are kept.
        shares = self._manager.shares.copy()
        for promise in self._promises.values():
            is_overdue = now >= promise.made_at + _PATIENCE_S * len(promise.rounds)
            if (
                is_overdue
                and len(promise.rounds) < _MAX_ROUNDS
                and (victims := self._victims(promise.ticket, shares, now))
            ):
                promise.rounds.append(victims)
                effects += self._recall(victims, promise.ticket)
            self._count(promise, shares)

        def serve(ticket: Ticket) -> bool:
            victims = self._victims(ticket, shares, now) if len(self._promises) < _MAX_PROMISES else []
            if victims:
                node = self._view.nodes[victims[0].info.node]
                promise = self._promises[ticket.id] = _Promise(ticket, node, [victims], now)
                self._view.propose(node, promise.key, ticket.request.shape.demand)
                self._count(promise, shares)
                effects.extend(self._recall(victims, ticket))
            return bool(victims)

        line = self._manager.line
        serve_fairly(line, line.shapes, shares, serve, passed_over=lambda ticket: ticket.id in self._promises)
        return effects

    def _count(self, promise: _Promise, shares: Shares) -> None:
        shares.add(promise.ticket.request.account, promise.ticket.request.shape.demand)
        for holding in promise.rounds[0]:
            if holding in self._holdings:
                shares.add(holding.info.account, holding.info.demand, -1)

    def _recall(self, victims: list[Holding], ticket: Ticket) -> list[Effect]:
        effects: list[Effect] = []
        for holding in victims:
            holding.recalled = True
            info = holding.info
            effects.append(Send(self._view.nodes[info.node].link, Recall(info.id)))
            effects.append(log("lease recalled", lease=info.id, node=info.node, claimant=ticket.id))
        return effects

    def _victims(self, ticket: Ticket, shares: Shares, now: Instant) -> list[Holding]:
        """Leases on one node that may fairly be recalled and together make room; else none."""
        request = ticket.request
        feasible = self._view.feasible(request.shape)
        found: dict[str, tuple[Room, list[Holding]]] = {}
        rivals = [account for account in self._holdings.recallable if account != request.account]
        for account in sorted(rivals, key=shares.standing, reverse=True):
            holds_something = shares.of(_parting(request.account, account)[0]) > 0
            for holding in reversed(self._holdings.recallable[account]):
                node = self._view.nodes[holding.info.node]
                if holding.recalled or node.name not in feasible or not self._view.takes_grants(node):
                    continue
                room, chosen = found.get(node.name, (node.room, []))
                freed = room.give(holding.info.demand, tuple(map(node.spec.gpu_ids.index, holding.info.gpu_ids)))
                if not _helps(request, room, holding):
                    continue
                if not _is_fair(request, holding, chosen, shares, now):
                    if holds_something and not chosen:
                        # An executor's leases are all alike, and age cannot help this claimant.
                        break
                    continue
                if freed.fits(request.shape.demand):
                    return [*chosen, holding]
                found[node.name] = freed, [*chosen, holding]
        return []


def _helps(request: LeaseRequest, room: Room, holding: Holding) -> bool:
    gives = {"slots", *(name for name, _ in holding.info.demand.amounts())}
    return not gives.isdisjoint(room.lacks(request.shape.demand))


def _parting(claimant: Account, victim: Account) -> tuple[Party, Party]:
    """The two at the first level where they differ, which is where they compete."""
    return next((a, b) for a, b in zip(parties(claimant), parties(victim), strict=True) if a != b)


def _is_fair(request: LeaseRequest, holding: Holding, chosen: list[Holding], shares: Shares, now: Instant) -> bool:
    claimant, victim = _parting(request.account, holding.info.account)
    if not shares.of(claimant) and now - holding.since > _TURN_S:
        return True
    before = shares.of(victim) - shares.of(claimant)
    moves = [(request.account, request.shape.demand, 1)]
    moves += [(held.info.account, held.info.demand, -1) for held in (*chosen, holding)]
    for account, demand, sign in moves:
        shares.add(account, demand, sign)
    after = shares.of(victim) - shares.of(claimant)
    for account, demand, sign in moves:
        shares.add(account, demand, -sign)
    return abs(after) < before - _EPSILON
