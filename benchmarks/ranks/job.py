"""A real DDP job for ``torchrun``. Its arguments are the steps, and the steps a second."""

import sys
import time

import torch

import trainmon

STEPS, RATE = map(int, sys.argv[1:])


class Slow(torch.nn.Sequential):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        time.sleep(1 / RATE - time.time() % (1 / RATE))
        return super().forward(inputs)


torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
layers = Slow(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.Adam(model.parameters())
with trainmon.StatsListener(model, optimizer, run_id="recorded") as listener:
    for _ in range(STEPS):
        inputs = torch.randn(16, 8)
        loss = torch.nn.functional.cross_entropy(model(inputs), (inputs[:, 0] > 0).long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        listener.step(loss)
torch.distributed.destroy_process_group()
