"""Arrays of commands beside HyperQueue and xargs, and how closely queues get their weights."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import leaselet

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


def report(rounds: int, workers: int) -> bool:
    rates: dict[str, list[float]] = {name: [] for name in SYSTEMS}
    for _ in range(rounds):
        for name, done in rates.items():
            ran = subprocess.run([sys.executable, __file__, name, str(workers)], capture_output=True, text=True)
            if ran.returncode:
                sys.exit(f"{name} failed:\n{ran.stderr}")
            done.append(float(ran.stdout.splitlines()[-1]))
    medians = {name: statistics.median(done) for name, done in rates.items()}
    print(f"\n{f'{_ITEMS:,} /bin/true, a second':<26}{'median':>7}  {'range':<20}Leaselet is better by")
    for name, done in rates.items():
        ratio = "" if name == "Leaselet" else f"{medians['Leaselet'] / medians[name]:.2f} x"
        print(f"  {name:<24}{medians[name]:>7,.0f}  {f'{min(done):,.0f} to {max(done):,.0f}':<20}{ratio}".rstrip())
    slowest_s = max(acceptance_s() for _ in range(rounds))
    worst = max((cpu_time_ratio() for _ in range(rounds)), key=lambda ratio: abs(ratio - 3))
    checks = {
        "At least as fast as HyperQueue": medians["Leaselet"] >= medians["HyperQueue"],
        f"An array of {_LARGE_ARRAY:,} is accepted in {1000 * slowest_s:.0f} ms at worst (target 1 s)": slowest_s < 1,
        f"Queues weighted 3:1 get CPU time {worst:.3f}:1 at worst (target within 5%)": abs(worst / 3 - 1) <= 0.05,
    }
    for words, holds in checks.items():
        print(f"{words}: {'met' if holds else 'MISSED'}")
    return all(checks.values())


if __name__ == "__main__":
    print(SYSTEMS[sys.argv[1]](int(sys.argv[2])))
