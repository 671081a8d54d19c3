"""Feeds each agent's view. Nodes are split into cells, and an agent hears only of its own."""

from collections.abc import Callable
from dataclasses import dataclass, field

from cluster_mgr.scheduling.cluster_view import View
from lease_core import limits
from lease_core.effects import Effect, Send
from lease_core.messages import Peers
from lease_core.model.leases import Instant
from lease_core.model.nodes import NodeInfo

_FEED_EVERY_S = 0.05


@dataclass(slots=True, eq=False)
class _Cell:
    members: dict[str, None] = field(default_factory=dict)
    changed: dict[str, None] = field(default_factory=dict)
    newcomers: set[str] = field(default_factory=set)


class Cells:
    def __init__(self, view: View, info_of: Callable[[str], NodeInfo]) -> None:
        self._view = view
        self._info_of = info_of
        self._cells: list[_Cell] = []
        self._cell_of: dict[str, _Cell] = {}
        self._due: dict[_Cell, None] = {}
        self._feed_at: Instant = 0.0

    @property
    def is_due(self) -> bool:
        return bool(self._due)

    def join(self, name: str) -> None:
        cell = self._cell_of.get(name) or next((c for c in self._cells if len(c.members) <= limits.MAX_PEERS), None)
        if cell is None:
            self._cells.append(cell := _Cell())
        self._cell_of[name] = cell
        cell.members[name] = None
        cell.newcomers.add(name)
        self.on_changed(name, urgent=True)

    def leave(self, name: str) -> None:
        self.on_changed(name, urgent=True)
        if cell := self._cell_of.pop(name, None):
            del cell.members[name]

    def on_changed(self, name: str, urgent: bool) -> None:
        if cell := self._cell_of.get(name):
            cell.changed[name] = None
            self._due[cell] = None
            if urgent:
                self._feed_at = 0.0

    def feed(self, now: Instant) -> list[Effect]:
        if not self._due or now < self._feed_at:
            return []
        self._feed_at = now + _FEED_EVERY_S
        effects: list[Effect] = []
        for cell in self._due:
            changed = [name for name in cell.changed if name in self._view.nodes]
            delta = Peers(tuple(map(self._info_of, changed)))
            whole = Peers(tuple(map(self._info_of, cell.members)), complete=True) if cell.newcomers else delta
            for name in cell.members:
                if (link := self._view.nodes[name].link) and (name in cell.newcomers or changed != [name]):
                    effects.append(Send(link, whole if name in cell.newcomers else delta))
            cell.changed, cell.newcomers = {}, set()
        self._due = {}
        return effects
