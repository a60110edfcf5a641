"""The learning rate as a function of the step, so a checkpoint holds no scheduler."""

import math

WARMUP_SHARE = 0.1
FINAL_SHARE = 0.1


def learning_rate(step: int, steps: int, peak: float) -> float:
    """The rate of `step`, from 1 to `steps`: a line up to `peak`, then a cosine to its tenth."""
    warmup = math.ceil(WARMUP_SHARE * steps)
    if step <= warmup:
        return peak * step / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return peak * (FINAL_SHARE + (1 - FINAL_SHARE) * cosine)
