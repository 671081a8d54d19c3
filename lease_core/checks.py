"""Checks what arrives on a link before any state machine sees it. Raises as the checks in `names` do."""

from lease_core import limits
from lease_core import messages as m
from lease_core.labels import check_labels, check_selectors
from lease_core.leases import LeaseRequest
from lease_core.names import check_name, check_text
from lease_core.nodes import NodeSpec
from lease_core.resources import BUILT_IN, UNIT, Demand


def check_message(message: m.Message) -> None:
    """The codec has already seen to it that each duration is finite and not negative."""
    match message:
        case m.Calls() | m.Ack():
            pass
        case m.Request() | m.Forward():
            _check_request(message.request)
        case m.Cancel() | m.Withdraw():
            check_name("lease_id", message.lease_id)
        case m.Drain():
            check_text("message", message.message)
        case m.Ask():
            check_message(message.message)
        case m.Register():
            _check_spec(message.spec)
            check_message(message.status)
            if message.status.node != message.spec.name:
                raise ValueError("a node can register only itself")
        case m.Status():
            for info in message.leases:
                _check_demand(info.demand)
                if info.node != message.node:
                    raise ValueError("a node can report only its own leases")


def _check_request(request: LeaseRequest) -> None:
    check_name("lease_id", request.id)
    check_selectors(dict(request.shape.selectors))
    _check_demand(request.shape.demand)
    for name in filter(None, (request.shape.node, request.prefer_node)):
        check_name("node", name)
    for text in (request.account.user, request.account.owner, request.account.holder, request.shape.python):
        check_text("a name in the request", text, limits.MAX_NAME_CHARS)
    if request.inputs:
        raise ValueError("no node can fetch inputs")


def _check_demand(demand: Demand) -> None:
    if any(amount < 0 for _, amount in demand.amounts()) or (demand.gpus > UNIT and demand.gpus % UNIT):
        raise ValueError(f"{demand} is no demand that a node could meet")
    if len(demand.custom) > limits.MAX_PAIRS or any(check_name("a resource", n) in BUILT_IN for n, _ in demand.custom):
        raise ValueError("the custom resources are too many, or have a built-in name")


def _check_spec(spec: NodeSpec) -> None:
    check_name("name", spec.name)
    check_labels(dict(spec.labels))
    if len(spec.gpu_ids) != len(spec.total.gpus) or min(spec.total.amounts().values()) < 0:
        raise ValueError(f"the totals of {spec.name} make no sense")
