"""The loss of a block of logits and its gradient, when each tp rank has a part of the vocabulary.

With z the logits after multiplier and cap, L = logsumexp(z), t the target and e the smoothing:

    loss = L - (1 - e) z[t] - e mean(z) + z_loss L^2
    dloss/dz = softmax(z) (1 + 2 z_loss L) - (1 - e) onehot(t) - e / vocab_size
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.layers._embedding import vocab_shard
from shardwise.state import Grid, at_least_float32, collectives


@dataclass(frozen=True)
class Objective:
    grid: Grid
    vocab_size: int
    label_smoothing: float
    z_loss: float
    multiplier: float
    soft_cap: float | None
    low_precision: bool

    def __post_init__(self) -> None:
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing={self.label_smoothing} must be between 0 and 1.")
        if self.soft_cap is not None and not self.soft_cap > 0:
            raise ValueError(f"soft_cap={self.soft_cap} must be above 0, or None.")

    def precise(self, logits: Tensor) -> Tensor:
        return logits if self.low_precision else at_least_float32(logits)

    def losses_(self, logits: Tensor, targets: Tensor, scale: Tensor | None) -> Tensor:
        """The `[tokens]` losses of `[tokens, vocab / tp]` logits, in one small collective.

        It overwrites `logits`; given `scale`, with the gradient of `(losses * scale).sum()`.
        """
        smoothing = self.label_smoothing
        z = logits if self.multiplier == 1 else logits.mul_(self.multiplier)
        slope = None
        if self.soft_cap is not None:
            z.div_(self.soft_cap).tanh_()
            slope = None if scale is None else z.square().neg_().add_(1)
            z.mul_(self.soft_cap)

        mine = vocab_shard(self.vocab_size, self.grid)
        here = (targets >= mine.start) & (targets < mine.stop)
        column = ((targets - mine.start) * here)[:, None]
        expected = at_least_float32(z.gather(1, column)[:, 0]).where(here, 0) * (1 - smoothing)
        if smoothing:
            expected += z.sum(1, dtype=expected.dtype) * (smoothing / self.vocab_size)

        # The clamp keeps a shard whose logits are all -inf from making NaN.
        peak = z.amax(1).clamp_(min=torch.finfo(z.dtype).min)
        exp = z.sub_(peak[:, None]).exp_()
        log_sum = exp.sum(1, dtype=expected.dtype).log_() + peak
        shards = collectives.gather(torch.stack([log_sum, expected])[None], self.grid.group("tp"))
        log_sum, expected = shards[:, 0].logsumexp(0), shards[:, 1].sum(0)

        if scale is not None:
            scale = scale * self.multiplier
            factor = scale * (peak - log_sum).exp() * (1 + 2 * self.z_loss * log_sum)
            gradient = exp.mul_(factor[:, None])
            gradient.scatter_add_(1, column, (scale * here * (smoothing - 1)).to(z.dtype)[:, None])
            if smoothing:
                gradient.sub_(scale[:, None] * (smoothing / self.vocab_size))
            if slope is not None:
                gradient.mul_(slope)
        losses = log_sum - expected
        return losses + self.z_loss * log_sum.square() if self.z_loss else losses
