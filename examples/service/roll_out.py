"""Takes hello.toml through a canary, a full rollout, an undo and two drains, under steady requests. None may fail."""

import contextlib
import http.client
import itertools
import sys
import threading
import time
import tomllib
from collections import Counter
from pathlib import Path

import leaselet

FOLDER = Path(__file__).resolve().parent


def version(name: str, partition: int = 0) -> dict:
    spec = tomllib.loads((FOLDER / "hello.toml").read_text())
    spec["roles"]["server"] |= {"command": [sys.executable, "serve.py"], "cwd": str(FOLDER), "env": {"VERSION": name}}
    return spec | {"rollout": {"partition": partition}}


class Load:
    """Sends requests to each endpoint in turn, and never retries one."""

    def __init__(self, service: leaselet.Service) -> None:
        self.answers: list[str] = []
        self.stopped = threading.Event()
        self._endpoints = service.endpoints()
        threading.Thread(target=self._follow, args=(service,), daemon=True).start()
        self.senders = [threading.Thread(target=self._send) for _ in range(2)]
        for sender in self.senders:
            sender.start()

    def _follow(self, service: leaselet.Service) -> None:
        with contextlib.suppress(leaselet.ClusterUnavailable):
            for endpoints in service.watch():
                self._endpoints = endpoints

    def _send(self) -> None:
        for turn in itertools.takewhile(lambda _: not self.stopped.is_set(), itertools.count()):
            try:
                endpoints = self._endpoints
                with contextlib.closing(
                    http.client.HTTPConnection(endpoints[turn % len(endpoints)], timeout=10)
                ) as server:
                    server.request("GET", "/")
                    self.answers.append(server.getresponse().read().decode())
            except Exception as error:
                self.answers.append(f"FAILED: {error!r}")


with leaselet.LocalCluster(nodes=3, cpus=3) as cluster, cluster.client() as client:
    service = client.apply(version("v1"))
    service.wait()
    steps = {
        "canary": lambda: client.apply(version("v2", partition=3)),
        "full rollout": lambda: client.apply(version("v2")),
        "undo": service.undo,
        "drain node-1": lambda: (client.drain("node-1", deadline="30s"), client.uncordon("node-1")),
        "drain node-2": lambda: client.drain("node-2", deadline="30s"),
    }
    load = Load(service)
    try:
        for name, step in steps.items():
            step()
            state, since = service.wait().state, len(load.answers)
            time.sleep(0.5)
            print(
                f"{name:<14}{state}; then answering {dict(sorted(Counter(load.answers[since:]).items()))}", flush=True
            )
    finally:
        load.stopped.set()
        for sender in load.senders:
            sender.join()
failures = [answer for answer in load.answers if answer not in ("v1", "v2")]
print(f"{len(load.answers):,} requests, {len(failures)} failed.")
sys.exit(failures[0] if failures else 0)
