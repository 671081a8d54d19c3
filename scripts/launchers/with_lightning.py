"""Lightning's Trainer, with no word on nodes or devices."""

import lightning
import torch
from torch.utils.data import DataLoader
from witness import Witness


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        total = self.trainer.strategy.reduce(torch.tensor(self.global_rank + 1.0), reduce_op="sum")
        stopping = self.trainer.strategy.reduce(torch.tensor(witness.step(total.item())), reduce_op="sum")
        self.trainer.should_stop = bool(stopping)
        return self.weight.square().sum()

    def on_train_start(self) -> None:
        global witness
        witness = Witness(self.global_rank)

    def on_train_end(self) -> None:
        witness.save()


if __name__ == "__main__":
    trainer = lightning.Trainer(max_epochs=1, barebones=True)
    trainer.fit(Model(), DataLoader(range(10**5), num_workers=1))
