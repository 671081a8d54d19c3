"""Runs the head. `leaselet head` and `LocalCluster` start it."""

if __name__ == "__main__":
    from lease_core.fast_imports import hasten_imports

    hasten_imports()

import asyncio
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from random import Random

import structlog

from cluster_mgr.control.head_state import Coordinator
from cluster_mgr.head.advertised_address import host_to_dial
from cluster_mgr.head.store.schema import Store, StoreError
from cluster_mgr.head.store.sqlite import SqliteStore
from cluster_mgr.head.store.writer import Keeper
from cluster_mgr.head.web.listener import Door
from cluster_mgr.objects.directory import DeleteBlob
from cluster_mgr.store_effects import StoreEffect, UnreadableRow
from lease_core.addresses import join_address, split_address
from lease_core.auth.tls import Security
from lease_core.effects import Effect, Link, Send
from lease_core.messages import Answer, Ask, FindDashboard, Message
from lease_core.process_config import HeadLaunch
from lease_core.server import daemon as process
from lease_core.server.blob_store import BlobFolder
from lease_core.server.daemon import StartupError
from lease_core.server.driver import Host
from lease_core.server.grpc_server import Server, check_port

_REOPEN_EVERY_S = 1.0


class _Head(Host):
    def __init__(
        self, coordinator: Coordinator, keeper: Keeper, delete_blob: Callable[[str], None], door: Door
    ) -> None:
        super().__init__(coordinator)
        self._keeper = keeper
        self._delete_blob = delete_blob
        self._door = door

    def receive(self, link: Link, message: Message) -> None:
        if type(message) is Ask and type(message.message) is FindDashboard:
            self.carry_out(Send(link, Answer(message.number, self._door.find())))
        else:
            super().receive(link, message)

    def carry_out(self, effect: Effect) -> None:
        if isinstance(effect, StoreEffect):
            self._keeper.take(effect)
        elif isinstance(effect, DeleteBlob):
            if self._keeper.is_leader:
                self._delete_blob(effect.blob_id)
        # Checked for each message, since a head that wakes from a freeze has events waiting.
        elif not isinstance(effect, Send) or self._keeper.is_leader:
            super().carry_out(effect)

    def order(self, message: Message) -> None:
        """From the head itself, so the answer goes nowhere."""
        self.receive("", Ask(0, message))


async def serve(launch: HeadLaunch) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    try:
        with ExitStack() as cleanup:
            await process.first_of(launch, stopped.wait(), _lead(launch, stopped, cleanup))
    except StoreError as error:
        raise StartupError(str(error)) from None
    if launch.scratch and os.getppid() != launch.parent_pid:
        shutil.rmtree(launch.scratch, ignore_errors=True)


async def _lead(launch: HeadLaunch, stopped: asyncio.Event, cleanup: ExitStack) -> None:
    host_name, port = split_address("--listen", launch.listen)
    # A standby does not listen, so that agents pass it by at once. Its mistakes must show now, though.
    check_port(host_name, port)
    # Now, as a lookup can be slow, and a term is short.
    security, public_host = Security(launch.token), host_to_dial(host_name)
    credentials, door = security.server_credentials(host_name), Door(launch, security)
    store = await _open_store(launch)
    keeper = Keeper(store)
    await keeper.become_leader()
    blobs = _open_blobs(launch, cleanup)
    saved = replace(store.load(), blobs=sorted(blobs.sizes))
    try:
        coordinator = Coordinator(Random(), time.monotonic(), saved, time.time() - time.monotonic())
    except UnreadableRow as error:
        raise store.damaged(str(error)) from None
    head = _Head(coordinator, keeper, blobs.delete, door)
    blobs.on_stored = lambda blob_id: coordinator.blobs.on_stored(blob_id, time.monotonic())
    server = Server(host_name, port, launch.token, credentials)
    door.open()
    await server.start(head, blobs)
    address = join_address(public_host, server.port)
    structlog.get_logger().info(
        "head serving", address=address, store=store.name, tls=credentials is not None, dashboard=door.url
    )
    if launch.banner:
        print(launch.banner.replace("{address}", address), flush=True)
    process.announce(launch, address=address)
    process.at_exit.append(keeper.resign)
    await process.first_of(
        launch,
        head.tick(),
        keeper.keep(head.carry_out, head.order),
        keeper.until_lapsed(),
        door.serve(head, coordinator),
    )
    if not keeper.is_leader and not stopped.is_set():
        structlog.get_logger().warning("no longer the active head; starting again as a standby")
        # A new process has nothing left that it could act on.
        again = replace(launch, ready_fd=None, banner="", is_restart=True)
        os.execve(sys.executable, sys.orig_argv, again.environment())


def _open_blobs(launch: HeadLaunch, cleanup: ExitStack) -> BlobFolder:
    folder = launch.blob_folder or (launch.store and f"{launch.store}.blobs")
    try:
        path = Path(folder or cleanup.enter_context(tempfile.TemporaryDirectory(prefix="leaselet-")))
        return BlobFolder(path, launch.blob_bytes, "the head's blob folder", is_durable=bool(folder))
    except OSError as error:
        raise StartupError(f"cannot keep blobs in {folder}: {error.strerror}; see --blob-dir") from None


async def _open_store(launch: HeadLaunch) -> Store:
    if launch.store is None or "://" not in launch.store:
        return SqliteStore(Path(launch.store) if launch.store else None)
    if not launch.store.startswith(("postgresql://", "postgres://")):
        raise StartupError("--store takes a file's path, or a URL that starts with postgresql://")
    try:
        from cluster_mgr.head.store.postgres import PostgresStore
    except ImportError:
        raise StartupError('a PostgreSQL store needs the extra: pip install ".[postgres]"') from None
    while True:
        try:
            return await asyncio.to_thread(PostgresStore, launch.store)
        except StoreError as error:
            # It may well be the database's absence that ended this head's term.
            if not launch.is_restart:
                raise
            structlog.get_logger().warning("standing by without the store", why=str(error))
        await asyncio.sleep(_REOPEN_EVERY_S)


if __name__ == "__main__":
    settings = HeadLaunch.take()
    process.run(settings, lambda: serve(settings))
