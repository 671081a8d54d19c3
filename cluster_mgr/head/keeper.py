"""Keeps the head's claim on the store, and writes to it in groups, off the loop's thread."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import structlog

from cluster_mgr.durable import AnswerWhenSaved, Save, StoredNode
from cluster_mgr.head.store import Deposed, Store, StoreError
from lease_core import limits
from lease_core.effects import Send
from lease_core.errors import ErrorCode
from lease_core.messages import Refused

_RENEW_EVERY_S = 1.0
_WATCH_EVERY_S = 0.2
# A head stops this long before a standby may start, which allows for clocks that run at different rates.
_MARGIN_S = 1.0


def _now() -> float:
    # Unlike the monotonic clock, it counts the time that the machine was suspended.
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Keeper:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._log = structlog.get_logger()
        self._leads_until = 0.0
        self._changes: dict[str, StoredNode | None] = {}
        self._waiting: list[AnswerWhenSaved] = []
        self._has_work = asyncio.Event()
        # One, so that a write that was given up on cannot overlap the next.
        self._thread = ThreadPoolExecutor(1)

    @property
    def is_leader(self) -> bool:
        """Judged by this machine's clock alone, from before the last renewal was sent."""
        return _now() < self._leads_until

    async def become_leader(self) -> None:
        """Waits until the active head has resigned, or has not renewed for the length of a term."""
        seen, seen_at, last_error = None, 0.0, ""
        while True:
            try:
                epoch, beat, is_held = row = await asyncio.to_thread(self._store.leader)
                if row != seen:
                    if seen is None and is_held and self._store.is_shared:
                        self._log.info("standing by", store=self._store.name)
                    seen, seen_at = row, _now()
                asked_at = _now()
                is_free = not is_held or not self._store.is_shared or asked_at - seen_at >= limits.HEAD_TERM_S
                if is_free and await asyncio.to_thread(self._store.take_over, epoch, beat):
                    self._renewed(asked_at)
                    return
            except StoreError as error:
                if not self._store.is_shared:
                    raise
                if last_error != (last_error := str(error)):
                    self._log.warning("standing by without the store", why=last_error)
            await asyncio.sleep(_WATCH_EVERY_S)

    def take(self, effect: Save | AnswerWhenSaved) -> None:
        if isinstance(effect, Save):
            self._changes[effect.name] = effect.node
        else:
            self._waiting.append(effect)
        self._has_work.set()

    async def keep(self, send: Callable[[Send], None]) -> None:
        """Returns when another head has taken over. What comes during one write all goes in the next."""
        failure = ""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_work.wait(), _RENEW_EVERY_S)
            self._has_work.clear()
            waiting, self._waiting = self._waiting, []
            try:
                await self._write()
                failure = ""
            except Deposed:
                self._leads_until = 0.0
                return
            except StoreError as error:
                if failure != (failure := str(error)):
                    self._log.error("cannot write to the store; trying again", why=failure)
            refusal = Refused(ErrorCode.STORE_FAILED, f"that is in force, but may not outlast a restart: {failure}")
            for answer in waiting:
                send(answer.asker.answer(refusal if failure else answer.message))

    async def until_lapsed(self) -> None:
        while self.is_leader:  # noqa: ASYNC110
            await asyncio.sleep(_WATCH_EVERY_S)

    async def resign(self) -> None:
        """Spares a standby the wait."""
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_RENEW_EVERY_S):
                await self._write()
                self._leads_until = 0.0
                await asyncio.get_running_loop().run_in_executor(self._thread, self._store.resign)

    async def _write(self) -> None:
        changes, self._changes = self._changes, {}
        if changes or self._store.is_shared:
            asked_at = _now()
            try:
                await asyncio.get_running_loop().run_in_executor(self._thread, self._store.write, changes)
            except BaseException:
                self._changes = changes | self._changes
                raise
            if self.is_leader:
                self._renewed(asked_at)

    def _renewed(self, asked_at: float) -> None:
        self._leads_until = asked_at + limits.HEAD_TERM_S - _MARGIN_S if self._store.is_shared else math.inf
