"""Starts workers through the template, and reports when each one's process tree is gone."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Callable
from pathlib import Path

import structlog

from lease_core.interpreter import python_command
from node_agent.worker import frames, process_tree

_RETRY_SEND_S = 0.002


class ProcessTree:
    """One shim and all below it."""

    def __init__(self, control: socket.socket, on_gone: Callable[["ProcessTree"], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._control = control
        self._on_gone = on_gone
        self._said = b""
        control.setblocking(False)
        self._loop.add_reader(control.fileno(), self._read)

    @property
    def shim_pid(self) -> int:
        """0 until the shim has said."""
        return int(self._words[0]) if self._words else 0

    @property
    def _words(self) -> list[bytes]:
        return self._said.partition(frames.FAILED)[0].split()

    @property
    def was_fenced(self) -> bool:
        return frames.FENCED in self._words

    def fence(self, at: float) -> None:
        with contextlib.suppress(OSError):
            self._control.send(frames.FENCE.pack(at))

    def fate(self) -> str:
        """How the worker ended, to follow 'it'."""
        words, failure = self._words, self._said.partition(frames.FAILED)[2]
        if failure:
            return f"failed with {failure.decode(errors='replace').strip()}"
        if len(words) < 2 or self.was_fenced:
            return "was killed" if words else "could not be forked"
        code = int(words[1])
        if code >= 0:
            return f"exited with code {code}"
        return f"was killed by {process_tree.signal_name(-code)}" + (
            " (perhaps for lack of memory)" if -code == signal.SIGKILL else ""
        )

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def _read(self) -> None:
        try:
            data = self._control.recv(256)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._said += data
        if not data:
            self._loop.remove_reader(self._control.fileno())
            self._control.close()
            self._on_gone(self)


class ForkserverClient:
    """Owns the fork server, which it starts again if it dies, and a `ProcessTree` for each shim forked from it."""

    def __init__(self, scratch: Path, interpreter_flags: list[str]) -> None:
        """Call it before gRPC starts, so that the template boots meanwhile. `scratch` goes when the agent does."""
        self._scratch = scratch
        self._interpreter_flags = interpreter_flags
        process_tree.become_subreaper()
        self._loop = asyncio.get_running_loop()
        self._trees: set[ProcessTree] = set()
        self._unsent: deque[list[int]] = deque()
        # Whether a template has died. Its shims are then this process's children, and so are their orphans.
        self._has_orphans = False
        self._start_template()

    async def ready(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(await self._loop.sock_recv(self._requests, 16))
        return False

    def spawn(self, fds: list[int], on_gone: Callable[[ProcessTree], None]) -> ProcessTree:
        """Takes over the worker's descriptors, unless it raises."""
        ours, theirs = socket.socketpair()

        def gone(ended: ProcessTree) -> None:
            self._trees.discard(ended)
            self._sweep()
            on_gone(ended)

        spawned = ProcessTree(ours, gone)
        self._trees.add(spawned)
        self._unsent.append([theirs.detach(), *fds])
        if len(self._unsent) == 1:
            self._send_requests()
        return spawned

    def close(self) -> None:
        """Returns once nothing that the agent started is left."""
        self._requests.close()
        process_tree.kill_children()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _start_template(self) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests.setblocking(False)
        with theirs:
            # subprocess uses vfork, which unlike fork is safe beside gRPC's threads.
            arguments = map(str, (theirs.fileno(), os.getpid(), self._scratch))
            self._template = subprocess.Popen(
                python_command(self._interpreter_flags, "node_agent.worker.forkserver", *arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def _send_requests(self) -> None:
        if self._template.poll() is not None:
            structlog.get_logger().warning("the worker template died; starting another", code=self._template.returncode)
            self._has_orphans = True
            self._requests.close()
            try:
                self._start_template()
            except Exception as error:
                for fds in self._unsent:
                    with contextlib.suppress(OSError):
                        os.write(fds[0], frames.failure(error))
        while self._unsent:
            try:
                socket.send_fds(self._requests, [b"w"], self._unsent[0])
            except BlockingIOError:
                self._loop.call_later(_RETRY_SEND_S, self._send_requests)
                return
            except OSError:
                # Closing the descriptors makes it a worker that failed to start.
                pass
            for fd in self._unsent.popleft():
                os.close(fd)

    def _sweep(self) -> None:
        """Does for a dead template's shims what it would have done."""
        if self._has_orphans or self._template.poll() is not None:
            process_tree.kill_children(spared={self._template.pid, *(alive.shim_pid for alive in self._trees)})
