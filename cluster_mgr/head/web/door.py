"""The web port. What serves it is loaded at the first visit, as it is slow to import and most heads get none."""

import asyncio
import contextlib
import errno
import importlib
import socket

from cluster_mgr.coordinator import Coordinator
from cluster_mgr.head.own_host import host_to_dial
from cluster_mgr.head.web.keys import Keys
from cluster_mgr.service.host import Host
from cluster_mgr.service.process import StartupError
from lease_core.addresses import DEFAULT_PORT, DEFAULT_WEB_PORT, LOOPBACK, join_address, split_address
from lease_core.launch import HeadLaunch
from lease_core.messages import Dashboard
from lease_core.rpc.security import Security


class Door:
    def __init__(self, launch: HeadLaunch, security: Security) -> None:
        """Binds, and does not listen yet: a standby's mistakes must show at once, but it has nothing to serve."""
        if launch.dashboard:
            host, port = split_address("--dashboard", launch.dashboard, DEFAULT_WEB_PORT)
        else:
            host, port = LOOPBACK, DEFAULT_WEB_PORT * (split_address("--listen", launch.listen)[1] == DEFAULT_PORT)
        try:
            self._socket = _bind(host, port, is_a_must=bool(launch.dashboard))
        except OSError as error:
            cause = "the port is in use" if error.errno == errno.EADDRINUSE else str(error.strerror).lower()
            where = join_address(host, port)
            raise StartupError(f"cannot listen on {where}: {cause}; pick another with --dashboard") from None
        name = host_to_dial(host)
        self._tls = security.web_context(host, name)
        self._keys = Keys(launch.token)
        self.url = f"{'https' if self._tls else 'http'}://{join_address(name, self._socket.getsockname()[1])}"

    def find(self) -> Dashboard:
        return Dashboard(f"{self.url}/{self._keys.for_page()}/", f"{self.url}/{self._keys.for_metrics()}/metrics")

    def open(self) -> None:
        try:
            self._socket.listen()
        except OSError as error:
            raise StartupError(
                f"cannot listen on {self.url}: {error.strerror}; pick another with --dashboard"
            ) from None

    async def serve(self, head: Host, coordinator: Coordinator) -> None:
        loop, knocked = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._socket.fileno(), knocked.set)
        try:
            await knocked.wait()
        finally:
            loop.remove_reader(self._socket.fileno())
        await asyncio.to_thread(importlib.import_module, "cluster_mgr.head.web.site")
        from cluster_mgr.head.web.site import Site

        await Site(head, coordinator, self._keys).serve(self._socket, self._tls)


def _bind(host: str, port: int, is_a_must: bool) -> socket.socket:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, kind, _, _, target = min(found, key=lambda one: one[0] != socket.AF_INET)
    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.socket(family, kind))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(target)
        except OSError:
            if is_a_must:
                raise
            listener.bind((host, 0))
        on_failure.pop_all()
        return listener
