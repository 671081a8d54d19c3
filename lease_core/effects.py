"""What state machines ask their shells to do. Each machine adds effects of its own to these."""

from dataclasses import dataclass
from enum import Enum

from lease_core.messages import Message

# Names a link within one process.
Link = str


class Pace(Enum):
    """How soon a machine wants its next pass."""

    # It has no work, and keeps time only for heartbeats and the like.
    QUIET = "quiet"
    BUSY = "busy"
    # Its last pass stopped early, to let messages in.
    BEHIND = "behind"


class Effect:
    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Send(Effect):
    """Lost if the link has closed; the machine hears of that in an event of its own."""

    link: Link
    message: Message


@dataclass(frozen=True, slots=True)
class CloseLink(Effect):
    link: Link


@dataclass(frozen=True, slots=True)
class Log(Effect):
    event: str
    fields: dict[str, object]


def log(event: str, **fields: object) -> Log:
    return Log(event, fields)
