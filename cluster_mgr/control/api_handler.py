"""Answers the questions and orders that reach the head, or passes them to the node concerned."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from cluster_mgr.control.event_log import Chronicle
from cluster_mgr.control.explainer import Explainer
from cluster_mgr.control.node_registry import Registry
from cluster_mgr.control.queues import Queues
from cluster_mgr.manager import ClusterLeaseManager
from cluster_mgr.planning.drain_preview import preview_drain
from cluster_mgr.planning.planner import Planner
from cluster_mgr.scheduling.lease_table import Holdings
from cluster_mgr.scheduling.pending import Ticket
from cluster_mgr.store_effects import AnswerWhenSaved
from cluster_mgr.workloads.actors.controller import ActorAsk, Actors
from cluster_mgr.workloads.jobs.api import JobAsk, JobWindow
from cluster_mgr.workloads.jobs.controller import Board
from cluster_mgr.workloads.pools.controller import Pools
from cluster_mgr.workloads.services.controller import ServiceAsk, Services
from lease_core import messages as m
from lease_core.effects import Effect, Link, Send
from lease_core.errors import ErrorCode
from lease_core.model.leases import GRANTED, Instant, LeaseInfo, LeaseState
from lease_core.model.nodes import GONE, DrainReason
from lease_core.names import unknown
from lease_core.request_reply import Asker, AskRelay

# A node that takes longer is listed as it last reported.
_POLL_TIMEOUT_S = 1.0

Order = m.Drain | m.Cordon | m.Uncordon


@dataclass(slots=True)
class _Pending:
    asker: Asker
    message: m.Message
    poll: int
    awaited: list[str]
    give_up_at: Instant


class Desk:
    """Nodes report lazily, so a question first polls them: people must see what they have just done."""

    def __init__(
        self,
        manager: ClusterLeaseManager,
        registry: Registry,
        holdings: Holdings,
        planner: Planner,
        board: Board,
        queues: Queues,
        actors: Actors,
        services: Services,
        pools: Pools,
        chronicle: Chronicle,
        now: Instant,
    ) -> None:
        self._manager = manager
        self._nodes = manager.view.nodes
        self._registry = registry
        self._holdings = holdings
        self._planner = planner
        self._board = board
        self._queues = queues
        self.jobs = JobWindow(board, manager, now)
        self.explainer = Explainer(manager, holdings, registry, planner, queues, self.jobs, actors, services, pools)
        self._services = services
        self._actors = actors
        self._chronicle = chronicle
        self._pending: list[_Pending] = []
        # For nodes that cannot be reached just now, and will soon be back or lost.
        self._held_orders: list[tuple[Asker, Order]] = []
        self._polls = 0
        self._relay = AskRelay()

    @property
    def is_waiting(self) -> bool:
        return bool(self._pending or self._held_orders)

    def on_ask(self, asker: Asker, message: m.Message, now: Instant) -> list[Effect]:
        if isinstance(message, ServiceAsk):
            return self._services.on_ask(asker, message, now)
        if isinstance(message, m.ReadLogs) and (read := self._services.read_logs(asker, message)):
            return [read]
        if isinstance(message, ActorAsk):
            return self._actors.on_ask(asker, message, now)
        if isinstance(message, JobAsk):
            return self.jobs.on_ask(asker, message, now)
        match message:
            case m.SetQueue() | m.DeleteQueue():
                if refusal := self._queues.refusal(message):
                    return [asker.answer(refusal)]
                # Once a node has answered the poll, it has the new rules too.
                return self._queues.change(message) + self._poll(asker, message, self._nodes, now)
            case m.Drain() | m.Cordon() | m.Uncordon():
                return self._order(asker, message, now)
            case m.Hello():
                return [asker.answer(m.Welcome("", "", ()))]
            case m.ReadEvents():
                return [asker.answer(self._chronicle.read_events(message))]
            case m.Durably():
                return [AnswerWhenSaved(asker, message.message)]
            case m.Renew() | m.Return() if self.link_holding(message.lease_id):
                return [self._answer(asker, message, now)]
            case m.ListNodes(names=names) if names:
                return self._poll(asker, message, names, now)
            case m.ListLeases(node=node) if node:
                return self._poll(asker, message, [node], now)
            case _:
                return self._poll(asker, message, self._nodes, now)

    def on_answer(self, link: Link, answer: m.Answer) -> list[Effect]:
        asked = self._relay.on_answer(link, answer)
        return [_acknowledge(*asked, answer.message)] if asked else []

    def on_link_closed(self, link: Link, now: Instant) -> list[Effect]:
        self.jobs.on_link_closed(link)
        self._services.on_link_closed(link)
        unanswered = self._relay.on_link_closed(link)
        return [effect for asker, message in unanswered for effect in self.on_ask(asker, message, now)]

    def answer_polled(self, now: Instant) -> list[Effect]:
        held, self._held_orders = self._held_orders, []
        effects = [effect for asker, order in held for effect in self._order(asker, order, now)]
        waiting, self._pending = self._pending, []
        for pending in waiting:
            while pending.awaited and self._registry.has_answered(pending.awaited[-1], pending.poll):
                pending.awaited.pop()
            if pending.awaited and now < pending.give_up_at:
                self._pending.append(pending)
            else:
                effects.append(self._answer(pending.asker, pending.message, now))
        return effects + self.jobs.advance(now)

    def link_holding(self, lease_id: str) -> Link:
        holding = self._holdings.find(lease_id)
        return self._nodes[holding.info.node].link if holding else ""

    def _poll(self, asker: Asker, message: m.Message, names: Iterable[str], now: Instant) -> list[Effect]:
        self._polls += 1
        awaited = [name for name in names if name in self._nodes and self._nodes[name].link]
        self._pending.append(_Pending(asker, message, self._polls, awaited, now + _POLL_TIMEOUT_S))
        return [Send(self._nodes[name].link, m.Poll(self._polls)) for name in awaited]

    def _order(self, asker: Asker, order: Order, now: Instant) -> list[Effect]:
        node = self._nodes.get(order.node)
        if node is None:
            return [asker.answer(self._unknown_node(order.node))]
        if node.link:
            return [self._relay.pass_on(asker, order, node.link)]
        if node.load.state not in GONE:
            self._held_orders.append((asker, order))
            return []
        self._registry.on_order(node.name, order)
        return [_acknowledge(asker, order, m.NodeList((self._registry.info(node.name, now),)))]

    def _answer(self, asker: Asker, message: m.Message, now: Instant) -> Effect:
        match message:
            case m.Renew() | m.Return() if link := self.link_holding(message.lease_id):
                return self._relay.pass_on(asker, message, link)
            case m.Renew() | m.Return() if held := self._holdings.find(message.lease_id):
                return asker.answer(m.Refused(ErrorCode.UNAVAILABLE, f"node {held.info.node} is not answering"))
            case m.Renew():
                return asker.answer(m.no_such_lease(message.lease_id))
            case m.Return():
                return asker.answer(m.Done())
            case m.ListNodes():
                return asker.answer(self._list_nodes(message.names, now))
            case m.ListLeases():
                return asker.answer(self._list_leases(message.node, now))
            case m.SetQueue() | m.DeleteQueue():
                return AnswerWhenSaved(asker, m.QueueList(tuple(self._queues.infos())))
            case m.ListQueues():
                return asker.answer(m.QueueList(tuple(self._queues.infos())))
            case m.PreviewDrain():
                return asker.answer(self._preview(message.names))
            case m.ListSpans():
                return asker.answer(self._chronicle.list_spans(message, now))
            case m.Why():
                return asker.answer(self._why(message.id, now))
            case _:
                return asker.answer(m.Refused(ErrorCode.INVALID, f"{type(message).__name__} is not a question"))

    def _list_nodes(self, names: tuple[str, ...], now: Instant) -> m.Message:
        for name in names:
            if name not in self._nodes:
                return self._unknown_node(name)
        infos = (self._registry.info(name, now) for name in sorted(set(names or self._nodes)))
        return m.NodeList(tuple(replace(info, held_for=self._planner.held_for(info.spec.name)) for info in infos))

    def _list_leases(self, node: str, now: Instant) -> m.Message:
        if node and node not in self._nodes:
            return self._unknown_node(node)
        leases = [holding.aged(now) for holding in (self._holdings.on_node(node) if node else self._holdings)]
        if not node:
            tickets = self._manager.tickets.values()
            leases += [_queued(ticket, now) for ticket in tickets if not self._holdings.find(ticket.id)]
            leases += [_queued(job.ticket, now) for job in self._board.jobs.values() if job.ticket]
            members = (member for service in self._services.services.values() for member in service.members.values())
            leases += [_queued(member.ticket, now) for member in members if member.ticket]
        # Not by age alone: a grant's is short by its report's time in transit, so a later request can seem older.
        return m.LeaseList(tuple(sorted(leases, key=lambda info: (info.state not in GRANTED, -info.age_s))))

    def _preview(self, names: tuple[str, ...]) -> m.Message:
        for name in names:
            if name not in self._nodes:
                return self._unknown_node(name)
        return m.MoveList(tuple(preview_drain(set(names), self._manager, self._holdings, self._board.attempts.job_of)))

    def _why(self, name: str, now: Instant) -> m.Message:
        if text := self.explainer.why(name, now):
            return m.Explanation(text)
        lists = "`leaselet jobs`, `leases`, `actors`, `nodes` and `queues` list them"
        return m.Refused(
            ErrorCode.NOT_FOUND,
            f"{name!r} is no job, live lease, waiting request, actor, service, pool, node or queue; {lists}",
        )

    def _unknown_node(self, name: str) -> m.Refused:
        return m.Refused(ErrorCode.NOT_FOUND, unknown("node", name, self._nodes))


def _acknowledge(asker: Asker, asked: m.Message, answer: m.Message) -> Effect:
    """An order that leaves a mark is acknowledged only once the mark is stored."""
    is_passing = isinstance(asked, m.Drain) and asked.reason is not DrainReason.MAINTENANCE
    is_passing |= isinstance(asked, m.Cordon) and asked.until_exit
    return AnswerWhenSaved(asker, answer) if isinstance(asked, Order) and not is_passing else asker.answer(answer)


def _queued(ticket: Ticket, now: Instant) -> LeaseInfo:
    request = ticket.request
    name, age_s = ticket.name or ticket.id, now - ticket.since
    return LeaseInfo(name, LeaseState.QUEUED, "", request.account, request.kind, request.shape, (), age_s)
