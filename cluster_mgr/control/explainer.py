"""Finds what a name stands for, and puts together why it waits or what it is doing."""

from collections import Counter
from collections.abc import Iterator

from cluster_mgr.control.node_registry import NodeRegistry
from cluster_mgr.control.queues import Queues
from cluster_mgr.manager import ClusterLeaseManager
from cluster_mgr.planning import wait_reasons
from cluster_mgr.planning.planner import Planner
from cluster_mgr.scheduling.lease_table import LeaseTable
from cluster_mgr.scheduling.pending import PendingRequest, group_of
from cluster_mgr.workloads.actors.controller import Actor, ActorController
from cluster_mgr.workloads.jobs.api import JobApi, hold_up
from cluster_mgr.workloads.jobs.state import Job
from cluster_mgr.workloads.pools.controller import PoolController
from cluster_mgr.workloads.services.controller import ServiceController
from cluster_mgr.workloads.services.state import Service
from lease_core.model.leases import Instant
from lease_core.names import printable, some
from lease_core.quantities import format_duration


class Explainer:
    def __init__(
        self,
        manager: ClusterLeaseManager,
        lease_table: LeaseTable,
        registry: NodeRegistry,
        planner: Planner,
        queues: Queues,
        jobs: JobApi,
        actors: ActorController,
        services: ServiceController,
        pools: PoolController,
    ) -> None:
        self._manager = manager
        self._view = manager.view
        self._lease_table = lease_table
        self._registry = registry
        self._planner = planner
        self._queues = queues
        self._jobs = jobs
        self._actors = actors
        self._services = services
        self._pools = pools

    def why(self, name: str, now: Instant) -> str:
        """Empty if the name is unknown. Users may give one name to things of several kinds; each is then explained."""
        if holding := self._lease_table.find(name):
            if (actor := self._actors.live.get(name.rpartition(".")[0])) and actor.lease_id == name:
                return self._actor(actor, now)
            return wait_reasons.explain_holding(holding, self._registry.info(holding.info.node, now).drain, now)
        if pending := self._manager.pending_requests.get(name):
            return self.waiting(pending, now)
        return "\n".join(filter(None, self._each_named(name, now)))

    def _each_named(self, name: str, now: Instant) -> Iterator[str]:
        if name in self._view.nodes:
            yield self._node(name, now)
        if job := self._jobs.find(name):
            yield self._job(job, now)
        if actor := self._actors.find(name):
            yield self._actor(actor, now)
        service_name, _, ordinal = name.partition("/")
        if service := self._services.find(service_name):
            yield self._service(service, ordinal, now)
        yield self._pools.why(name)
        if name in self._manager.shares.queues:
            yield from (wait_reasons.explain_queue(info) for info in self._queues.infos() if info.spec.name == name)

    def _node(self, name: str, now: Instant) -> str:
        text = wait_reasons.explain_node(self._registry.info(name, now), self._lease_table.on_node(name), now)
        stuck = (actor for actor in self._actors.live.values() if actor.node == name and actor.reason)
        text += "".join(printable(f" Actor {actor.spec.name or actor.spec.id}: {actor.reason}.") for actor in stuck)
        return text + (f" Room is held there for {some(held)}." if (held := self._planner.held_for(name)) else "")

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
        pending_requests = (
            member.pending for member in service.members.values() if ordinal in ("", str(member.ordinal))
        )
        pending = next(filter(None, pending_requests), None)
        return "\n".join([*map(printable, lines), *([self.waiting(pending, now)] if pending else [])])

    def _actor(self, actor: Actor, now: Instant) -> str:
        name = f"Actor {actor.spec.name or actor.spec.id} ({actor.spec.class_name})"
        lines = [printable(f"{name} is {actor.state}{actor.reason and ': '}{actor.reason}.")]
        if holding := self._lease_table.find(actor.lease_id):
            lines.append(wait_reasons.explain_holding(holding, self._registry.info(holding.info.node, now).drain, now))
        elif pending := self._manager.pending_requests.get(actor.lease_id):
            lines.append(self.waiting(pending, now))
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
                lines.append(f"{name} is draining{wait_reasons.deadline(drain)}.")
        if job.pending:
            lines.append(self.waiting(job.pending, now))
        elif cause := hold_up(job):
            lines.append(f"{job.id}: {cause}.")
        return "\n".join(lines)

    def waiting(self, pending: PendingRequest, now: Instant) -> str:
        request, group, view = pending.request, group_of(pending), self._view
        waited = format_duration(now - pending.since)
        lines = [f"{pending.name or pending.id} has waited {waited} for {wait_reasons.wanted(group)}."]
        if placed_on := view.by_link.get(pending.sent_to):
            return f"{lines[0]} It has just been placed on {placed_on.name}."
        if impossible := wait_reasons.explain_impossible(group, self._manager):
            lines.append(f"It cannot run: {impossible}.")
            if request.infeasible_after_s is not None:
                left_s = max(0.0, pending.since + request.infeasible_after_s - now)
                lines.append(f"It fails in {format_duration(left_s)} unless that changes.")
            return "\n".join(lines)
        if barrier := wait_reasons.explain_barrier(group, self._manager.shares):
            lines.append(f"It may not start yet: {barrier}.")
        obstacles: dict[str, list[str]] = {}
        for name, node in sorted(view.nodes.items()):
            if group.shape.node in ("", name):
                others = [other for other in self._planner.held_for(name) if other != (pending.name or pending.id)]
                obstacles.setdefault(wait_reasons.obstacle(group, node, view, others), []).append(name)
        lines += [f"  {some(names)}: {printable(obstacle)}" for obstacle, names in obstacles.items()]
        return "\n".join([*lines, *self._rivalry(pending)])

    def _rivalry(self, pending: PendingRequest) -> list[str]:
        shape, account, lines = pending.request.shape, pending.request.account, []
        there = (held for name in self._view.feasible(shape) for held in self._lease_table.on_node(name))
        if holders := Counter(wait_reasons.who(held.info.account) for held in there):
            ranked = sorted(holders.items(), key=lambda pair: (-pair[1], pair[0]))
            lines.append("Leases there: " + some(f"{count} held by {who}" for who, count in ranked) + ".")
        taken = self._planner.nominations.taken_for(pending)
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
        if reservation.pending is pending and reservation.nodes:
            lines.append(
                f"Room is reserved for it on {some(dict.fromkeys(n.name for n in reservation.nodes))} as it comes free."
            )
        if len(self._manager.shares.queues) > 1:
            lines += [
                wait_reasons.explain_queue(info) for info in self._queues.infos() if info.spec.name == account.queue
            ]
        if account.best_effort:
            lines.append("It is best-effort, so it gets only room that nothing else can use.")
        alike = self._manager.line.count_with_shape(shape)
        if rivals := sum(count for _, count in alike) - (pending in self._manager.line):
            above = sum(n for other, n in alike if other.queue == account.queue and other.priority > account.priority)
            order = f"{above} of them at a higher priority" if above else "whoever holds least goes first"
            lines.append(f"{rivals} more like it {'waits' if rivals == 1 else 'wait'}; {order}.")
        return lines
