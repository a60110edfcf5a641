"""What a run shows while it trains."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from tqdm import tqdm

_PLAIN_LINES = 20


def say(line: str) -> None:
    """Print a line of status to stderr, which leaves stdout to results."""
    tqdm.write(line, file=sys.stderr)


@contextmanager
def progress(done: int, last: int) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Yield a function that shows a step's metrics: in a bar on a terminal, or as plain lines."""
    every = min(100, math.ceil(last / _PLAIN_LINES))
    with tqdm(initial=done, total=last, unit="step", dynamic_ncols=True, disable=None) as bar:

        def show(metrics: Mapping[str, float]) -> None:
            step = metrics["step"]
            status = f"loss {metrics['loss']:.4f}, {metrics['tokens_per_second']:,.0f} tokens/s"
            if not bar.disable:
                bar.set_postfix_str(status, refresh=False)
                bar.update()
            elif step in (done + 1, last) or step % every == 0:
                say(f"step {step}/{last}: {status}")

        yield show
