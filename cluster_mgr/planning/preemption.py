"""Takes room back for requests that are owed it, and holds it for them while it comes free."""

from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from cluster_mgr.manager import ClusterLeaseManager
from cluster_mgr.planning import gang_placement as layout
from cluster_mgr.planning.allocate import Starter
from cluster_mgr.planning.gang_reservation import Reservation
from cluster_mgr.planning.plan import Plan
from cluster_mgr.planning.victim_selection import Claim, Evictions, Victims
from cluster_mgr.scheduling.cluster_view import NodeView
from cluster_mgr.scheduling.fair_share import serve_fairly
from cluster_mgr.scheduling.lease_table import Holding, Holdings
from cluster_mgr.scheduling.pending import Ticket
from lease_core.effects import Effect
from lease_core.model.jobs import Gang, Layout
from lease_core.model.leases import Instant

# A recalled lease may be in a long call while its neighbours finish short ones. After this long
# another is recalled too, so that the claimant gets about the next one that comes free.
_PATIENCE_S = 0.1
_MAX_ROUNDS = 16
_MAX_PROMISES = 256
# Past its victims' deadlines. The claim is then weighed afresh.
_TIMEOUT_S = 10.0


@dataclass(slots=True)
class Promise:
    # One for each rank.
    nodes: list[NodeView]
    # The first round makes room on `nodes`; each later one would do instead.
    rounds: list[Evictions]
    made_at: Instant

    def has_lapsed(self, now: Instant) -> bool:
        return now > self.made_at + _TIMEOUT_S + max(deadline_s or 0 for deadline_s in self.rounds[0].values())


