"""At the signal, every rank but a node's first exits at once with a failing code, which torchrun answers with TERM."""

import os
import sys

import torch
from torch import distributed
from witness import Witness

distributed.init_process_group("gloo")
witness = Witness(distributed.get_rank())
stopping = torch.tensor(0)
while not stopping:
    distributed.all_reduce(total := torch.tensor(distributed.get_rank() + 1))
    distributed.all_reduce(stopping := torch.tensor(witness.step(total.item())))
distributed.destroy_process_group()
if os.environ["LOCAL_RANK"] != "0" and os.environ["LEASELET_ATTEMPT"] == "1":
    witness.save(seconds=0)
    sys.exit(143)
witness.save()
