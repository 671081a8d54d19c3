"""The process above commands. It runs one after another, since a fork of Python costs more than most do."""

import contextlib
import errno
import marshal
import os
import select
import signal
import socket
import time

from lease_core.jobs import EXIT_CANNOT_RUN, EXIT_NOT_FOUND, EXIT_OWN_FAILURE, EXIT_SIGNAL
from node_agent.worker import frames, tree

_LINGER_CHECK_MS = 20
# What the template and Python ignore, a command must not.
_RESTORED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ)


class _Finished(Exception):
    """The shim is to kill what is below it, and exit."""


class _CannotStart(Exception):
    """Has an exit code, and what to say after 'it'."""


def run(control: int, orders: int) -> None:
    """`control` is as for a worker's shim. On `orders` come commands and signals, and back go their fates."""
    signal.set_wakeup_fd(-1)
    tree.close_all_but([control, orders])
    tree.become_subreaper()
    tree.set_name("leaselet-shim")
    os.set_inheritable(control, False)
    os.set_inheritable(orders, False)
    os.write(control, b"%d\n" % os.getpid())
    try:
        with contextlib.suppress(_Finished, OSError):
            _Shim(control, socket.socket(fileno=orders)).serve()
    finally:
        tree.kill_children()


class _Shim:
    def __init__(self, control: int, orders: socket.socket) -> None:
        self._control = control
        self._orders = orders
        self._child_ended = tree.watch_children()
        self._watched = select.poll()
        for fd in (control, orders.fileno(), self._child_ended):
            self._watched.register(fd, select.POLLIN)
        self._fence_at: float | None = None
        self._pid = 0
        self._code: int | None = None
        self._is_winding_up = False

    def serve(self) -> None:
        while True:
            timeout_ms = None if self._fence_at is None else max(0.0, 1000 * (self._fence_at - time.monotonic()))
            ready = dict(self._watched.poll(timeout_ms if self._code is None else _LINGER_CHECK_MS))
            if self._control in ready:
                if not (sent := os.read(self._control, 512 * frames.FENCE.size)):
                    raise _Finished
                (self._fence_at,) = frames.FENCE.unpack(sent[-frames.FENCE.size :])
            if self._child_ended in ready:
                os.read(self._child_ended, 4096)
                self._code = tree.reap().get(self._pid, self._code)
            # A wrapper script dies of the signal at once, while the program that it ran is still saving.
            if self._code is not None and not (self._is_winding_up and self._signal(0)):
                self._finish(self._code)
            if self._fence_at is not None and time.monotonic() >= self._fence_at:
                os.write(self._control, frames.FENCED + b"\n")
                raise _Finished
            if self._orders.fileno() in ready:
                self._take_order()

    def _take_order(self) -> None:
        message, fds, _, _ = socket.recv_fds(self._orders, 16, 4, socket.MSG_CMSG_CLOEXEC)
        if not message:
            raise _Finished
        if message[0] != frames.RUN:
            self._is_winding_up |= bool(self._pid) and message[0] == frames.WIND_UP
            self._signal(message[1])
            return
        try:
            for fd in fds:
                os.set_inheritable(fd, False)
            argv, env, cwd, archive, terminal = marshal.loads(os.pread(fds[0], os.fstat(fds[0]).st_size, 0))
            if archive:
                _unpack(archive, cwd)
            self._pid = _spawn(argv, env, cwd, terminal, fds[1:])
        except _CannotStart as error:
            code, detail = error.args
            os.write(fds[-1], os.fsencode(f"leaselet: the command {detail}\n"))
            self._orders.send(marshal.dumps((code, detail)))
        finally:
            for fd in fds:
                os.close(fd)
            os.chdir("/")

    def _signal(self, number: int) -> bool:
        """Says whether any of the command's process group was there to get it."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self._pid:
                os.killpg(self._pid, number)
                return True
        return False

    def _finish(self, code: int) -> None:
        with contextlib.suppress(ChildProcessError):
            # Raises if no child is left, which is quicker than listing them.
            os.waitpid(-1, os.WNOHANG)
            tree.kill_children()
        self._pid, self._code, self._is_winding_up = 0, None, False
        fate = (code, "") if code >= 0 else (EXIT_SIGNAL - code, f"was killed by {tree.signal_name(-code)}")
        self._orders.send(marshal.dumps(fate))


def _unpack(path: str, folder: bytes) -> None:
    # Only now, as the template is kept small.
    from lease_core.blobs.archive import unpack

    try:
        with open(path, "rb") as archive:
            unpack(archive, os.fsdecode(folder))
    except (OSError, ValueError) as error:
        raise _CannotStart(EXIT_OWN_FAILURE, f"cannot unpack its workdir: {str(error)[:500]}") from None


def _spawn(argv: tuple[bytes, ...], env: dict[bytes, bytes], cwd: bytes, terminal: str, streams: list[int]) -> int:
    try:
        os.chdir(cwd or b"/")
    except OSError as error:
        raise _CannotStart(EXIT_OWN_FAILURE, f"cannot start in {_quoted(cwd)}: {error.strerror}") from None
    actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(streams)]
    if terminal:
        # Opened by name in the new session, which makes it the controlling terminal.
        actions.append((os.POSIX_SPAWN_OPEN, 0, terminal, os.O_RDWR, 0))
    program = _find(argv[0], env.get(b"PATH", os.fsencode(os.defpath)))
    try:
        return os.posix_spawn(program, argv, env, file_actions=actions, setsid=True, setsigdef=_RESTORED)
    except OSError as error:
        is_missing = error.errno == errno.ENOENT
        cause = "its interpreter is missing" if is_missing and os.path.exists(program) else error.strerror
        code = EXIT_NOT_FOUND if is_missing else EXIT_CANNOT_RUN
        raise _CannotStart(code, f"cannot run {_quoted(argv[0])}: {cause}") from None


def _find(program: bytes, path: bytes) -> bytes:
    if b"/" in program:
        return program
    for folder in path.split(b":"):
        candidate = os.path.join(folder or b".", program)
        if os.access(candidate, os.X_OK) and not os.path.isdir(candidate):
            return candidate
    hint = "; no shell reads the command, so pass each argument separately" if b" " in program else ""
    raise _CannotStart(EXIT_NOT_FOUND, f"cannot run {_quoted(program)}: there is no such program on its PATH{hint}")


def _quoted(name: bytes) -> str:
    return repr(name[:500].decode(errors="replace"))
