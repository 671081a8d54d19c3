"""Starts each system as its own manual would, and puts a common face on it."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any


class Idler:
    def nothing(self) -> None:
        pass


@dataclass
class System:
    # Given a function, it gives what submits a call of it.
    remote: Callable[[Callable[..., Any]], Callable[..., Any]]
    get: Callable[[Any], Any]
    get_all: Callable[[list[Any]], object]
    # Enough empty calls for a second or more of work.
    calls: int
    # Gives what calls a new actor, and what stops it.
    actor: Callable[[], tuple[Callable[[], Any], Callable[[], object]]] | None = None
    # Takes that many reservations together, and gives them back.
    reserve: Callable[[int], None] | None = None


def _executor(pool: Executor, calls: int) -> System:
    return System(
        lambda function: partial(pool.submit, function),
        lambda f: f.result(),
        lambda fs: [f.result() for f in fs],
        calls,
    )


@contextlib.contextmanager
def leaselet(workers: int) -> Iterator[System]:
    import leaselet

    with (
        leaselet.LocalCluster(cpus=workers, slots=128) as cluster,
        cluster.client() as client,
        client.executor() as pool,
    ):

        def actor() -> tuple[Callable[[], Any], Callable[[], object]]:
            # Ray's actors hold no CPU either.
            handle = client.actor(Idler, cpus=0)
            return handle.nothing, partial(client.stop_actor, handle)

        def reserve(count: int) -> None:
            leases = [future.result() for future in [client.request_lease(cpus=0.01) for _ in range(count)]]
            for lease in leases:
                lease.release(wait=lease is leases[-1])

        system = _executor(pool, 50_000)
        system.actor, system.reserve = actor, reserve
        yield system


@contextlib.contextmanager
def leaselet_remote(workers: int) -> Iterator[System]:
    """A client that says it is on another machine, so that its calls travel by gRPC."""
    from unittest import mock

    with mock.patch("lease_core.addresses.machine_id", return_value="elsewhere"), leaselet(workers) as system:
        yield system


@contextlib.contextmanager
def process_pool(workers: int) -> Iterator[System]:
    with ProcessPoolExecutor(workers) as pool:
        yield _executor(pool, 20_000)


@contextlib.contextmanager
def ray(workers: int) -> Iterator[System]:
    import ray
    from ray.util import placement_group, remove_placement_group

    def actor() -> tuple[Callable[[], Any], Callable[[], object]]:
        handle = kind.remote()
        return handle.nothing.remote, partial(ray.kill, handle)

    def reserve(count: int) -> None:
        groups = [placement_group([{"CPU": 0.01}]) for _ in range(count)]
        for group in groups:
            group.wait(60)
        for group in groups:
            remove_placement_group(group)

    with ray.init(address="local", num_cpus=workers, include_dashboard=False, _node_ip_address="127.0.0.1"):
        kind = ray.remote(num_cpus=0)(Idler)
        yield System(lambda function: ray.remote(function).remote, ray.get, ray.get, 4000, actor, reserve)


@contextlib.contextmanager
def dask(workers: int) -> Iterator[System]:
    from distributed import Client, LocalCluster

    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=workers, **settings) as cluster, Client(cluster) as client:
        yield System(
            lambda function: partial(client.submit, function, pure=False), lambda f: f.result(), client.gather, 700
        )


SYSTEMS = {
    "Leaselet": leaselet,
    "Leaselet by gRPC": leaselet_remote,
    "Ray": ray,
    "Dask": dask,
    "ProcessPoolExecutor": process_pool,
}
