"""Says in words why a request waits or fails, and what a lease or a node is doing."""

from collections import Counter

from cluster_mgr.holdings import Holding, Holdings
from cluster_mgr.line import Ticket, WaitingLine
from cluster_mgr.view import NodeView, View, is_feasible
from lease_core.labels import unmatched
from lease_core.leases import Account, Instant, LeaseKind, LeaseState, Shape
from lease_core.names import printable, some, unknown
from lease_core.nodes import DrainProgress, NodeInfo, NodeSpec, NodeState
from lease_core.quantities import format_duration
from lease_core.resources import UNIT, Demand, Room, describe_amount

_NOT_GRANTING = {
    NodeState.ALIVE: "not answering",
    NodeState.CORDONED: "cordoned; uncordon to use",
    NodeState.DRAINING: "draining",
    NodeState.DRAINED: "drained; uncordon to use",
    NodeState.LEFT: "left the cluster",
    NodeState.LOST: "lost",
}
_NOUNS = {"cpus": "CPUs", "gpus": "GPUs"}


def explain_infeasible(shape: Shape, view: View) -> str:
    specs = [view.nodes[name].spec for name in sorted(view.nodes)]
    if not specs:
        return "no node has joined the cluster; start one with `leaselet agent`"
    if shape.node:
        if shape.node not in view.nodes:
            return "the request is pinned to " + unknown("node", shape.node, view.nodes)
        specs = [view.nodes[shape.node].spec]
    labelled = [spec for spec in specs if not unmatched(shape.selectors, spec.labels)]
    if not labelled:
        nearest = min(specs, key=lambda spec: len(unmatched(shape.selectors, spec.labels)))
        has = ", ".join(f"{key}={value}" for key, value in nearest.labels if key in dict(shape.selectors))
        wanted = " and ".join(f"{key}={selector}" for key, selector in shape.selectors)
        return printable(f"no node's labels match {wanted}; the nearest, {nearest.name}, has {has or 'no such label'}")
    if large_enough := [spec for spec in labelled if spec.total.fits(shape.demand)]:
        theirs = some(f"{spec.name} runs Python {spec.python}" for spec in large_enough)
        return f"functions from Python {shape.python} need a node with Python {shape.python}, but {theirs}"
    largest = max(labelled, key=lambda spec: _coverage(shape.demand, spec))
    which = "the largest with those labels" if shape.selectors else "the largest"
    which = "the pinned one" if shape.node else which
    return f"no node has {shape.demand.describe()}: {which}, {largest.name}, has {_having(largest.total, shape.demand)}"


def explain_waiting(
    ticket: Ticket, view: View, line: WaitingLine, holdings: Holdings, recalled: list[Holding], now: Instant
) -> str:
    request, shape = ticket.request, ticket.request.shape
    lines = [f"{ticket.id} has waited {format_duration(now - ticket.since)} for {shape.demand.describe()}."]
    if placed_on := view.by_link.get(ticket.sent_to):
        return f"{lines[0]} It has just been placed on {placed_on.name}."
    if not view.feasible(shape):
        lines.append(f"It cannot run: {explain_infeasible(shape, view)}.")
        if request.infeasible_after_s is not None:
            left_s = max(0.0, ticket.since + request.infeasible_after_s - now)
            lines.append(f"It fails in {format_duration(left_s)} unless a node that fits joins.")
        return "\n".join(lines)
    obstacles: dict[str, list[str]] = {}
    for name, node in sorted(view.nodes.items()):
        if shape.node in ("", name):
            obstacles.setdefault(_obstacle(shape, node, view), []).append(name)
    lines += [f"  {some(names)}: {printable(obstacle)}" for obstacle, names in obstacles.items()]
    holders = Counter(_who(held.info.account) for name in view.feasible(shape) for held in holdings.on_node(name))
    if holders:
        ranked = sorted(holders.items(), key=lambda pair: (-pair[1], pair[0]))
        lines.append("Leases there: " + some(f"{count} held by {who}" for who, count in ranked) + ".")
    if recalled:
        names = some(f"{held.info.id} on {held.info.node}" for held in recalled)
        lines.append(f"Recalled for it, and finishing a call: {names}.")
    if others := len(line.with_shape(shape)) - 1:
        lines.append(f"{others} more like it {'waits' if others == 1 else 'wait'}; whoever holds least goes first.")
    return "\n".join(lines)


def explain_holding(holding: Holding, drain: DrainProgress | None, now: Instant) -> str:
    info = holding.info
    age = format_duration(now - holding.since)
    if info.state in (LeaseState.FETCHING, LeaseState.STARTING):
        awaited = "its inputs" if info.state is LeaseState.FETCHING else "a worker to start"
        return f"{info.id} was requested {age} ago, is placed on {info.node}, and waits for {awaited}."
    held = f"It has held {info.demand.describe()} for {age}, for {_who(info.account)}."
    text = f"{info.id} is {info.state} on {info.node}. {held}"
    if info.state is LeaseState.REVOKING and (drain or holding.recalled):
        cause = f"Its node is draining{_deadline(drain)}" if drain else "It was recalled for someone who holds less"
        until = "its running call ends" if info.kind is LeaseKind.EXECUTOR else "its owner returns it"
        text += f"\n{cause}. It ends when {until}."
    return text


def explain_node(info: NodeInfo, held: list[Holding], now: Instant) -> str:
    name, state = info.spec.name, info.load.state
    text = f"{name} has left" if state is NodeState.LEFT else f"{name} is {state}"
    if info.drain:
        note = f" ({printable(info.drain.message)})" if info.drain.message else ""
        text += f", reason {info.drain.reason}{note}{_deadline(info.drain) if state is NodeState.DRAINING else ''}"
    if state is NodeState.LOST:
        text += ": its agent died or fell silent"
    if not held:
        return f"{text}. It holds no leases."
    leases = (
        f"{h.info.id} ({h.info.state} for {_who(h.info.account)}, {format_duration(now - h.since)} old)" for h in held
    )
    return f"{text}. It holds {some(leases, 10)}."


def _obstacle(shape: Shape, node: NodeView, view: View) -> str:
    if not is_feasible(shape, node.spec):
        if failed := unmatched(shape.selectors, node.spec.labels):
            return f"labels do not match {' and '.join(failed)}"
        if not node.spec.total.fits(shape.demand):
            return f"too small, with {_having(node.spec.total, shape.demand)}"
        return f"runs Python {node.spec.python}, not {shape.python}"
    if not view.takes_grants(node):
        return _NOT_GRANTING[node.load.state]
    if short := node.load.free.lacks(shape.demand):
        return f"not enough free {' or '.join(_NOUNS.get(name, name) for name in short)}"
    return "its free room is promised to another request"


def _coverage(demand: Demand, spec: NodeSpec) -> list[float]:
    """How near the node comes, in its scarcest resource first."""
    have = spec.total.amounts()
    return sorted(have.get(name, 0) / amount for name, amount in [*demand.amounts(), ("slots", UNIT)])


def _having(room: Room, demand: Demand) -> str:
    amounts = room.amounts()
    return " and ".join(describe_amount(name, amounts.get(name, 0)) for name in room.lacks(demand))


def _who(account: Account) -> str:
    return printable(f"{account.user}, client {account.owner}")


def _deadline(drain: DrainProgress) -> str:
    if drain.deadline_s is None:
        return ", with no deadline"
    return f", with {format_duration(drain.deadline_s)} to the deadline"
