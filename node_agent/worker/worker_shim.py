"""The process above each worker. It runs no user code, so it can always end what is below it."""

import contextlib
import os
import select
import signal
import time
import traceback
from typing import NoReturn

from node_agent.worker import frames, main, process_tree


def run(control: int, data: int, page: int, upcalls: int, records: int, stdout: int, stderr: int) -> None:
    """Writes its pid to `control`, and later the worker's exit code if the worker ended by itself.

    The agent closes its end of `control`, or dies, to have the tree killed. It can also send times on
    the monotonic clock: the tree is killed at the last one sent, whatever has become of the agent.
    """
    signal.set_wakeup_fd(-1)
    process_tree.close_all_but([control, data, page, upcalls, records, stdout, stderr])
    process_tree.become_subreaper()
    process_tree.set_name("leaselet-shim")
    os.write(control, b"%d\n" % os.getpid())
    worker = os.fork()
    if worker == 0:
        _become_worker(data, page, upcalls, records, stdout, stderr)
    process_tree.close_all_but([control])
    child_ended = process_tree.watch_children()
    watched = select.poll()
    watched.register(control, select.POLLIN)
    watched.register(child_ended, select.POLLIN)
    try:
        with contextlib.suppress(OSError):
            fence_at: float | None = None
            while (code := process_tree.reap().get(worker)) is None:
                ready = dict(watched.poll(None if fence_at is None else max(0.0, 1000 * (fence_at - time.monotonic()))))
                if not ready:
                    os.write(control, frames.FENCED + b"\n")
                    return
                if child_ended in ready:
                    os.read(child_ended, 4096)
                if control in ready:
                    if not (sent := os.read(control, 512 * frames.FENCE.size)):
                        return
                    (fence_at,) = frames.FENCE.unpack(sent[-frames.FENCE.size :])
            os.write(control, b"%d\n" % code)
    finally:
        process_tree.kill_children()


def _become_worker(data: int, page: int, upcalls: int, records: int, stdout: int, stderr: int) -> NoReturn:
    try:
        process_tree.die_with_parent()
        # So that a call which signals its own process group hits nothing else.
        os.setsid()
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        process_tree.close_all_but([data, page, upcalls, records])
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        main.serve(data, page, upcalls, records)
    except BaseException as error:
        traceback.print_exc()
        os.write(2, frames.failure(error))
    finally:
        os._exit(1)
