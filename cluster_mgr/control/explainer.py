"""Finds what a name stands for, and puts together why it waits or what it is doing."""

from collections import Counter

from cluster_mgr.control.node_registry import Registry
from cluster_mgr.control.queues import Queues
from cluster_mgr.manager import ClusterLeaseManager
from cluster_mgr.planning import wait_reasons as explain
from cluster_mgr.planning.planner import Planner
from cluster_mgr.scheduling.lease_table import Holdings
from cluster_mgr.scheduling.pending import Ticket, group_of
from cluster_mgr.workloads.actors.controller import Actor, Actors
from cluster_mgr.workloads.jobs.api import JobWindow, hold_up
from cluster_mgr.workloads.jobs.state import Job
from cluster_mgr.workloads.pools.controller import Pools
from cluster_mgr.workloads.services.controller import Services
from cluster_mgr.workloads.services.state import Service
from lease_core.model.leases import Instant
from lease_core.names import printable, some
from lease_core.quantities import format_duration


class Explainer:
    def __init__(
        self,
        manager: ClusterLeaseManager,
        holdings: Holdings,
        registry: Registry,
        planner: Planner,
        queues: Queues,
        jobs: JobWindow,
        actors: Actors,
        services: Services,
        pools: Pools,
    ) -> None:
        self._manager = manager
        self._view = manager.view
        self._holdings = holdings
        self._registry = registry
        self._planner = planner
        self._queues = queues
        self._jobs = jobs
        self._actors = actors
        self._services = services
        self._pools = pools

    def why(self, name: str, now: Instant) -> str:
        """Empty if the name is unknown."""
        if holding := self._holdings.find(name):
            if (actor := self._actors.live.get(name.rpartition(".")[0])) and actor.lease_id == name:
                return self._actor(actor, now)
            return explain.explain_holding(holding, self._registry.info(holding.info.node, now).drain, now)
        if ticket := self._manager.tickets.get(name):
            return self.waiting(ticket, now)
        if name in self._view.nodes:
            text = explain.explain_node(self._registry.info(name, now), self._holdings.on_node(name), now)
            stuck = (actor for actor in self._actors.live.values() if actor.node == name and actor.reason)
            text += "".join(printable(f" Actor {actor.spec.name or actor.spec.id}: {actor.reason}.") for actor in stuck)
            return text + (f" Room is held there for {some(held)}." if (held := self._planner.held_for(name)) else "")
        if job := self._jobs.find(name):
            return self._job(job, now)
        if actor := self._actors.find(name):
            return self._actor(actor, now)
        if service := self._services.services.get(name.partition("/")[0]):
            return self._service(service, name.partition("/")[2], now)
        return self._pools.why(name) or next(
            (explain.explain_queue(info) for info in self._queues.infos() if info.spec.name == name), ""
        )

    def _service(self, service: Service, ordinal: str, now: Instant) -> str:
        info = self._services.info(service, now)
        lines = [
            f"Service {info.name} is {info.state}, at revision {info.revision}{info.reason and ': '}{info.reason}."
        ]
        shown = [one for one in info.members if (str(one.ordinal) == ordinal if ordinal else one.state != "ready")]
        for one in shown[:10]:
            where = f" on {some(one.nodes)}" if one.nodes else ""
            lines.append(
                f"Member {one.ordinal} ({one.revision}) is {one.state}{where}{one.reason and ': '}{one.reason}."
            )
        tickets = (member.ticket for member in service.members.values() if ordinal in ("", str(member.ordinal)))
        ticket = next(filter(None, tickets), None)
        return "\n".join([*map(printable, lines), *([self.waiting(ticket, now)] if ticket else [])])

    def _actor(self, actor: Actor, now: Instant) -> str:
        name = f"Actor {actor.spec.name or actor.spec.id} ({actor.spec.class_name})"
        lines = [printable(f"{name} is {actor.state}{actor.reason and ': '}{actor.reason}.")]
        if holding := self._holdings.find(actor.lease_id):
            lines.append(explain.explain_holding(holding, self._registry.info(holding.info.node, now).drain, now))
        elif ticket := self._manager.tickets.get(actor.lease_id):
            lines.append(self.waiting(ticket, now))
        return "\n".join(lines)

    def _job(self, job: Job, now: Instant) -> str:
        info, lines = self._jobs.info(job, now), []
        if job.has_ended:
            code = "" if info.exit_code is None else f", with exit code {info.exit_code}"
            return printable(f"{job.id} has ended as {info.state}{code}{info.reason and ': '}{info.reason}.")
        if info.nodes:
            attempt = "" if info.items else f", in attempt {info.attempts}"
            lines.append(f"{job.id} is running on {some(info.nodes)}{attempt}.")
        if items := info.items:
            ended = f"{items.succeeded:,} have succeeded and {items.failed:,} have failed"
            lines.append(f"Of {items.total:,} items, {items.running:,} run, {ended}.")
        elif job.progress.reason:
            lines.append(
                printable(f"{'It is stopping' if job.progress.halted_as else 'Last time'}: {job.progress.reason}.")
            )
        for name in info.nodes:
            if drain := self._registry.info(name, now).drain:
                lines.append(f"{name} is draining{explain.deadline(drain)}.")
        if job.ticket:
            lines.append(self.waiting(job.ticket, now))
        elif cause := hold_up(job):
            lines.append(f"{job.id}: {cause}.")
        return "\n".join(lines)

    def waiting(self, ticket: Ticket, now: Instant) -> str:
        request, group, view = ticket.request, group_of(ticket), self._view
        lines = [
            f"{ticket.name or ticket.id} has waited {format_duration(now - ticket.since)} for {explain.wanted(group)}."
        ]
        if placed_on := view.by_link.get(ticket.sent_to):
            return f"{lines[0]} It has just been placed on {placed_on.name}."
        if impossible := explain.explain_impossible(group, self._manager):
            lines.append(f"It cannot run: {impossible}.")
            if request.infeasible_after_s is not None:
                left_s = max(0.0, ticket.since + request.infeasible_after_s - now)
                lines.append(f"It fails in {format_duration(left_s)} unless that changes.")
            return "\n".join(lines)
        if barrier := explain.explain_barrier(group, self._manager.shares):
            lines.append(f"It may not start yet: {barrier}.")
        obstacles: dict[str, list[str]] = {}
        for name, node in sorted(view.nodes.items()):
            if group.shape.node in ("", name):
                others = [other for other in self._planner.held_for(name) if other != (ticket.name or ticket.id)]
                obstacles.setdefault(explain.obstacle(group, node, view, others), []).append(name)
        lines += [f"  {some(names)}: {printable(obstacle)}" for obstacle, names in obstacles.items()]
        return "\n".join([*lines, *self._rivalry(ticket)])

    def _rivalry(self, ticket: Ticket) -> list[str]:
        shape, account, lines = ticket.request.shape, ticket.request.account, []
        there = (held for name in self._view.feasible(shape) for held in self._holdings.on_node(name))
        if holders := Counter(explain.who(held.info.account) for held in there):
            ranked = sorted(holders.items(), key=lambda pair: (-pair[1], pair[0]))
            lines.append("Leases there: " + some(f"{count} held by {who}" for who, count in ranked) + ".")
        taken = self._planner.promises.taken_for(ticket)
        for is_recall, words in (
            (True, "Recalled for it, and finishing a call"),
            (False, "Revoked for it, and in their grace"),
        ):
            names = [
                f"{h.info.id} on {h.info.node}" for h, within_s in taken.items() if (within_s is None) == is_recall
            ]
            if names:
                lines.append(f"{words}: {some(names)}.")
        reservation = self._planner.reservation
        if reservation.ticket is ticket and reservation.nodes:
            lines.append(
                f"Room is reserved for it on {some(dict.fromkeys(n.name for n in reservation.nodes))} as it comes free."
            )
        if len(self._manager.shares.queues) > 1:
            lines += [explain.explain_queue(info) for info in self._queues.infos() if info.spec.name == account.queue]
        if account.best_effort:
            lines.append("It is best-effort, so it gets only room that nothing else can use.")
        alike = self._manager.line.count_with_shape(shape)
        if rivals := sum(count for _, count in alike) - (ticket in self._manager.line):
            above = sum(n for other, n in alike if other.queue == account.queue and other.priority > account.priority)
            order = f"{above} of them at a higher priority" if above else "whoever holds least goes first"
            lines.append(f"{rivals} more like it {'waits' if rivals == 1 else 'wait'}; {order}.")
        return lines
