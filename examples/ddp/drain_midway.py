"""Runs train.py on two nodes, twice. The second time a node is drained midway, and the weights must come out the same.

It needs PyTorch, which Leaselet itself does not: pip install torch
"""

import sys
import tempfile
import time
from pathlib import Path

import torch

import leaselet


def train(client: leaselet.Client, drains: bool) -> dict[str, torch.Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).resolve().with_name("train.py"), folder]
        # All these nodes are on one machine, so gloo is kept to loopback.
        job = client.submit_job(command, nodes=2, retries=0, env={"GLOO_SOCKET_IFNAME": "lo"})
        if drains:
            while "step 750" not in job.logs() and job.status().state in ("queued", "running"):
                time.sleep(0.05)
            client.drain(job.status().nodes[0], deadline="20s")
        record = job.wait()
        print(job.logs())
        if (record.state, record.attempts) != ("succeeded", 1 + drains):
            sys.exit(f"{job.id} has {record.state} in attempt {record.attempts}. {record.reason}")
        return torch.load(Path(folder, "checkpoint.pt"))["weights"]


with leaselet.LocalCluster(nodes=3, cpus=1) as cluster, cluster.client() as client:
    print("Undisturbed:", flush=True)
    expected = train(client, drains=False)
    print("With rank 0's node drained:", flush=True)
    weights = train(client, drains=True)
if not all(torch.equal(weights[name], expected[name]) for name in expected):
    sys.exit("The weights differ.")
print(f"All {sum(tensor.numel() for tensor in weights.values()):,} weights are the same, bit for bit.")
