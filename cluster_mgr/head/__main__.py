"""Runs the head. `leaselet head` and `LocalCluster` start it."""

import asyncio
import signal
import socket
import time
from random import Random

import structlog

from cluster_mgr.coordinator import Coordinator
from cluster_mgr.service import process
from cluster_mgr.service.host import Host
from cluster_mgr.service.server import Server
from lease_core.addresses import is_wildcard, join_address, split_address
from lease_core.launch import HeadLaunch


async def serve(launch: HeadLaunch) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    host_name, port = split_address("--listen", launch.listen)
    server = Server(host_name, port, launch.token)
    host = Host(Coordinator(Random(), time.monotonic()))
    await server.start(host)
    address = join_address(socket.gethostname() if is_wildcard(host_name) else host_name, server.port)
    structlog.get_logger().info("head serving", address=address)
    if launch.banner:
        print(launch.banner.replace("{address}", address), flush=True)
    process.announce(launch, address=address)
    await process.first_of(launch, stopped.wait(), host.tick())


if __name__ == "__main__":
    settings = HeadLaunch.take()
    process.run(settings, lambda: serve(settings))
