"""How long work stands still after a fault. Each measure raises if a call fails."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import leaselet
from scripts.benchmarks.results import Result
from tests.postgres import Postgres, find_programs
from tests.processes import Gate, cli, reserved_address, wait_for


def _rerun_s(number: int) -> float:
    """From a signal to the agent until both of its calls have started elsewhere."""
    with (
        # By gRPC: a client on the agent's machine can tell at once that it has died.
        mock.patch("lease_core.addresses.machine_id", return_value="elsewhere"),
        tempfile.TemporaryDirectory() as folder,
        leaselet.LocalCluster(2, cpus=2) as cluster,
    ):
        gate, pool = Gate(Path(folder, "gate")), cluster.client().executor(prefer_node="node-1")
        futures = [pool.submit(gate) for _ in range(2)]
        gate.wait_for(2)
        started = time.monotonic()
        os.kill(cluster.nodes[0].pid, number)
        gate.wait_for(4)
        elapsed_s = time.monotonic() - started
        gate.open()
        if {future.result() for future in futures} != {"node-2"}:
            raise AssertionError("the calls did not move")
        return elapsed_s


def _head_returns_s(client: leaselet.Client, strike: Callable[[], object]) -> float:
    """From `strike` returning until a head lists a lease again, which takes its agent's rejoining."""
    with client.lease() as lease, client.executor(rerun=False) as pool:
        futures = [pool.submit(time.sleep, 0.02) for _ in range(100)]
        futures[0].result()
        strike()
        started = time.monotonic()
        wait_for(lambda: lease.id in [record.id for record in client.leases()])
        elapsed_s = time.monotonic() - started
        for future in futures:
            future.result()
        return elapsed_s


def _rejoin_s() -> float:
    with leaselet.LocalCluster(cpus=2) as cluster:

        def outage() -> None:
            cluster.head.kill()
            # Long enough for the agent's pauses between tries to be at their longest.
            time.sleep(5)
            cluster.head.restart()

        return _head_returns_s(cluster.client(), outage)


def _standby_s() -> float:
    with Postgres() as postgres, reserved_address() as a, reserved_address() as b, contextlib.ExitStack() as stack:

        def start(event: str, *args: object) -> subprocess.Popen[str]:
            program = cli(*args, env={"LEASELET_TOKEN": "token"})
            stack.callback(program.stop)
            program.log_until(event)
            return program

        active = start("head serving", "head", "--listen", a, "--store", postgres.url)
        start("standing by", "head", "--listen", b, "--store", postgres.url)
        start("joined", "agent", "--address", f"{a},{b}", "--cpus", 2)
        return _head_returns_s(stack.enter_context(leaselet.connect([a, b], "token")), active.kill)


# Each with the most seconds that it may take.
MEASURES: dict[str, tuple[Callable[[], float], float]] = {
    "Calls of a killed node run again": (partial(_rerun_s, signal.SIGKILL), 3),
    "Calls of a frozen node run again": (partial(_rerun_s, signal.SIGSTOP), 12),
    "Agents rejoin a restarted head": (_rejoin_s, 3),
    "A standby serves": (_standby_s, 10),
}


def measure(rounds: int) -> list[Result]:
    """Each is judged by its worst round."""
    found = []
    for name, (once, most_s) in MEASURES.items():
        if once is _standby_s and not (find_programs() and Path("/proc/self/uid_map").read_text().split()[2] != "1"):
            print(f"{name}: not measured. It needs PostgreSQL's server, and root to leave root in a namespace")
            continue
        times = [once() for _ in range(rounds)]
        found.append(Result(f"{name}, at worst", times, "s", most=most_s, median=max(times)))
    return found
