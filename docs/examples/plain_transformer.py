"""A hand-written transformer in plain PyTorch: the start of with_layers.py and with_moe.py.

Run it with `python docs/examples/plain_transformer.py`.
"""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, D_MODEL, HEAD_DIM, D_FF, SEQ = 256, 32, 8, 64, 12
TEXT = b"However a job is split, its loss and every gradient equal those of one process."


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
        self.mlp = nn.Sequential(nn.Linear(D_MODEL, D_FF), nn.GELU(), nn.Linear(D_FF, D_MODEL))

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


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
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0)
    rows = torch.tensor(list(TEXT)).unfold(0, SEQ + 1, SEQ)
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(rows[:, :-1], rows[:, 1:])
        loss.backward()
        optimizer.step()
    return loss.detach()


if __name__ == "__main__":
    print(f"loss: {train(build()):.6f}")
