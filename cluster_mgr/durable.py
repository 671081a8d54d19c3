"""What the head keeps through a restart, and the effects that keep it."""

from dataclasses import dataclass

from cluster_mgr.asks import Asker
from lease_core.effects import Effect
from lease_core.messages import Message
from lease_core.nodes import Mark, NodeSpec, NodeState


@dataclass(frozen=True, slots=True)
class StoredNode:
    spec: NodeSpec
    state: NodeState
    mark: Mark
    message: str
    # Whether the mark was changed while the agent could not be told.
    mark_is_news: bool


@dataclass(frozen=True, slots=True)
class Save(Effect):
    name: str
    # None forgets the node.
    node: StoredNode | None


@dataclass(frozen=True, slots=True)
class AnswerWhenSaved(Effect):
    """Sent once every Save before it is durable. If one fails, the asker gets a refusal instead."""

    asker: Asker
    message: Message
