"""Our MoE inside a DistributedDataParallel program, with its experts split over the ranks.

Run it with `torchrun --standalone --nproc-per-node 2 docs/examples/ddp_moe.py`.
"""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwise import state
from shardwise.moe import MoE


class Model(nn.Module):
    def __init__(self, grid=None):
        super().__init__()
        self.linear = nn.Linear(8, 16, dtype=torch.float64)
        self.moe = MoE(16, 32, num_experts=4, grid=grid, dtype=torch.float64)
        state.initialize(self, seed=0)

    def forward(self, x):
        y, routing = self.moe(self.linear(x))
        return y.square().mean() + 0.01 * routing.balance.mean


ranks = 2
grid = state.Grid(state.Layout(dp=ranks, ep=ranks), device="cpu")
batch = torch.linspace(-99, 99, ranks * 2 * 5 * 8, dtype=torch.float64).sin().view(-1, 5, 8)

model = Model(grid)
state.exclude_from_ddp(model)  # the experts differ between ranks
wrapped = DistributedDataParallel(model)
loss = wrapped(batch.chunk(ranks)[grid.data_rank])
loss.backward()  # DDP averages the other gradients
state.sync_gradients(wrapped, grid, reduce="mean")

# One process, on the whole batch.
alone = Model()
expected = alone(batch)
expected.backward()
gaps = [state.collectives.reduce(loss.detach(), grid.group("data")) / ranks - expected.detach()]
for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
    gaps.append(state.full_tensor(ours.grad) - theirs.grad)
difference = max(float(gap.abs().max()) for gap in gaps)
print(f"difference from one process: {difference:.1e}")
assert difference < 1e-9
