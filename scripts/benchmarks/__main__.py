"""Runs every system in turn, several times, and prints the medians and Leaselet's ratios."""

import argparse
import fcntl
import json
import os
import platform
import socket
import statistics
import struct
import subprocess
import sys
from importlib.metadata import version

from scripts.benchmarks import commands, recovery, systems

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
# Figure, its heading, whether more is better, and how many times better than Ray Leaselet must be.
_ROWS = [("calls_per_s", "Throughput, calls/s", True, 10), ("round_trip_us", "Round trip, µs", False, 3)]


def bring_up_loopback() -> None:
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def measure(name: str, workers: int) -> dict[str, float]:
    env = {key: value for key, value in os.environ.items() if not key.startswith("LEASELET_")}
    command = [sys.executable, systems.__file__, name, str(workers)]
    done = subprocess.run(command, env=env | {"RAY_USAGE_STATS_ENABLED": "0"}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr}")
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))


def report(runs: dict[str, list[dict[str, float]]]) -> bool:
    """Says whether every target that could be checked holds."""
    all_hold = True
    for figure, heading, more_is_better, target in _ROWS:
        print(f"\n{heading:<22}{'median':>9}  {'range':<20}Leaselet is better by")
        medians = {name: statistics.median(run[figure] for run in done) for name, done in runs.items()}
        for name, done in runs.items():
            spread = f"{min(run[figure] for run in done):,.0f} to {max(run[figure] for run in done):,.0f}"
            ratio = (medians["Leaselet"] / medians[name]) ** (1 if more_is_better else -1)
            verdict = "" if name == "Leaselet" else f"{ratio:.1f} x"
            if name == "Ray":
                all_hold &= ratio >= target
                verdict += f"  (target {target} x: {'met' if ratio >= target else 'MISSED'})"
            print(f"  {name:<20}{medians[name]:>9,.0f}  {spread:<20}{verdict}".rstrip())
    return all_hold


def main() -> None:
    peers = [name for name in systems.SYSTEMS if name != "Leaselet"]
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--only", choices=["calls", "commands", "recovery"])
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.workers < 1:
        parser.error("--rounds and --workers must be 1 or more")
    bring_up_loopback()
    all_hold = arguments.only not in (None, "calls") or compare(arguments)
    all_hold &= arguments.only not in (None, "commands") or commands.report(arguments.rounds, arguments.workers)
    all_hold &= arguments.only not in (None, "recovery") or recovery.report(arguments.rounds)
    sys.exit(0 if all_hold else 1)


def compare(arguments: argparse.Namespace) -> bool:
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in ["Leaselet", *arguments.peers]}
    # By turns, so that a noisy spell on the machine falls on all of them.
    for number in range(arguments.rounds):
        print(f"Round {number + 1} of {arguments.rounds} ...", file=sys.stderr)
        for name, done in runs.items():
            done.append(measure(name, arguments.workers))
    versions = ", ".join(f"{package} {version(package)}" for package in ("ray", "dask", "grpcio"))
    cores = len(os.sched_getaffinity(0))
    print(f"\nEmpty calls through submit, on {arguments.workers} workers and {cores} cores ({platform.machine()}).")
    print(f"Python {platform.python_version()}, {versions}.")
    return report(runs)


main()
