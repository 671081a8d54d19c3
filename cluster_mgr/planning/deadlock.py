"""Fails a nested request whose room is held by calls that are themselves waiting for nested work."""

from cluster_mgr.manager import ClusterLeaseManager
from cluster_mgr.scheduling.fair_share import with_slot
from cluster_mgr.scheduling.lease_table import Holding, Holdings
from cluster_mgr.scheduling.pending import Ticket
from lease_core.effects import Effect, log
from lease_core.errors import ErrorCode
from lease_core.model.leases import Instant
from lease_core.model.resources import Room
from lease_core.names import some

# Nodes report lazily, so a deadlock must be seen twice, this far apart.
_CHECK_EVERY_S = 0.5


class DeadlockWatch:
    def __init__(self, manager: ClusterLeaseManager, holdings: Holdings) -> None:
        self._manager = manager
        self._view = manager.view
        self._holdings = holdings
        self._check_at: Instant = 0.0
        self._suspected: set[Ticket] = set()

    def check(self, now: Instant) -> list[Effect]:
        if now < self._check_at:
            return []
        self._check_at = now + _CHECK_EVERY_S
        stuck, waiting = self._find() if self._holdings.blocked and self._manager.line else ({}, {})
        tickets = {ticket for parent in stuck for ticket in waiting.get(parent, ())}
        confirmed, self._suspected = tickets & self._suspected, tickets
        if not confirmed:
            return []
        # One parent's failure may be enough to let the others through.
        self._suspected = set()
        youngest = max(confirmed, key=Ticket.seniority)
        why = self._explain(youngest, stuck)
        effects: list[Effect] = [log("deadlock", lease=youngest.id, why=why)]
        for ticket in waiting[youngest.request.parent]:
            effects += self._manager.fail(ticket, ErrorCode.DEADLOCK, why, now)
        return effects

    def _find(self) -> tuple[dict[str, Holding], dict[str, list[Ticket]]]:
        """Takes every blocked parent to be stuck, and then strikes out those with a child that can get on."""
        stuck = {holding.info.id: holding for holding in self._holdings.blocked}
        waiting: dict[str, list[Ticket]] = {}
        children: dict[str, list[str]] = {}
        for ticket in self._manager.tickets.values():
            if ticket.request.parent in stuck:
                waiting.setdefault(ticket.request.parent, []).append(ticket)
        for holding in self._holdings:
            children.setdefault(holding.info.parent, []).append(holding.info.id)
        while True:
            rooms = self._rooms(stuck)
            free = [
                parent
                for parent in stuck
                if (parent not in waiting and parent not in children)
                or any(child not in stuck for child in children.get(parent, ()))
                or any(self._could_start(ticket, rooms, stuck) for ticket in waiting.get(parent, ()))
            ]
            if not free:
                return stuck, waiting
            for parent in free:
                del stuck[parent]

    def _rooms(self, stuck: dict[str, Holding]) -> dict[str, Room]:
        rooms: dict[str, Room] = {}
        for info in (holding.info for holding in stuck.values()):
            node = self._view.nodes[info.node]
            rooms[node.name] = rooms.get(node.name, node.spec.total).take(info.demand, node.devices(info.gpu_ids))
        return rooms

    def _could_start(self, ticket: Ticket, rooms: dict[str, Room], stuck: dict[str, Holding]) -> bool:
        """Once all else has ended, on any node that is known: one that is out of use may come back."""
        shape, feasible = ticket.request.shape, self._view.feasible(ticket.request.shape)
        fits = not feasible or any(name not in rooms or rooms[name].fits(shape.demand) for name in feasible)
        return bool(ticket.sent_to) or (fits and not self._over_cap(ticket, stuck))

    def _over_cap(self, ticket: Ticket, stuck: dict[str, Holding]) -> bool:
        queue = ticket.request.account.queue
        spec = self._manager.shares.queues.get(queue)
        if spec is None or not spec.cap:
            return False
        demands = [holding.info.demand for holding in stuck.values() if holding.info.account.queue == queue]
        amounts = [dict(with_slot(demand)) for demand in (ticket.request.shape.demand, *demands)]
        return any(name in amounts[0] and sum(each.get(name, 0) for each in amounts) > cap for name, cap in spec.cap)

    def _explain(self, ticket: Ticket, stuck: dict[str, Holding]) -> str:
        request, feasible = ticket.request, self._view.feasible(ticket.request.shape)
        rooms = self._rooms(stuck)
        lacks = sorted({name for node in feasible if node in rooms for name in rooms[node].lacks(request.shape.demand)})
        scarce = (
            f"the cap of queue {request.account.queue} is"
            if self._over_cap(ticket, stuck)
            else f"the {' and '.join(lacks)} are"
        )
        holders = some(f"{id} on {holding.info.node}" for id, holding in stuck.items())
        return (
            f"a call under lease {request.parent} waits for nested work that needs {request.shape.demand.describe()}, "
            f"but {scarce} taken by calls that are themselves waiting for nested work: {holders}. "
            "A waiting call lends only its CPUs"
        )
