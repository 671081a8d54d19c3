"""Accelerate, with no arguments."""

import torch
from accelerate import Accelerator
from witness import Witness

accelerator = Accelerator()
witness = Witness(accelerator.process_index)
stopping = 0
while not stopping:
    total = accelerator.reduce(torch.tensor(accelerator.process_index + 1), "sum")
    stopping = accelerator.reduce(torch.tensor(witness.step(total.item())), "sum").item()
witness.save()
accelerator.end_training()
