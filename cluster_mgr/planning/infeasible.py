"""Fails requests that no known node could ever fit, once they have waited for one to join."""

from cluster_mgr.explain import explain_infeasible
from cluster_mgr.line import Ticket
from cluster_mgr.manager import ClusterLeaseManager
from lease_core.effects import Effect, log
from lease_core.errors import ErrorCode
from lease_core.leases import Instant
from lease_core.messages import Failed

_CHECK_EVERY_S = 0.05


class InfeasibleWatch:
    def __init__(self, manager: ClusterLeaseManager, started_at: Instant) -> None:
        self._manager = manager
        self._started_at = started_at
        self._check_at = started_at

    def check(self, now: Instant) -> list[Effect]:
        if now < self._check_at:
            return []
        self._check_at = now + _CHECK_EVERY_S
        effects: list[Effect] = []
        view, line = self._manager.view, self._manager.line
        for shape in [shape for shape in line.shapes if not view.feasible(shape)]:
            if overdue := [ticket for ticket in line.with_shape(shape) if self._is_overdue(ticket, now)]:
                text = explain_infeasible(shape, view)
                for ticket in overdue:
                    effects.append(log("request infeasible", lease=ticket.id, why=text))
                    effects += self._manager.reply(ticket, Failed(ticket.id, ErrorCode.INFEASIBLE, text))
        return effects

    def _is_overdue(self, ticket: Ticket, now: Instant) -> bool:
        patience_s = ticket.request.infeasible_after_s
        # A request can be older than this head, whose nodes need time to come back.
        return patience_s is not None and now >= max(ticket.since, self._started_at) + patience_s
