"""The agent's shell: its links to the head and to peers, its workers, and its exit."""

import asyncio
import contextlib
import time

import grpc
import structlog

from cluster_mgr.service.host import Host
from cluster_mgr.service.outbox import Outbox
from cluster_mgr.service.process import StartupError
from lease_core import limits
from lease_core import messages as m
from lease_core.effects import Effect, Link, Send
from lease_core.errors import ErrorCode
from lease_core.launch import AgentLaunch
from lease_core.rpc.auth import credentials
from lease_core.rpc.channels import CLIENT_OPTIONS, interpret
from lease_core.rpc.gen.leaselet_internal_pb2_grpc import LinksStub
from local_mgr.effects import AttachWorker, HaltCalls, StartWorker, StopWorker, WarnWorker
from node_agent.node import HEAD, Exit, Node
from node_agent.peers import peer_address
from node_agent.shortcuts import Shortcuts
from node_agent.spawner import Spawner
from node_agent.workers import Workers

_FIRST_REDIAL_S, _LAST_REDIAL_S = 0.02, 1.0
# A client that holds the GIL hangs up late, and leaving before it does could lose its last results.
_GOODBYE_S = 120.0


class Agent(Host):
    def __init__(self, node: Node, spawner: Spawner, launch: AgentLaunch) -> None:
        super().__init__(node)
        self.joined = asyncio.Event()
        self.shortcuts = Shortcuts(self)
        self._node = node
        self._launch = launch
        self._workers = Workers(node, spawner, launch, self.apply)
        self._has_left = asyncio.Event()
        self._link_closed = asyncio.Event()
        self._dials: set[asyncio.Task[object]] = set()
        # Links on which workers have sent results.
        self._served: set[Outbox] = set()
        self._refusal: m.Refused | None = None

    def receive(self, link: Link, message: m.Message) -> None:
        if isinstance(message, (m.Calls, m.TakeBack)):
            relay = self._workers.by_lease.get(message.lease_id)
            if relay and relay.serves(self.links.get(link)):
                relay.relay(message) if isinstance(message, m.Calls) else relay.take_back()
        elif isinstance(message, (m.Goodbye, m.Refused)):
            if link == HEAD and isinstance(message, m.Refused):
                self._refusal = message
            self.close_link(link, self.links[link])
        else:
            if message == m.Hello(m.PROTOCOL, self._node.spec.machine):
                self.shortcuts.offer(link, self.links[link])
            super().receive(link, message)
            if isinstance(message, m.Registered):
                structlog.get_logger().info(
                    "joined the cluster", head=self._launch.head, address=self._node.spec.address
                )
                self.joined.set()

    def close_link(self, link: Link, outbox: Outbox) -> None:
        super().close_link(link, outbox)
        self._served.discard(outbox)
        self._link_closed.set()

    def carry_out(self, effect: Effect) -> None:
        relays = self._workers.relays
        match effect:
            case Send(link=link):
                if link not in self.links and (address := peer_address(link)):
                    task = asyncio.create_task(self._dial(*self.open_link(link), address))
                    self._dials.add(task)
                    task.add_done_callback(self._dials.discard)
                super().carry_out(effect)
            case StartWorker():
                self._workers.start(effect.worker)
            case StopWorker():
                self._workers.stop(effect.worker)
            case AttachWorker():
                self._served.add(self.links[effect.link])
                self._workers.attach(effect, self.links[effect.link])
            case WarnWorker():
                relays[effect.worker].warn(effect.kill_at)
            case HaltCalls():
                relays[effect.worker].halt()
            case Exit():
                self._has_left.set()
            case _:
                super().carry_out(effect)

    def terminate(self, deadline_s: float, message: str) -> None:
        self.apply(self._node.on_terminate(deadline_s, message, time.monotonic()))

    async def stay_joined(self) -> None:
        """Dials the head again whenever the link breaks. Only the first joining can fail."""
        give_up_at = time.monotonic() + self._launch.join_timeout_s
        pause_s, last_complaint = _FIRST_REDIAL_S, ""
        while not self._has_left.is_set():
            link, outbox = self.open_link(HEAD)
            self.apply(self._node.on_head_dialled(time.monotonic()))
            dialled_at, self._refusal = time.monotonic(), None
            failure = await self._dial(link, outbox, self._launch.head)
            refusal = self._refusal or failure
            if not self.joined.is_set() and (self._refusal or refusal.code is not ErrorCode.UNAVAILABLE):
                raise StartupError(refusal.message)
            if not self.joined.is_set() and time.monotonic() >= give_up_at:
                raise StartupError(f"{refusal.message}; check --address, or wait longer with --join-timeout")
            if time.monotonic() - dialled_at > _LAST_REDIAL_S:
                pause_s, last_complaint = _FIRST_REDIAL_S, ""
            if self.joined.is_set() and not self._has_left.is_set() and refusal.message != last_complaint:
                structlog.get_logger().warning("no link to the head; work goes on", why=refusal.message)
                last_complaint = refusal.message
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 1.3, _LAST_REDIAL_S)
        await asyncio.Future()

    async def leave_when_drained(self) -> None:
        await self._has_left.wait()
        for link, outbox in self.links.items():
            if link != HEAD:
                outbox.put(m.Goodbye())
        # The head hangs up once it has recorded that the node has left.
        for wait_s, is_awaited in ((limits.HEARTBEAT_S, lambda: self.links), (_GOODBYE_S, lambda: self._served)):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    while is_awaited():
                        self._link_closed.clear()
                        await self._link_closed.wait()

    async def _dial(self, link: Link, outbox: Outbox, address: str) -> m.Refused:
        """Runs a link until it closes, and says why it did."""
        async with grpc.aio.insecure_channel(address, options=CLIENT_OPTIONS) as channel:
            call = LinksStub(channel).Open(metadata=credentials(self._launch.token))
            await self.pump(link, outbox, call, call.write)
            # After a failed write the status can still be on its way.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(call.code()), 0.1)
            call.cancel()
            return m.Refused(*interpret(await call.code(), await call.details(), address))
