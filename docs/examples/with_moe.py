"""plain_transformer.py with a mixture of experts for its MLP, and two experts on each rank.

Run it with `torchrun --standalone --nproc-per-node 2 docs/examples/with_moe.py`.

Ten lines of the model and its training differ from the plain file. What follows
`if __name__` only checks the result, against the same code on one process.
"""

import torch
import torch.nn.functional as F
from torch import nn

from shardwise import moe, state

VOCAB, D_MODEL, HEAD_DIM, D_FF, SEQ = 256, 32, 8, 64, 12
TEXT = b"However a job is split, its loss and every gradient equal those of one process."
grid = state.Grid(state.Layout(dp=2, ep=2), device="cpu")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(D_MODEL, D_MODEL)
        self.key = nn.Linear(D_MODEL, D_MODEL, bias=False)
        self.value = nn.Linear(D_MODEL, D_MODEL)
        self.output = nn.Linear(D_MODEL, D_MODEL)

    def forward(self, x):
        projections = self.query(x), self.key(x), self.value(x)
        heads = [part.unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for part in projections]
        y = F.scaled_dot_product_attention(*heads, is_causal=True)
        return self.output(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.LayerNorm(D_MODEL)
        self.attention = Attention()
        self.mlp_norm = nn.LayerNorm(D_MODEL)
        self.mlp = moe.MoE(D_MODEL, D_FF, num_experts=4, top_k=2, activation="gelu", grid=grid)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        y, self.routing = self.mlp(self.mlp_norm(x))
        return x + y


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, D_MODEL)
        self.positions = nn.Embedding(SEQ, D_MODEL)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(D_MODEL)
        self.head = nn.Linear(D_MODEL, VOCAB, bias=False)

    def forward(self, ids, targets):
        x = self.blocks(self.embedding(ids) + self.positions.weight)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


def build():
    torch.manual_seed(0)
    return Transformer().double()


def train(model):
    """Take three steps and return the last loss. Its gradients stay on the model."""
    state.initialize(model, seed=0)
    optimizer = torch.optim.AdamW(state.param_groups(model, weight_decay=0.0))
    rows = torch.tensor(list(TEXT)).unfold(0, SEQ + 1, SEQ)
    rows = rows.tensor_split(grid.data_size)[grid.data_rank]
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(rows[:, :-1], rows[:, 1:])
        loss = loss + 0.01 * sum(block.routing.balance.mean for block in model.blocks)
        loss.backward()
        state.sync_gradients(model, grid, reduce="mean")
        optimizer.step()
    return loss.detach()


if __name__ == "__main__":

    def results():
        model = build()
        loss = state.collectives.reduce(train(model), grid.group("data")) / grid.data_size
        return {"loss": loss} | {
            name: state.full_tensor(p.grad) for name, p in model.named_parameters()
        }

    found = results()
    grid = state.Grid.alone()
    expected = results()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)
    difference = max((found[name] - expected[name]).abs().max() for name in expected)
    print(f"loss: {found['loss']:.6f}, difference from one process: {difference:.1e}")
