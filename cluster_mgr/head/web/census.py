"""The whole cluster in a few sums, from what the nodes last reported."""

from collections import Counter
from dataclasses import dataclass, field

from cluster_mgr.coordinator import Coordinator
from cluster_mgr.jobs.job import Job
from lease_core.jobs import JobState
from lease_core.leases import Instant, LeaseState
from lease_core.nodes import GONE


@dataclass(slots=True)
class Census:
    # By state.
    nodes: Counter[str] = field(default_factory=Counter)
    leases: Counter[str] = field(default_factory=Counter)
    jobs: Counter[str] = field(default_factory=Counter)
    # By resource.
    total: Counter[str] = field(default_factory=Counter)
    used: Counter[str] = field(default_factory=Counter)
    longest_s: float = 0.0


def take(head: Coordinator, now: Instant) -> Census:
    count, nodes = Census(), head.view.nodes.values()
    count.nodes.update(node.load.state for node in nodes)
    # Most nodes are alike, and many are equally full.
    for (total, free), alike in Counter((n.spec.total, n.load.free) for n in nodes if n.load.state not in GONE).items():
        left = free.amounts()
        for name, amount in total.amounts().items():
            count.total[name] += alike * amount
            count.used[name] += alike * (amount - left.get(name, 0))
    count.leases.update(holding.info.state for holding in head.holdings)
    for oldest, leases in head.manager.line.census():
        count.leases[LeaseState.QUEUED] += leases
        count.longest_s = max(count.longest_s, now - oldest.since)
    count.jobs.update(map(state_of, head.board.jobs.values()))
    return count


def state_of(job: Job) -> JobState:
    is_running = job.running and any(item.attempt and item.attempt.is_committed for item in job.running.values())
    return JobState.RUNNING if is_running else job.progress.state
