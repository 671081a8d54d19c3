"""Places requests on nodes, and sees each through to one final reply."""

from collections import Counter
from collections.abc import Iterable
from random import Random

from cluster_mgr.scheduling.cluster_view import NodeView, View
from cluster_mgr.scheduling.fair_share import Shares, serve_fairly
from cluster_mgr.scheduling.node_selection import Placer
from cluster_mgr.scheduling.pending import Ticket, WaitingLine
from lease_core import limits
from lease_core.effects import Effect, Link, Send
from lease_core.errors import ErrorCode
from lease_core.expiring_map import Recent
from lease_core.messages import Cancel, Failed, Forward, Granted, Request, Rules, Withdraw
from lease_core.model.leases import Instant, LeaseRequest
from lease_core.model.nodes import NodeLoad, NodeState
from lease_core.names import unknown

# After this many, the view is plainly stale, and the head's is better.
_MAX_REJECTIONS = 2
_DRAINED = (NodeState.DRAINING, NodeState.DRAINED, NodeState.LEFT)


class ClusterLeaseManager:
    """Agents and the head each have one. An agent's passes up to the head what it cannot place now."""

    def __init__(self, view: View, random: Random) -> None:
        self.view = view
        self.line = WaitingLine()
        # Only the head adds what nodes hold. Elsewhere, requests are served nearly by age alone.
        self.shares = Shares()
        self.tickets: dict[str, Ticket] = {}
        self.placer = Placer(view, random)
        self._head: Link = ""
        self.tickets_made = 0
        self._open_by_owner: Counter[str] = Counter()
        self._sent: dict[Link, dict[str, Ticket]] = {}
        self._awaited: dict[Link, dict[str, Ticket]] = {}
        self._proposed: dict[tuple[str, str], LeaseRequest] = {}
        # Where each grant came from, so that a repeat or a late cancel can follow it there.
        self._granted_by: Recent[str, Link] = Recent(limits.MAX_TOMBSTONES)
        self._cancelled: Recent[str, None] = Recent(limits.MAX_TOMBSTONES)
        self._rules = Rules()
        self._scheduled_version = -1

    @property
    def is_due(self) -> bool:
        """Whether `schedule` might do anything."""
        return bool(self.line) and self._scheduled_version != self.view.version

    def set_head(self, link: Link) -> None:
        self._head = link
        self._scheduled_version = -1

    def set_rules(self, rules: Rules) -> None:
        self._rules = rules
        self._scheduled_version = -1

    # From those who want leases

    def on_request(self, link: Link, message: Request, now: Instant, held_by: Link = "") -> list[Effect]:
        """`held_by` is the node that is known to have this id already, if any."""
        lease_id = message.request.id
        if lease_id in self._cancelled:
            return [Send(link, _cancelled(lease_id))]
        effects: list[Effect] = []
        ticket = self.tickets.get(lease_id)
        if ticket is None:
            owner = message.request.account.owner
            if (
                self.view.is_heads
                and not held_by
                and (queue := message.request.account.queue) not in self.shares.queues
            ):
                return [Send(link, Failed(lease_id, ErrorCode.NOT_FOUND, unknown("queue", queue, self.shares.queues)))]
            if self._open_by_owner[owner] >= limits.MAX_WAITING_REQUESTS:
                text = f"client {owner} has {limits.MAX_WAITING_REQUESTS:,} requests waiting, which is the limit"
                return [Send(link, Failed(lease_id, ErrorCode.LIMIT_EXCEEDED, text))]
            self._open_by_owner[owner] += 1
            self.tickets_made += 1
            ticket = self.tickets[lease_id] = Ticket(message.request, now - message.age_s, self.tickets_made)
            if holder := held_by or self._last_grantor(lease_id):
                effects.append(self._send(ticket, holder, now))
            else:
                self.queue_and_schedule_lease(ticket)
        ticket.reply_to[link] = None
        self._awaited.setdefault(link, {})[lease_id] = ticket
        return effects

    def on_cancel(self, link: Link, message: Cancel, held_by: Link = "") -> list[Effect]:
        lease_id = message.lease_id
        ticket = self.tickets.get(lease_id)
        if message.final:
            self._cancelled.put(lease_id, None)
        elif ticket:
            self._stop_awaiting(link, ticket)
            if ticket.reply_to:
                return []
        if ticket is None:
            # The cancel has crossed with the grant, or overtaken the request.
            holder = held_by or self._last_grantor(lease_id) or self._head
            return [self._withdraw(lease_id, holder, message.final)] if holder else []
        effects: list[Effect] = [self._withdraw(lease_id, ticket.sent_to, message.final)] if ticket.sent_to else []
        return effects + self.reply(ticket, _cancelled(lease_id))

    # From those who were asked for them

    def on_reply(self, link: Link, message: Granted | Failed) -> list[Effect]:
        ticket = self.tickets.get(message.lease_id)
        # A ticket that was taken back and sent elsewhere gets its reply from there.
        if ticket is None or ticket.sent_to != link:
            return []
        if isinstance(message, Granted):
            self._granted_by.put(ticket.id, link)
        return self.reply(ticket, message)

    def on_rejected(self, link: Link, lease_id: str) -> None:
        ticket = self.tickets.get(lease_id)
        if ticket and ticket.sent_to == link:
            ticket.rejections += 1
            self.queue_and_schedule_lease(ticket)

    def on_load(self, node: NodeView, load: NodeLoad, settled: Iterable[str] = ()) -> None:
        settled = list(settled)
        self.view.update(node, load, settled)
        for lease_id in settled:
            if request := self._proposed.pop((node.name, lease_id), None):
                self.shares.add(request.account, request.shape.demand, -1)

    def on_unreachable(self, node: NodeView) -> None:
        self.on_load(node, node.load, node.proposals)
        self.view.set_link(node, "")

    def on_link_closed(self, link: Link) -> list[Effect]:
        """Takes back what was sent on the link, and drops what only it waited for. No tombstones."""
        if link == self._head:
            self.set_head("")
        for ticket in list(self._sent.get(link, {}).values()):
            self.queue_and_schedule_lease(ticket)
        effects: list[Effect] = []
        for lease_id in list(self._awaited.get(link, ())):
            effects += self.on_cancel(link, Cancel(lease_id, final=False))
        return effects

    def on_time(self, now: Instant) -> None:
        self._granted_by.age(now)
        self._cancelled.age(now)
        self.shares.on_time(now)

    # Deciding

    def queue_and_schedule_lease(self, ticket: Ticket) -> None:
        """Puts a ticket in the line at its old age, for the pass that follows each batch of events."""
        if ticket.sent_to:
            _discard(self._sent, ticket.sent_to, ticket.id)
            ticket.sent_to = ""
        self.line.add(ticket)
        self._scheduled_version = -1

    def schedule(self, now: Instant) -> list[Effect]:
        """An agent's pass. The head's is the planner's."""
        if not self.is_due:
            return []
        effects: list[Effect] = []

        def serve(ticket: Ticket) -> bool:
            # Only the head knows which other nodes have the inputs.
            is_for_head = ticket.request.inputs and not self.placer.best_stocked(ticket.request)
            if self._head and (ticket.rejections >= _MAX_REJECTIONS or is_for_head):
                self.line.remove(ticket)
                effects.append(self._send(ticket, self._head, now))
                return True
            placed = self.place(ticket, now) if self._rules.allows(ticket.request.account) else []
            effects.extend(placed)
            return bool(placed)

        serve_fairly(self.line, self.line.groups(filter(self.view.has_room, self.line.shapes)), self.shares, serve)
        if self._head:
            for ticket in list(self.line):
                self.line.remove(ticket)
                effects.append(self._send(ticket, self._head, now))
        return effects + self.end_pass(now)

    def end_pass(self, now: Instant) -> list[Effect]:
        effects = self._fail_pinned_to_drained(now)
        self.view.prune(self.line.shapes)
        self._scheduled_version = self.view.version
        return effects

    def place(self, ticket: Ticket, now: Instant) -> list[Effect]:
        """Forwards a ticket from the line to a node that has room, or does nothing."""
        request = ticket.request
        # With no head, fenced work would only be killed.
        is_barred = request.shape.fenced and not self._head and not self.view.is_heads
        node = None if is_barred else self.placer.choose(request)
        if node is None:
            return []
        self.propose(node, request)
        self.shares.on_served(request.account)
        self.line.remove(ticket)
        return [self._send(ticket, node.link, now)]

    def propose(self, node: NodeView, request: LeaseRequest) -> bool:
        """Counts it in the view and the shares, until `on_load` settles it. False if it is counted already."""
        if (node.name, request.id) in self._proposed:
            return False
        self.view.propose(node, request.id, request.shape.demand)
        self._proposed[node.name, request.id] = request
        self.shares.add(request.account, request.shape.demand)
        return True

    def fail(self, ticket: Ticket, code: ErrorCode, why: str, now: Instant) -> list[Effect]:
        """For a ticket in the line. One job's failure can take another's ticket out."""
        if ticket not in self.line:
            return []
        if ticket.sponsor is None:
            return self.reply(ticket, Failed(ticket.id, code, why))
        self.line.remove(ticket)
        return ticket.sponsor.on_failed(ticket, why, now)

    def reply(self, ticket: Ticket, message: Granted | Failed) -> list[Effect]:
        """The one place where a client's ticket ends."""
        del self.tickets[ticket.id]
        owner = ticket.request.account.owner
        self._open_by_owner[owner] -= 1
        if not self._open_by_owner[owner]:
            del self._open_by_owner[owner]
        if ticket.sent_to:
            _discard(self._sent, ticket.sent_to, ticket.id)
        else:
            self.line.remove(ticket)
        links = list(ticket.reply_to)
        for link in links:
            self._stop_awaiting(link, ticket)
        return [Send(link, message) for link in links]

    def _fail_pinned_to_drained(self, now: Instant) -> list[Effect]:
        effects: list[Effect] = []
        for shape in [shape for shape in self.line.shapes if shape.node]:
            node = self.view.nodes.get(shape.node)
            if node and node.load.state in _DRAINED:
                state = "has left" if node.load.state is NodeState.LEFT else f"is {node.load.state}"
                text = f"the request is pinned to {node.name}, which {state}; prefer_node would let it move"
                for ticket in self.line.with_shape(shape):
                    effects += self.fail(ticket, ErrorCode.UNSCHEDULABLE, text, now)
        return effects

    def _last_grantor(self, lease_id: str) -> Link:
        link = self._granted_by.get(lease_id)
        return link if link and (link == self._head or link in self.view.by_link) else ""

    def _send(self, ticket: Ticket, link: Link, now: Instant) -> Send:
        ticket.sent_to = link
        self._sent.setdefault(link, {})[ticket.id] = ticket
        kind = Request if link == self._head else Forward
        return Send(link, kind(ticket.request, now - ticket.since))

    def _withdraw(self, lease_id: str, link: Link, final: bool) -> Send:
        return Send(link, Cancel(lease_id, final) if link == self._head else Withdraw(lease_id, final))

    def _stop_awaiting(self, link: Link, ticket: Ticket) -> None:
        if link in ticket.reply_to:
            del ticket.reply_to[link]
            _discard(self._awaited, link, ticket.id)


def _cancelled(lease_id: str) -> Failed:
    return Failed(lease_id, ErrorCode.CANCELLED, f"request {lease_id} was cancelled")


def _discard(tickets: dict[Link, dict[str, Ticket]], link: Link, lease_id: str) -> None:
    del tickets[link][lease_id]
    if not tickets[link]:
        del tickets[link]
