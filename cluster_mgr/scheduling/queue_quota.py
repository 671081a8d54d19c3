"""Splits one resource between queues, by weight, within their guarantees and caps."""

from collections.abc import Sequence
from typing import NamedTuple


class QueueDemand(NamedTuple):
    weight: float
    guarantee: float
    # The lower of its demand and its cap.
    limit: float


def divide(total: float, wants: Sequence[QueueDemand]) -> list[float]:
    """Each gets weight times a common level, but no less than its floor and no more than its limit."""
    floors = [min(want.guarantee, want.limit) for want in wants]
    if sum(want.limit for want in wants) <= total:
        return [want.limit for want in wants]
    if sum(floors) >= total:
        return [floor and floor * total / sum(floors) for floor in floors]

    def at(level: float) -> list[float]:
        return [min(max(want.weight * level, floor), want.limit) for want, floor in zip(wants, floors, strict=True)]

    # The sum is straight between the levels at which some queue leaves its floor or meets its limit.
    bends = sorted({bound / w.weight for w, floor in zip(wants, floors, strict=True) for bound in (floor, w.limit)})
    low, high = 0, len(bends) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if sum(at(bends[middle])) < total else (low, middle)
    below, above = sum(at(bends[low])), sum(at(bends[high]))
    return at(bends[low] + (bends[high] - bends[low]) * (total - below) / (above - below))