class Promises:
    def __init__(self, manager: ClusterLeaseManager, holdings: Holdings, victims: Victims, starter: Starter) -> None:
        self._manager = manager
        self._view = manager.view
        self._holdings = holdings
        self._victims = victims
        self._starter = starter
        self.made: dict[Ticket, Promise] = {}

    def taken_for(self, ticket: Ticket) -> Evictions:
        rounds = promise.rounds if (promise := self.made.get(ticket)) else []
        return {held: deadline_s for taken in rounds for held, deadline_s in taken.items() if held in self._holdings}

    def keep(self, holds: Plan, now: Instant) -> list[Effect]:
        """Serves claimants ahead of the line, and holds the room of those that must wait for the rest of it.

        Otherwise the victim's own older requests would take each piece straight back.
        """
        effects: list[Effect] = []
        made, self.made = self.made, {}
        for ticket, promise in made.items():
            while ticket in self._manager.line and promise.nodes:
                effects += self._starter.start(ticket, now)
                if ticket.successor is None:
                    break
                # An array's promise passes from item to item.
                for node in ticket.placed_on[: ticket.minimum]:
                    promise.nodes.remove(node if node in promise.nodes else promise.nodes[-1])
                ticket = ticket.successor
            is_coming = (
                promise.nodes and all(map(self._view.takes_grants, promise.nodes)) and self._still_there(promise)
            )
            if ticket in self._manager.line and is_coming and not promise.has_lapsed(now):
                self.made[ticket] = promise
                self._apply(holds, ticket, promise.nodes, ())
        return effects

    def make(self, holds: Plan, reservation: Reservation, now: Instant) -> list[Effect]:
        """Run when nothing in the line fits. From here on, `holds` shows things as they will be."""
        effects: list[Effect] = []
        for ticket, promise in self.made.items():
            holds.unpromise(ticket.id)
            effects += self._hedge(ticket, promise, now)
            self._apply(holds, ticket, promise.nodes, self._still_there(promise))
        seen = set(self.made)

        def claim(ticket: Ticket) -> bool:
            if len(self.made) >= _MAX_PROMISES:
                return False
            grounds, barred = Claim(ticket.request, now, ticket is reservation.ticket), reservation.barred_to(ticket)
            nodes: list[NodeView] = []
            evicted: Evictions = {}
            # All of an array's due at once, or each item would wait out a grace of its own.
            for _ in range(
                min(ticket.count // (len(ticket.parts) or (ticket.gang or layout.ALONE).size), _MAX_PROMISES)
            ):
                plan = Plan(self._manager)
                found = self._find_room(
                    ticket, replace(grounds, has_reservation=False) if nodes else grounds, plan, barred
                )
                taken = plan.evicted if found else {}
                effects.extend(plan.commit(ticket.name or ticket.id) if taken else ())
                plan.discard()
                self._apply(holds, ticket, found, taken)
                nodes, evicted = nodes + found, evicted | taken
                if not found:
                    break
            if evicted:
                self.made[ticket] = Promise(nodes, [evicted], now)
            seen.add(ticket)
            return bool(nodes)

        if reservation.ticket and reservation.ticket not in seen:
            claim(reservation.ticket)
        line = self._manager.line
        if self._holdings.revocable:
            serve_fairly(line, line.groups(), self._manager.shares, claim, seen.__contains__)
        return effects

    def _still_there(self, promise: Promise) -> list[Holding]:
        return [holding for holding in promise.rounds[0] if holding in self._holdings and holding.recalled]

    def _apply(self, holds: Plan, ticket: Ticket, nodes: list[NodeView], evicted: Collection[Holding]) -> None:
        for holding in evicted:
            holds.evict(holding)
        for rank, node in enumerate(nodes):
            holds.promise(node, replace(ticket.request_at(rank), id=ticket.id))

    def _hedge(self, ticket: Ticket, promise: Promise, now: Instant) -> list[Effect]:
        rounds = promise.rounds
        is_overdue = now >= promise.made_at + _PATIENCE_S * len(rounds) and len(rounds) < _MAX_ROUNDS
        if len(promise.nodes) > 1 or not is_overdue or None not in rounds[0].values():
            return []
        found = self._victims.for_room(Claim(ticket.request, now, wants_others=True), 1, ())
        # Only what loses nothing is worth doing on the chance of being sooner.
        if not found or any(deadline_s is not None for deadline_s in found[1].values()):
            return []
        plan = Plan(self._manager)
        self._evict(plan, found[1])
        rounds.append(found[1])
        effects = plan.commit(ticket.name or ticket.id)
        plan.discard()
        return effects

    def _find_room(self, ticket: Ticket, claim: Claim, plan: Plan, barred: set[NodeView]) -> list[NodeView]:
        """A node for each rank of the minimum, or none."""
        if not ticket.parts:
            return self._room_for(ticket.gang or layout.ALONE, claim, plan, barred)
        nodes: list[NodeView] = []
        for part in ticket.parts:
            if not (found := self._room_for(layout.ALONE, replace(claim, request=part), plan, barred)):
                return []
            nodes += found
        return nodes

    def _room_for(self, gang: Gang, claim: Claim, plan: Plan, barred: set[NodeView]) -> list[NodeView]:
        request, shares = claim.request, self._manager.shares
        demand, count = request.shape.demand, layout.bundle(gang)
        if shares.would_borrow(request.account, demand, gang.minimum):
            return []
        while over := shares.over_cap(request.account, demand, gang.minimum):
            if not self._evict(plan, self._victims.for_cap(claim, over)):
                return []
        nodes: list[NodeView] = []
        while len(nodes) < gang.minimum:
            node = self._view.with_future_room(request.shape, count, barred)
            if node is None:
                node, evictions = self._victims.for_room(claim, count, barred) or (None, {})
                self._evict(plan, evictions)
            if node is None:
                return []
            for _ in range(count):
                plan.promise(node, request)
            nodes += [node] * count
            if gang.layout is Layout.STRICT_SPREAD:
                barred = barred | {node}
        return nodes

    def _evict(self, plan: Plan, evictions: Evictions) -> bool:
        for holding, deadline_s in evictions.items():
            plan.evict(holding, deadline_s)
        return bool(evictions)
