"""The learning rate as a function of the step, so a checkpoint holds no scheduler."""

import math

WARMUP_SHARE = 0.1
FINAL_SHARE = 0.1


def learning_rate(
    step: int, steps: int, peak: float, warmup: int | None = None, decay: str = "cosine"
) -> float:
    """The rate of `step`, from 1 to `steps`: a line up to `peak`, then a decay to its tenth."""
    warmup = math.ceil(WARMUP_SHARE * steps) if warmup is None else warmup
    if step <= warmup:
        return peak * step / warmup
    if decay == "constant":
        return peak
    progress = (step - warmup) / (steps - warmup)
    left = 1 - progress if decay == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return peak * (FINAL_SHARE + (1 - FINAL_SHARE) * left)
