"""Arrays of commands beside HyperQueue and xargs, and how closely queues get their weights."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import leaselet
from scripts.benchmarks.results import Result, in_a_process

_ITEMS, _WARM_UP = 2000, 100
_LARGE_ARRAY = 100_000
_SHARING_S = 10
# Burns 50 ms of CPU, and prints what it has used in all.
_BURN = "import time\nwhile time.process_time() < 0.05: pass\nprint(time.process_time())"


def with_leaselet(workers: int) -> float:
    with leaselet.LocalCluster(cpus=workers) as cluster, cluster.client() as client:
        for count in (_WARM_UP, _ITEMS):
            started_at = time.perf_counter()
            if (record := client.submit_job(["/bin/true"], array=count).wait()).state != "succeeded":
                sys.exit(record.reason)
        return _ITEMS / (time.perf_counter() - started_at)


def with_hyperqueue(workers: int) -> float:
    from hyperqueue import Job
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    with tempfile.TemporaryDirectory() as folder, LocalCluster(folder, WorkerConfig(cores=workers)) as cluster:
        client = cluster.client()
        for count in (_WARM_UP, _ITEMS):
            job, marker = Job(), Path(folder, f"done-{count}")
            for _ in range(count - 1):
                job.program(["/bin/true"], stdout=None, stderr=None, priority=1)
            # Its own wait polls once a second, which would count against it.
            job.program(["touch", str(marker)], stdout=None, stderr=None)
            started_at = time.perf_counter()
            submitted = client.submit(job)
            while not marker.exists():
                time.sleep(0.005)
            seconds = time.perf_counter() - started_at
            client.wait_for_jobs([submitted])
        return _ITEMS / seconds


def with_xargs(workers: int) -> float:
    started_at = time.perf_counter()
    subprocess.run(["xargs", "-n1", f"-P{workers}", "/bin/true"], input=b"x\n" * _ITEMS, check=True)
    return _ITEMS / (time.perf_counter() - started_at)


SYSTEMS = {"Leaselet": with_leaselet, "HyperQueue": with_hyperqueue, "xargs -P": with_xargs}


def acceptance_s() -> float:
    with leaselet.LocalCluster(cpus=2) as cluster, cluster.client() as client:
        started_at = time.perf_counter()
        client.submit_job(["/bin/true"], array=_LARGE_ARRAY)
        return time.perf_counter() - started_at


def cpu_time_ratio() -> float:
    """Four CPUs are the fewest that can be split 3:1."""
    with leaselet.LocalCluster(cpus=4) as cluster, cluster.client() as client:
        client.set_queue("heavy", weight=3)
        client.set_queue("light", weight=1)
        client.cordon("node-1")
        jobs = [
            client.submit_job([sys.executable, "-S", "-c", _BURN], array=_LARGE_ARRAY, queue=q)
            for q in ("heavy", "light")
        ]
        client.uncordon("node-1")
        time.sleep(_SHARING_S)
        client.drain("node-1")
        heavy, light = (sum(map(float, job.logs().split())) for job in jobs)
        return heavy / light


def measure(rounds: int, workers: int) -> list[Result]:
    rates: dict[str, list[float]] = {name: [] for name in SYSTEMS}
    for _ in range(rounds):
        for name, done in rates.items():
            done.append(in_a_process("commands", name, workers)["rate"])
    ratios = [ours / theirs for ours, theirs in zip(rates["Leaselet"], rates["HyperQueue"], strict=True)]
    return [
        Result(f"{_ITEMS:,} /bin/true, a second, against HyperQueue", ratios, "x", least=1, figures=rates),
        Result(f"Accepting an array of {_LARGE_ARRAY:,}", [acceptance_s() for _ in range(rounds)], "s", most=1),
        Result(
            "Queues weighted 3:1: CPU time, off that by",
            [100 * abs(cpu_time_ratio() / 3 - 1) for _ in range(rounds)],
            "%",
            most=5,
        ),
    ]


if __name__ == "__main__":
    print(json.dumps({"rate": SYSTEMS[sys.argv[1]](int(sys.argv[2]))}))
