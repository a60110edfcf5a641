"""The flags and the output of `shardwise verify`. Importing this does not import torch."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from shardwise.train._errors import RunError
from shardwise.train._plan.flags import add_model_flags, count, model_config, positive

_TOLERANCES = {"float64": 1e-9, "float32": 1e-3}
# Flag, type, default, help.
_NUMBERS: list[tuple[str, Callable[[str], float], int | None, str]] = [
    ("--steps", count, 3, "optimizer steps"),
    ("--length", count, None, "tokens in a row (default: about 32)"),
    ("--batch-rows", count, None, "rows in a step (default: 2 * pp micro-batches a data rank)"),
    ("--micro-rows", count, 1, "rows in one forward pass of one rank"),
    ("--seed", int, 0, "fixes the weights, the documents and dropout"),
    ("--tolerance", positive, None, "the difference allowed (default: 1e-9, or 1e-3 in float32)"),
    ("--timeout", positive, 600, "seconds to wait for the ranks"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Make `parser` that of `shardwise verify`."""
    parser.set_defaults(command=_verify)
    add_model_flags(parser)
    parser.add_argument(
        "--layout", required=True, metavar="SPEC", help="the layout to check, such as pp=2,tp=2,sp"
    )
    parser.add_argument(
        "--dtype", choices=_TOLERANCES, default="float64", help="(default: float64)"
    )
    for name, kind, default, about in _NUMBERS:
        about += "" if default is None else f" (default: {default})"
        parser.add_argument(name, type=kind, default=default, metavar="N", help=about)


def _verify(
    *,
    model: str,
    overrides: Sequence[tuple[str, Any]],
    layout: str,
    tolerance: float | None,
    timeout: float,
    **options: Any,
) -> None:
    from shardwise.train._verify import compare, make_trial

    config = model_config(model, overrides)
    if not config.dropout and "dropout" not in dict(overrides):
        config = config.replace(dropout=0.1)
    trial = make_trial(config, layout, **options)
    tolerance = tolerance or _TOLERANCES[trial.dtype]
    print(
        f"{model} at {trial.layout} against one process: {trial.steps} steps of {trial.batch_rows} "
        f"packed rows of {trial.length} tokens, {trial.dtype}, dropout {config.dropout:g}.",
        flush=True,
    )
    differences = compare(trial, timeout)
    ranked = sorted(differences, key=differences.__getitem__, reverse=True)
    width = max(map(len, ranked))
    for name in ranked:
        print(f"{name:{width}}  {differences[name]:.1e}")
    worst = f"the worst difference is {differences[ranked[0]]:.1e}, in {ranked[0]}"
    if differences[ranked[0]] > tolerance:
        raise RunError(f"{trial.layout} differs from one process by over {tolerance:g}: {worst}")
    print(f"{trial.layout} agrees with one process within {tolerance:g}: {worst}.")
