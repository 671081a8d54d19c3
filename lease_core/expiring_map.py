"""A mapping that forgets its older entries, by count and, if it is told the time, by age."""

from typing import Generic, TypeVar

from lease_core import limits

_K = TypeVar("_K")
_V = TypeVar("_V")


class ExpiringMap(Generic[_K, _V]):
    """Two generations, of which the older is dropped whole: entries then need no time or links of their own."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._young: dict[_K, _V] = {}
        self._old: dict[_K, _V] = {}
        self._turn_at: float | None = None

    def __contains__(self, key: _K) -> bool:
        return key in self._young or key in self._old

    def get(self, key: _K) -> _V | None:
        return self._young.get(key, self._old.get(key))

    def pop(self, key: _K) -> _V | None:
        return self._young.pop(key, self._old.pop(key, None))

    def put(self, key: _K, value: _V) -> None:
        self._young[key] = value
        if 2 * len(self._young) >= self._most:
            self._turn()

    def age(self, now: float) -> None:
        if self._turn_at is not None and now >= self._turn_at:
            self._turn()
        if self._turn_at is None:
            self._turn_at = now + limits.TOMBSTONE_S

    def _turn(self) -> None:
        self._young, self._old, self._turn_at = {}, self._young, None
