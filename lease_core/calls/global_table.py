"""The globals that an executor has pickled, and which of them owns each object that they share."""

import builtins
import gc
from collections.abc import Container, Iterable, Iterator

from lease_core.calls import module_state, modules, script
from lease_core.calls.definitions import Borrowed, DefinitionPickler, has_identity
from lease_core.calls.module_watcher import watcher
from lease_core.calls.modules import main_globals
from lease_core.calls.notes import explain_unpicklable
from lease_core.calls.pickling import ALL_NAMES
from lease_core.calls.pieces import ASSIGNED, Piece, Round, Travel
from lease_core.calls.unsent import Unsent
from lease_core.errors import LimitExceeded

_BUILTINS = vars(builtins)
_MISSING = object()


class GlobalTable:
    """Keeps a piece for each global that calls have used, and makes a new one only when the value has changed.

    Pieces are found by name, and by the objects that they own. A piece whose name has been given another value stays,
    nameless, for as long as others borrow from it. Needs and loans never form a cycle: a piece is finished after
    those that it depends on, and takes by value whatever it reaches of a piece that is still open.
    """

    def __init__(self, ids: Iterator[int]) -> None:
        self._ids = ids
        self._pieces: dict[Piece, None] = {}
        self._named: dict[str, Piece] = {}
        self._owners: dict[int, Piece] = {}
        self._ever_sent: set[str] = set()

    def gather(self, names: Iterable[str], round: Round) -> None:
        """Adds these globals to the round, with all that they use."""
        # What code only reads is gathered here, while no piece is open, so it can close no cycle.
        round.unread += names
        for name in round.unread:
            self.gather_one(name, round)
        round.unread.clear()

    def gather_one(self, name: str, round: Round) -> None:
        """Leaves what its code reads in `round.unread`."""
        old = self._named.get(name)
        if old in round.current:
            return
        value = main_globals().get(name, _MISSING) if name[0] != "<" else _pseudo_global(name, old)
        if old and old.value is value:
            self._refresh(old, round)
            return
        if old:
            self._unbind(old, round)
        if value is _MISSING or type(value) is Unsent:
            if name not in _BUILTINS or name in self._ever_sent:
                round.absent[name] = None
        elif name != "__builtins__":
            self._add(Piece.of(value, name), old, round)

    def resume(self, definition_ids: Container[object]) -> Round:
        """A round in which these count as checked."""
        round = Round()
        round.current = {piece: None for piece in self._pieces if piece.definition.id in definition_ids}
        return round

    def function_piece(self, function: object, old: Piece | None, round: Round) -> Piece:
        """Gathers the globals that it uses, too. It borrows like any other, but is not kept here, so lends nothing."""
        piece = old if old and self._is_current(old, function, round) else None
        piece = piece or self._pickle(Piece.of(None, ""), function, round)
        self.gather((), round)
        # Its defaults or its closure may share objects with the globals that it reads.
        if not self._owners.keys().isdisjoint(piece.copied_ids):
            piece = self._pickle(Piece.of(None, ""), function, round)
            self.gather((), round)
        return piece

    # Checking

    def _refresh(self, old: Piece, round: Round) -> Piece:
        if old in round.current:
            return old
        if self._is_current(old, old.value, round) and old in self._pieces:
            round.current[old] = None
            return old
        self._remove(old)
        return self._add(Piece.of(old.value, old.name, old.attribute), old, round)

    def _is_current(self, piece: Piece, value: object, round: Round) -> bool:
        if piece.needs or piece.lenders:
            if round.open and not set(piece.needs).isdisjoint(round.open_names()):
                return False
            with round.opening(piece):
                for name in piece.needs:
                    self.gather_one(name, round)
                if any(self._refresh_lender(lender, round) is not lender for lender in piece.lenders):
                    return False
        if not piece.is_unchanged(value, round.most_bytes):
            return False
        round.unread += piece.reads
        return True

    def _refresh_lender(self, lender: Piece, round: Round) -> Piece | None:
        """None if it can lend nothing now."""
        if lender not in self._pieces or lender in round.open:
            return None
        if lender.attribute and modules.attributes.find(lender.value) != lender.attribute:
            self._remove(lender)
            return None
        if lender.name.isidentifier() and main_globals().get(lender.name, _MISSING) is not lender.value:
            self._take_name(lender)
        try:
            return self._refresh(lender, round)
        except Exception:
            # The call may use nothing of what is wrong with it. If it does, its own pickle will fail.
            self._remove(lender)
            return None

    # Pickling

    def _add(self, piece: Piece, old: Piece | None, round: Round) -> Piece:
        self._pickle(piece, piece.value, round)
        # After a reload, the same bytes can name another function.
        is_same = old and (old.definition.blob, old.reloads) == (piece.definition.blob, piece.reloads)
        if old and is_same and old not in self._pieces:
            piece.definition = old.definition
        else:
            first_id = (old.definition.first_id or old.definition.id) if old and old.value is piece.value else 0
            piece.definition = piece.definition._replace(id=next(self._ids), first_id=first_id)
        # Only an open piece can still own any of these. It will borrow them once it is pickled anew.
        for rival in {self._owners[key] for key in self._owners.keys() & piece.positions.keys()}:
            self._remove(rival)
        self._owners.update(dict.fromkeys(piece.positions, piece))
        self._pieces[piece] = round.current[piece] = None
        if piece.name:
            self._named[piece.name] = piece
            self._ever_sent.add(piece.name)
        return piece

    def _pickle(self, piece: Piece, value: object, round: Round) -> Piece:
        """Tries again until it has borrowed all that belongs elsewhere."""
        watcher.check_sources()
        with round.opening(piece):
            while True:
                pickler = self._attempt(piece, value, round)
                for name in pickler.needs:
                    self.gather_one(name, round)
                own = pickler.own_objects()
                if piece.value is value and id(value) not in piece.borrowed and has_identity(value, is_constant=True):
                    own[id(value)] = value
                if not (foreign := pickler.foreign | self._foreign_among(own, value, round)):
                    break
                for obj in _outermost(foreign):
                    self._borrow(piece, obj, round)
        piece.needs, piece.inlined = tuple(pickler.needs), tuple(pickler.met)
        if piece.value is value:
            piece.positions = {id(value): 0} if own.pop(id(value), _MISSING) is not _MISSING else {}
            piece.export(own if piece.has_contents else {}, round.most_bytes)
        else:
            piece.copied_ids = own.keys() - {id(value)}
        piece.definition = piece.definition._replace(blob=pickler.finish(piece.exports))
        piece.reads = (*pickler.reads, *piece.inlined)
        piece.fingerprint = piece.take_fingerprint(value)
        round.unread += piece.reads
        return piece

    def _attempt(self, piece: Piece, value: object, round: Round) -> DefinitionPickler:
        pickler = DefinitionPickler(piece.description, round.open_names(), round.most_bytes)
        if id(value) not in piece.borrowed and has_identity(value, True) and self._is_foreign(value, value, round):
            # Spares a pickle of all that is in it.
            return pickler
        try:
            pickler.write_value(piece.content(value), piece.borrowed, lambda obj: self._is_foreign(obj, value, round))
            return pickler
        except Exception as error:
            if pickler.foreign or self._foreign_among(pickler.own_objects(), value, round):
                # The fault may lie within one of those.
                return pickler
            # Each worker has its own of a module's lock or connection. What `multiprocessing` refuses with a
            # RuntimeError was meant to be shared.
            is_per_process = piece.attribute is not None and not isinstance(error, (RuntimeError, LimitExceeded))
            if is_per_process and piece.travel is not Travel.OWN:
                piece.travel, piece.borrowed, piece.lenders = Travel.OWN, {}, ()
                return self._attempt(piece, value, round)
            explain_unpicklable(error, piece.description)
            raise

    def _is_foreign(self, obj: object, value: object, round: Round) -> bool:
        """Whether the innermost open piece, whose value is given, has to borrow the object."""
        if obj is value and round.open[-1].value is not value:
            # A call's function goes by its name or by value.
            return False
        if owner := self._owners.get(id(obj)):
            return owner not in round.open
        attribute = module_state.owner_of(obj)
        return attribute is not None and str(attribute) not in round.open_names()

    def _foreign_among(self, objects: dict[int, object], value: object, round: Round) -> dict[int, object]:
        suspects = (self._owners.keys() & objects.keys()) | modules.attributes.candidates(objects.keys())
        listed = objects.items() if suspects else ()
        return {key: obj for key, obj in listed if key in suspects and self._is_foreign(obj, value, round)}

    def _borrow(self, piece: Piece, obj: object, round: Round) -> None:
        """Does nothing if its owner turns out to have it no longer."""
        if owner := self._owners.get(id(obj)):
            self._refresh_lender(owner, round)
        elif attribute := module_state.owner_of(obj):
            if outdated := self._named.get(str(attribute)):
                self._remove(outdated)
            self._add(Piece.of(obj, str(attribute), attribute), None, round)
        if (lender := self._owners.get(id(obj))) and lender in round.current:
            piece.borrowed[id(obj)] = Borrowed(obj, lender.definition.id, lender.positions[id(obj)])
            piece.lenders += () if lender in piece.lenders else (lender,)

    # Forgetting

    def _unbind(self, old: Piece, round: Round) -> None:
        if not old.positions:
            self._remove(old)
            return
        in_use = {*round.open, *round.current, *(lender for piece in self._pieces for lender in piece.lenders)}
        self._take_name(old) if old in in_use else self._remove(old)
        for piece in [piece for piece in self._pieces if not piece.name and piece not in in_use]:
            self._remove(piece)

    def _take_name(self, piece: Piece) -> None:
        del self._named[piece.name]
        piece.definition = piece.definition._replace(name="")

    def _remove(self, piece: Piece) -> None:
        if piece in self._pieces:
            del self._pieces[piece]
            self._named.pop(piece.name, None)
            for key in piece.positions:
                del self._owners[key]


def _pseudo_global(name: str, old: Piece | None) -> object:
    if name.startswith(ASSIGNED):
        holder, attribute = module_state.holder_of(*name.removeprefix(ASSIGNED).split(":"))
        return vars(holder)[attribute]
    names = (found for found in list(main_globals()) if not found.startswith("__"))
    value = tuple(names) if name == ALL_NAMES else script.derived_classes()
    return old.value if old and old.value == value else value


def _outermost(objects: dict[int, object]) -> list[object]:
    """A borrowed container brings what is in it. If any of that is also used directly, the next attempt finds it."""
    inner = set(map(id, gc.get_referents(*objects.values())))
    first = next(iter(objects))
    return [obj for key, obj in objects.items() if key == first or key not in inner]
