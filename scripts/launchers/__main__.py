"""Runs real training programs as gangs on two nodes, each in a network namespace that leads nowhere else.

Each case sums over its ranks with a collective, and has a node drained. Every rank must then get the signal once, and
have time to save. The gang must form again on another pair of nodes, and succeed.
"""

import argparse
import contextlib
import json
import os
import re
import secrets
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

from tests.namespaces import Lan, why_unavailable
from tests.processes import OWN_PATH, cli, wait_for

# Leaselet's flags, the command, and the size of the world that they should give.
CASES = {
    "torchrun": ("-N 2", "torchrun with_torch.py", 2),
    "torchrun-nproc": ("-N 2", "torchrun --nproc-per-node 2 with_torch.py", 4),
    "torchrun-ranks": ("-N 2 -n 4", "torchrun with_torch.py", 4),
    "torchrun-min-ranks": ("-N 5 --min-ranks 2", "torchrun with_torch.py", 2),
    "torchrun-wrapped": ("-N 2", """sh -c 'torchrun --max-restarts 3 with_torch.py "$@"; echo done' sh""", 2),
    "torchrun-failing": ("-N 2", "torchrun --nproc-per-node 2 with_hasty_ranks.py", 4),
    "torchrun-no-gang": ("", "torchrun --nproc-per-node 2 with_torch.py", 2),
    "torch": ("-N 2", "python with_torch.py", 2),
    "lightning": ("-N 2", "python with_lightning.py", 2),
    "lightning-ranks": ("-N 2 -n 4", "python with_lightning.py", 4),
    "lightning-torchrun": ("-N 2", "torchrun with_lightning.py", 2),
    "fabric": ("-N 2 -n 4", "python with_fabric.py", 4),
    "accelerate": ("-N 2", "python with_accelerate.py", 2),
    "accelerate-launch": ("-N 2", "accelerate launch --cpu with_accelerate.py", 2),
    "accelerate-launch-ranks": ("-N 2 -n 4", "accelerate launch --cpu with_accelerate.py", 4),
    "jax": ("-N 2", "python with_jax.py", 2),
    "jax-ranks": ("-N 2 -n 4", "python with_jax.py", 4),
}
_NODES = ("a", "b", "c")
_PATIENCE_S = 180
# Not one that is only logged, as when the first torchrun to leave its exit barrier closes the store on another.
_UNCAUGHT = re.compile(r"^\[[^]]*\] (\[rank\d+\]: )?Traceback", re.MULTILINE)
# As if submitted from one task of a Slurm job.
_SLURM = {f"SLURM_{name}": "1" for name in ("JOB_ID", "NTASKS", "NNODES", "PROCID", "LOCALID", "NODEID")}

Leaselet = Callable[..., str]


@contextlib.contextmanager
def cluster() -> Iterator[Leaselet]:
    """Gives a function that runs a `leaselet` command on the head's host."""
    with Lan() as lan, tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as running:
        centre = lan.host()
        env = {"LEASELET_HOME": home, "LEASELET_ADDRESS": centre.ip, "LEASELET_TOKEN": secrets.token_hex()}
        env |= {"PATH": OWN_PATH, "TMPDIR": home, **_SLURM}

        def serve(inside: list[str], event: str, *arguments: str) -> None:
            # To a file, as nobody would empty a pipe.
            log = Path(home, f"{secrets.token_hex(4)}.log")
            with log.open("w") as stderr:
                program = cli(*arguments, env=env, inside=inside, stderr=stderr)
            running.callback(program.stop)
            wait_for(lambda: event in log.read_text() or program.poll() is not None)
            assert program.poll() is None, log.read_text()

        def leaselet(*arguments: object) -> str:
            done = cli(*arguments, env=env, inside=centre.inside, cwd=Path(__file__).parent).finish()
            assert done.returncode == 0, done.err
            return done.out

        serve(centre.inside, "head serving", "head", "--listen", "0.0.0.0")
        for name in _NODES:
            host = lan.host()
            # Gloo listens on whatever the host's name resolves to.
            named = [*host.inside, "unshare", "--uts", "sh", "-c", f'hostname {host.ip} && exec "$@"', "sh"]
            serve(named, "joined", "agent", "--name", name, "--cpus", "2")
        yield leaselet


def check(leaselet: Leaselet, case: str, signal_name: str) -> str:
    """Gives what went wrong, if anything did."""
    flags, command, size = CASES[case]
    total = f"sum={size * (size + 1) // 2}"
    with tempfile.TemporaryDirectory() as folder:

        def seen() -> dict[str, list[str]]:
            return {path.name: path.read_text().split() for path in sorted(Path(folder).iterdir())}

        def record() -> dict:
            return json.loads(leaselet("jobs", job, "--json"))[0]

        def wait_until(condition: Callable[[], bool]) -> None:
            """Or until the job has ended, or patience has."""
            until = time.monotonic() + _PATIENCE_S
            while not condition() and record()["state"] in ("queued", "running") and time.monotonic() < until:
                time.sleep(2)

        # The third node stays out until the drain, so that an elastic gang has two each time.
        leaselet("cordon", _NODES[2])
        options = [*flags.split(), "--signal", signal_name, "--grace", "40s", "--retries", 0]
        job = leaselet("submit", *options, "--", *shlex.split(command), folder, signal_name).strip()
        wait_until(lambda: len(seen()) >= size)
        for node in record()["nodes"][-1:]:
            leaselet("uncordon", _NODES[2])
            leaselet("drain", node, "--deadline", "40s")
        wait_until(lambda: False)
        state, events = record()["state"], seen()
        leaselet("cancel", "--now", job)
    for node in _NODES:
        leaselet("uncordon", node)
    expected = {f"1-{rank}": [total, "signalled", "saved"] for rank in range(size)}
    expected |= {f"2-{rank}": [total] for rank in range(size)}
    log = leaselet("logs", "--prefix", job)
    # torchrun raises when a worker fails, as in one case it is meant to.
    has_crashed = _UNCAUGHT.search(log) and case != "torchrun-failing"
    if (state, events) == ("succeeded", expected) and not has_crashed:
        return ""
    return f"{log}\nThe job is {state}. By attempt and rank, it recorded\n  {events}\nand should have\n  {expected}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/check-launchers", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--signals", nargs="+", choices=["TERM", "USR1"], default=["TERM", "USR1"])
    arguments = parser.parse_args()
    if reason := why_unavailable():
        sys.exit(f"This check {reason}")
    for name in [name for name in os.environ if name.startswith("LEASELET_")]:
        del os.environ[name]
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "accelerate", "jax")), flush=True)
    # So that the namespaces are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    failures = 0
    with cluster() as leaselet:
        for case in arguments.only:
            for name in arguments.signals:
                problem = check(leaselet, case, name)
                failures += bool(problem)
                verdict = f"FAILED\n{problem}" if problem else f"a world of {CASES[case][2]}; every rank saved"
                print(f"{case:24} {name}  {verdict}", flush=True)
    sys.exit(f"{failures} failed." if failures else 0)


if __name__ == "__main__":
    main()
