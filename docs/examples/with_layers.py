"""plain_transformer.py with its heads, MLPs and vocabulary split over two ranks.

Run it with `torchrun --standalone --nproc-per-node 2 docs/examples/with_layers.py`.

It takes the plain model's initial weights, and checks itself against that model's training.
"""

import plain_transformer as plain
import torch
import torch.nn.functional as F
from torch import nn

from shardwise import layers, state

VOCAB, D_MODEL, HEAD_DIM, D_FF, SEQ = 256, 32, 8, 64, 12
TEXT = b"However a job is split, its loss and every gradient equal those of one process."
grid = state.Grid(state.Layout(tp=2), device="cpu")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = layers.ColumnParallelLinear(D_MODEL, D_MODEL, grid=grid)
        self.key = layers.ColumnParallelLinear(D_MODEL, D_MODEL, bias=False, grid=grid)
        self.value = layers.ColumnParallelLinear(D_MODEL, D_MODEL, grid=grid)
        self.output = layers.RowParallelLinear(D_MODEL, D_MODEL, grid=grid)

    def forward(self, x):
        x = layers.SharedInput(x, grid)  # one all-reduce in backward, not three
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
        self.mlp = nn.Sequential(
            layers.ColumnParallelLinear(D_MODEL, D_FF, grid=grid),
            nn.GELU(),
            layers.RowParallelLinear(D_FF, D_MODEL, grid=grid),
        )

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = layers.VocabParallelEmbedding(VOCAB, D_MODEL, grid=grid)
        self.positions = nn.Embedding(SEQ, D_MODEL)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(D_MODEL)
        self.head = layers.LMHead(D_MODEL, VOCAB, grid=grid)

    def forward(self, ids, targets):
        x = self.blocks(self.embedding(ids) + self.positions.weight)
        return self.head(self.norm(x), targets)


def build():
    model = Transformer().double()
    state.load_full_state_dict(model, plain.build().state_dict())
    return model


def train(model):
    """Take three steps and return the last loss. Its gradients stay on the model."""
    optimizer = torch.optim.AdamW(state.param_groups(model, weight_decay=0.0))
    rows = torch.tensor(list(TEXT)).unfold(0, SEQ + 1, SEQ)
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(rows[:, :-1], rows[:, 1:])
        loss.backward()
        state.sync_gradients(model, grid)
        optimizer.step()
    return loss.detach()


def results(model, train):
    return {"loss": train(model)} | {
        name: state.full_tensor(p.grad) for name, p in model.named_parameters()
    }


if __name__ == "__main__":
    found, expected = results(build(), train), results(plain.build(), plain.train)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)
    difference = max((found[name] - expected[name]).abs().max() for name in expected)
    print(f"loss: {found['loss']:.6f}, difference from one process: {difference:.1e}")
