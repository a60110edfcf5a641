"""The decoder."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise.gpt._block import Block
from shardwise.gpt._config import GPTConfig
from shardwise.layers import LMHead, RMSNorm, VocabParallelEmbedding
from shardwise.packing import Documents, PackedBatch
from shardwise.state import Grid, Normal, Term, collectives

_IGNORE = -100


@dataclass
class GPTOutput:
    """The result of a call.

    Attributes:
        logits: without targets, `[batch, seq, vocab]`: whole, in natural order.
        loss: with targets, a scalar that is equal on ranks that share a row, and sums over data
            ranks and micro-batches to the step's loss.
        terms: each term of the loss over this call's rows, detached and before its weight.
    """

    logits: Tensor | None = None
    loss: Tensor | None = None
    terms: dict[str, Term] = field(default_factory=dict)


class GPT(nn.Module):
    """A decoder-only transformer over packed rows, with the same numbers in any layout."""

    def __init__(
        self,
        config: GPTConfig,
        grid: Grid | None = None,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.grid = grid = grid or Grid.alone()
        if grid.size("pp") > 1:
            raise ValueError(f"GPT is one whole model, which pp={grid.size('pp')} can't split.")
        if grid.size("experts") > 1 and not config.num_experts:
            raise ValueError(f"{grid.layout} splits experts, but num_experts=0: drop ep and etp.")
        where: dict[str, Any] = {"grid": grid, "dtype": dtype, "device": device}
        init = Normal(config.init_std)
        self.embedding = VocabParallelEmbedding(
            config.vocab_size, config.d_model, init=init, **where
        )
        self.blocks = nn.ModuleDict(
            {str(i): Block(config, **where) for i in range(config.num_layers)}
        )
        self.norm = RMSNorm(config.d_model, config.norm_eps, **where)
        tied = self.embedding if config.tie_embeddings else None
        self.head = LMHead(config.d_model, config.vocab_size, tied=tied, init=init, **where)

    def forward(
        self,
        input_ids: Tensor,
        segment_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        targets: Tensor | None = None,
        key: Tensor | None = None,
        totals: Mapping[str, Tensor] | None = None,
    ) -> GPTOutput:
        """Logits or, given targets, the loss. Every tensor is of whole rows, `[batch, seq]`.

        Args:
            segment_ids: 0 on padding, and one value for each document; by default a row is one.
            position_ids: by default each token's index in its document.
            targets: already shifted, with -100 where there is none.
            key: from `token_keys`, for layers that are random.
            totals: the step's `count`. By default this call, on all data ranks, is the step.
        """
        length = input_ids.shape[-1]
        segment_ids = torch.ones_like(input_ids) if segment_ids is None else segment_ids
        rows = {
            "segment_ids": segment_ids,
            "position_ids": position_ids,
            "targets": targets,
            "key": key,
        }
        for name, tensor in rows.items():
            if tensor is not None and (tensor.shape != input_ids.shape or tensor.ndim != 2):
                raise ValueError(
                    f"input_ids and {name} must both be [batch, seq], but they are "
                    f"{list(input_ids.shape)} and {list(tensor.shape)}."
                )

        def pad(x: Tensor, value: int = 0) -> Tensor:
            return F.pad(x, (0, -length % self.grid.layout.length_multiple), value=value)

        documents = Documents(pad(segment_ids))
        position_ids = documents.position_ids if position_ids is None else pad(position_ids)
        x = self.embedding(pad(input_ids))
        balances = []
        for block in self.blocks.values():
            x, routing = block(x, documents, position_ids)
            if routing:
                balances.append(routing.balance.sum)
        x = self.norm(x)
        if targets is None:
            return GPTOutput(logits=self.head(x)[:, :length])

        sums = {"cross_entropy": self.head(x, pad(targets, _IGNORE), reduction="sum")}
        if balances:
            sums["balance"] = torch.stack(balances).mean()
        counts = self._counts(targets, segment_ids)
        totals = totals or self._over_data_ranks(counts)
        weights = {"cross_entropy": 1.0, "balance": self.config.balance_weight}
        loss = torch.stack([weights[name] * Term(sums[name], totals[name]).mean for name in sums])
        terms = {name: Term(sums[name].detach(), counts[name]) for name in sums}
        return GPTOutput(loss=loss.sum(), terms=terms)

    def count(self, micro_batches: Iterable[PackedBatch]) -> dict[str, Tensor]:
        """Each term's count over a step's micro-batches and all data ranks, which all call this."""
        none = torch.zeros(0, dtype=torch.long, device=self.embedding.weight.device)
        totals = self._counts(none, none)
        for batch in micro_batches:
            for name, count in self._counts(batch.targets, batch.segment_ids).items():
                totals[name] += count.to(none.device)
        return self._over_data_ranks(totals)

    def _counts(self, targets: Tensor, segment_ids: Tensor) -> dict[str, Tensor]:
        counts = {"cross_entropy": (targets != _IGNORE).sum()}
        if self.config.num_experts:
            counts["balance"] = segment_ids.count_nonzero()
        return counts

    def _over_data_ranks(self, counts: dict[str, Tensor]) -> dict[str, Tensor]:
        totals = collectives.reduce(torch.stack(list(counts.values())), self.grid.group("data"))
        return dict(zip(counts, totals, strict=True))
