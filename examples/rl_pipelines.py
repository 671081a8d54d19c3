"""Two reinforcement-learning-style pipelines on eight pretend GPUs: on a fixed split, and as elastic pools.

In each round a pipeline generates rollouts, whose lengths have a long tail, and then trains on two GPUs. The work
is sleep, so what is measured is the scheduling.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from random import Random

import leaselet

GPUS, TRAINING_GPUS = 8, 2
LOAD_S, TRAINING_S, HOLD_S = 0.5, 1.0, 0.5


@dataclass(frozen=True)
class Pipeline:
    name: str
    # How long each rollout of each round takes.
    rounds: list[list[float]]

    @staticmethod
    def of(name: str, rounds: int, rollouts: int) -> "Pipeline":
        random = Random(name)
        return Pipeline(
            name, [[min(3.0, random.lognormvariate(-1.5, 1)) for _ in range(rollouts)] for _ in range(rounds)]
        )


class Policy:
    def __init__(self) -> None:
        time.sleep(LOAD_S)
        self.version = 0

    def load(self, version: int) -> None:
        self.version = version

    def rollout(self, seconds: float) -> int:
        time.sleep(seconds)
        return self.version

    # With these two, a member gives up its GPU without having to load its model again.

    def suspend(self) -> None:
        time.sleep(0.02)

    def resume(self) -> None:
        time.sleep(0.02)


def run(client: leaselet.Client, pipeline: Pipeline, queue: str) -> None:
    with client.elastic_pool(Policy, estimate=len(pipeline.rounds[0]), gpus=1, queue=queue, hold_time=HOLD_S) as pool:
        for version, lengths in enumerate(pipeline.rounds):
            pool.new_round(estimate=len(lengths))
            pool.broadcast("load", version)
            futures = [pool.submit("rollout", seconds) for seconds in lengths]
            for done, future in enumerate(as_completed(futures), 1):
                assert future.result() == version, "a rollout used old weights"
                pool.report(done, len(lengths))
            training = client.submit_job(["sleep", str(TRAINING_S)], gpus=TRAINING_GPUS, queue=queue, priority=1)
            assert training.wait().state == "succeeded"


def finish_s(pipelines: list[Pipeline], is_split: bool) -> float:
    with leaselet.LocalCluster(cpus=2 * GPUS, gpus=GPUS) as cluster, cluster.client() as client:
        for pipeline in pipelines:
            client.set_queue(pipeline.name, cap={"gpus": GPUS // 2})
        started_at = time.monotonic()
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda one: run(client, one, one.name if is_split else "default"), pipelines))
        return time.monotonic() - started_at


def ideal_s(pipelines: list[Pipeline]) -> float:
    """No scheduler can beat keeping every GPU busy, nor one pipeline having them all to itself."""
    busy_s = sum(sum(lengths) + TRAINING_GPUS * TRAINING_S for one in pipelines for lengths in one.rounds) / GPUS
    alone_s = max(sum(max(sum(lengths) / GPUS, *lengths) + TRAINING_S for lengths in one.rounds) for one in pipelines)
    return LOAD_S + max(busy_s, alone_s)


def main() -> None:
    pipelines = [Pipeline.of("large", rounds=3, rollouts=160), Pipeline.of("small", rounds=4, rollouts=24)]
    split_s, elastic_s, best_s = finish_s(pipelines, True), finish_s(pipelines, False), ideal_s(pipelines)
    print(f"Half and half  {split_s:5.1f} s")
    print(f"Elastic pools  {elastic_s:5.1f} s   {split_s / elastic_s:.2f} x sooner")
    print(f"The ideal      {best_s:5.1f} s   {split_s / best_s:.2f} x")
    sys.exit(0 if split_s / elastic_s >= 1.3 else "That is less than 1.3 x.")


if __name__ == "__main__":
    main()
