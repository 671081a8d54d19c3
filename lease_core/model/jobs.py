"""Jobs: commands that the head sees through, alone, as a gang, or as an array."""

import signal
from enum import StrEnum

from msgspec import Struct

from lease_core import limits
from lease_core.errors import LimitExceeded
from lease_core.model.field_types import Count, Seconds
from lease_core.model.job_arrays import Array
from lease_core.model.leases import LeaseRequest
from lease_core.names import unknown

# Exit codes that Leaselet gives in a command's place, as `timeout` and shells do.
EXIT_TIME_LIMIT, EXIT_OWN_FAILURE, EXIT_CANNOT_RUN, EXIT_NOT_FOUND, EXIT_SIGNAL = 124, 125, 126, 127, 128


class Layout(StrEnum):
    PACK = "pack"
    SPREAD = "spread"
    STRICT_PACK = "strict_pack"
    STRICT_SPREAD = "strict_spread"


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


ENDED = frozenset({JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED})


class Command(Struct, frozen=True):
    """In bytes, as a file's name need not be valid text."""

    argv: tuple[bytes, ...]
    # NAME=VALUE, with a NUL between one and the next.
    env: bytes = b""
    cwd: bytes = b""
    signal: str = "TERM"
    # It starts only once a client has attached to it, and ends when that client goes.
    is_attached: bool = False
    has_terminal: bool = False
    # The blob to unpack and run in, instead of `cwd`. It is among the request's inputs.
    workdir: str = ""
    # None leaves it the agent's.
    umask: Count | None = None

    def variables(self) -> dict[bytes, bytes]:
        entries = (entry.partition(b"=") for entry in self.env.split(b"\0"))
        return {name: value for name, _, value in entries if name}


class Gang(Struct, frozen=True):
    """Ranks that start together or not at all. Each has the same shape."""

    size: Count
    minimum: Count
    layout: Layout = Layout.PACK
    # With STRICT_SPREAD, how many ranks each node gets.
    per_node: Count = 1

    @staticmethod
    def of(nodes: int, ranks: int, min_ranks: int, layout: Layout) -> "Gang | None":
        """From what a user asked for, where 0 is "not given". None for a plain command."""
        size = ranks or nodes
        if not size:
            if min_ranks:
                raise ValueError("min_ranks needs ranks or nodes")
            return None
        if size > limits.MAX_RANKS:
            raise LimitExceeded(f"the gang has {size:,} ranks; the limit is {limits.MAX_RANKS:,}")
        if min_ranks > size:
            raise ValueError(f"min_ranks is {min_ranks}, but the gang has only {size} ranks")
        if not nodes:
            return Gang(size, min_ranks or size, layout)
        if size % nodes:
            raise ValueError(f"{size} ranks do not divide evenly over {nodes} nodes")
        per_node = size // nodes
        if layout is Layout.STRICT_PACK and nodes > 1:
            raise ValueError(f"layout strict_pack puts every rank on one node, so it cannot have {nodes} nodes")
        if layout is Layout.STRICT_SPREAD and per_node > 1:
            raise ValueError(f"layout strict_spread gives each rank a node, so {size} ranks need {size} nodes")
        if min_ranks % per_node:
            raise ValueError(f"min_ranks must be a multiple of {per_node}, the ranks on each node")
        return Gang(size, min_ranks or size, Layout.STRICT_SPREAD, per_node)


class JobSpec(Struct, frozen=True):
    # The submitter's own, so that a repeated submission joins the first.
    key: str
    name: str
    command: Command
    # For each rank.
    request: LeaseRequest
    gang: Gang | None = None
    array: Array | None = None
    after: tuple[str, ...] = ()
    retries: Count = 3


class RankInfo(Struct, frozen=True):
    lease_id: str
    node: str
    address: str


class ItemCounts(Struct, frozen=True):
    total: Count
    running: Count
    succeeded: Count
    failed: Count


class JobInfo(Struct, frozen=True):
    id: str
    name: str
    user: str
    queue: str
    argv: tuple[bytes, ...]
    state: JobState
    exit_code: int | None
    attempts: Count
    nodes: tuple[str, ...]
    reason: str
    age_s: Seconds
    items: ItemCounts | None = None
    # Of an attached job's running attempt.
    ranks: tuple[RankInfo, ...] = ()


class LogChunk(Struct, frozen=True):
    item: Count
    attempt: Count
    rank: Count
    # How much that rank had printed before, on both streams. A jump shows what was rotated away.
    offset: Count
    stderr: bool
    payload: bytes


def signal_name(value: object) -> str:
    """Such as `USR1`, from any usual way of naming it. Names travel, since numbers differ between machines."""
    if isinstance(value, bool) or not isinstance(value, (str, int)):
        raise TypeError(f"signal must be a name such as 'TERM', not {value!r}")
    names = {str(known.value): known.name.removeprefix("SIG") for known in signal.Signals}
    text = str(int(value)) if isinstance(value, int) else value.strip().upper().removeprefix("SIG")
    if (name := names.get(text, text)) not in names.values():
        raise ValueError(unknown("signal", text[:20], names.values()))
    return name
