"""Measures one system, in a process of its own, and prints the figures as JSON."""

import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any
from unittest import mock

_ROUND_TRIPS_S = 1.5


def nothing() -> None:
    pass


@dataclass
class System:
    submit: Callable[[], Any]
    get: Callable[[Any], object]
    get_all: Callable[[list[Any]], object]
    # Enough for a second or more of work.
    calls: int


def _executor(pool: Executor, calls: int) -> System:
    return System(lambda: pool.submit(nothing), lambda f: f.result(), lambda fs: [f.result() for f in fs], calls)


@contextlib.contextmanager
def leaselet(workers: int) -> Iterator[System]:
    import leaselet

    with leaselet.LocalCluster(cpus=workers) as cluster, cluster.client() as client, client.executor() as pool:
        yield _executor(pool, 50_000)


@contextlib.contextmanager
def leaselet_remote(workers: int) -> Iterator[System]:
    """A client that says it is on another machine, so that its calls travel by gRPC."""
    with mock.patch("lease_core.addresses.machine_id", return_value="elsewhere"), leaselet(workers) as system:
        yield system


@contextlib.contextmanager
def process_pool(workers: int) -> Iterator[System]:
    with ProcessPoolExecutor(workers) as pool:
        yield _executor(pool, 20_000)


@contextlib.contextmanager
def ray(workers: int) -> Iterator[System]:
    import ray

    with ray.init(address="local", num_cpus=workers, include_dashboard=False, _node_ip_address="127.0.0.1"):
        yield System(ray.remote(nothing).remote, ray.get, ray.get, 10_000)


@contextlib.contextmanager
def dask(workers: int) -> Iterator[System]:
    from distributed import Client, LocalCluster

    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=workers, **settings) as cluster, Client(cluster) as client:
        yield System(lambda: client.submit(nothing, pure=False), lambda f: f.result(), client.gather, 1500)


SYSTEMS = {
    "Leaselet": leaselet,
    "Leaselet by gRPC": leaselet_remote,
    "Ray": ray,
    "Dask": dask,
    "ProcessPoolExecutor": process_pool,
}


def calls_per_s(system: System, calls: int) -> float:
    started = time.perf_counter()
    system.get_all([system.submit() for _ in range(calls)])
    return calls / (time.perf_counter() - started)


def round_trip_us(system: System) -> float:
    trips, until = [], time.perf_counter() + _ROUND_TRIPS_S
    while (started := time.perf_counter()) < until:
        system.get(system.submit())
        trips.append(time.perf_counter() - started)
    return statistics.median(trips) * 1e6


def measure(name: str, workers: int) -> dict[str, float]:
    with SYSTEMS[name](workers) as system:
        # Starts every worker, and lets each system finish starting up.
        calls_per_s(system, system.calls // 5)
        round_trip_us(system)
        return {"round_trip_us": round_trip_us(system), "calls_per_s": calls_per_s(system, system.calls)}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
