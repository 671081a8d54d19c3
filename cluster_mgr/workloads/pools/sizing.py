"""Splits a budget of devices between elastic pools, by the work that each has left."""

import heapq
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple


class Need(NamedTuple):
    remaining: float
    # How much of the budget one member takes.
    size: int
    least: int
    most: int


def ratios(needs: Sequence[Need]) -> list[Fraction]:
    """Exact, so that ties are ties."""
    weights = [Fraction(need.remaining) * need.size for need in needs]
    total = sum(weights)
    return [weight / total if total else weight for weight in weights]


def size_pools(budget: int, needs: Sequence[Need]) -> list[int]:
    """How many members each is to have. They are given oldest first."""
    members, left, targets = [0] * len(needs), budget, ratios(needs)
    hungry = [pool for pool, target in enumerate(targets) if target]
    # Everyone's first member comes before anyone's minimum.
    for floors in ([1] * len(needs), [need.least for need in needs]):
        for pool in hungry:
            more = max(0, min(min(floors[pool], needs[pool].most) - members[pool], left // needs[pool].size))
            members[pool], left = members[pool] + more, left - more * needs[pool].size

    def turn(pool: int) -> tuple[Fraction, Fraction, int]:
        gap = targets[pool] - Fraction(members[pool] * needs[pool].size, budget)
        return -gap / targets[pool], -gap, pool

    turns = sorted(map(turn, hungry)) if left > 0 else []
    while turns:
        pool = heapq.heappop(turns)[2]
        if needs[pool].size <= left and members[pool] < needs[pool].most:
            members[pool], left = members[pool] + 1, left - needs[pool].size
            heapq.heappush(turns, turn(pool))
    return members
