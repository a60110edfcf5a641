"""`shardwise verify`."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardwise.train._cli.flags import add_model_flags, add_settings, count, positive, spec_of
from shardwise.train._errors import RunError
from shardwise.train._settings import Settings
from shardwise.train._terminal import printable

_TOLERANCES = {"float64": 1e-9, "float32": 1e-3}
_TRANSFORMERS = 1e-5  # Its models compute norms and routing in float32, whatever their dtype.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_verify)
    add_model_flags(parser)
    about = "the layout to check, such as pp=2,tp=2,sp"
    parser.add_argument("--layout", required=True, metavar="SPEC", help=about)
    about = "(default: float64, or bfloat16 under --exact)"
    parser.add_argument("--dtype", choices=[*_TOLERANCES, "bfloat16"], help=about)
    add_settings(parser, "context", "micro_rows", "seed", "ignore_fields", steps=3, length=32)
    add_settings(parser, "lora_rank", "lora_alpha", "lora_targets", "objective", "dpo_beta")
    add_settings(parser, "optimizer", "exact")
    about = "rows in a step (default: train's, or enough to fill the layout)"
    parser.add_argument("--batch-rows", type=count, metavar="N", help=about)
    about = "the difference allowed (default: 1e-9; 1e-5 for transformers' own; 1e-3 in float32)"
    parser.add_argument("--tolerance", type=positive, metavar="X", help=about)
    about = "seconds to wait for the ranks (default: 600)"
    parser.add_argument("--timeout", type=positive, default=600, metavar="N", help=about)


def _verify(
    overrides: Sequence[tuple[str, Any]],
    dtype: str | None,
    batch_rows: int | None,
    tolerance: float | None,
    timeout: float,
    **flags: Any,
) -> None:
    from shardwise.state import Layout
    from shardwise.train._job.effects import check_flags
    from shardwise.train._job.fit import baseline, check_verify_fit
    from shardwise.train._job.source import configure, named_config
    from shardwise.train._job.verify import compare
    from shardwise.train._spec.model import Choice
    from shardwise.train._step.recipe import Recipe, parse_layout

    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise RunError("verify starts its own ranks: run it without torchrun")
    exact = flags.get("exact", False)
    if exact and tolerance:
        raise RunError("--exact demands equality: drop --tolerance")
    if dtype == "bfloat16" and not exact:
        raise RunError("in bfloat16, rounding would hide a fault: add --exact, or drop --dtype")
    flags["dtype"] = dtype or ("bfloat16" if exact else "float64")
    settings = Settings(out="", **flags)  # nothing is written
    layout, spec, fields = parse_layout(settings.layout), spec_of(settings.spec), dict(overrides)
    spec = spec.for_objective(settings)
    if axis := Layout.parse(settings.layout).open_axis:
        raise RunError(f"verify has no job whose ranks {axis}=-1 could take: write {axis}=2, say")
    # With fewer rows, some ranks or micro-batches would have nothing but padding to check.
    full = 2 * layout.pp * layout.data_size * (settings.micro_rows or 1)
    settings = replace(settings, batch_rows=batch_rows or max(settings.batch_rows, full))
    named, ignore = "model" in settings.given(), settings.ignore_fields
    config = named_config(spec.model, settings.model, fields, chosen=named, ignore=ignore)
    if config.get("dropout") == 0 and "dropout" not in fields and "model_type" not in config:
        config = configure(spec.model, Choice(settings.model, {"dropout": 0.1}, saved=config))
    check_verify_fit(settings, spec, config)
    recipe = Recipe.of(settings, spec, config)
    check_flags(recipe, settings.given())
    usual = 0 if exact else max(_TOLERANCES[settings.dtype], _TRANSFORMERS * recipe.by_transformers)
    tolerance, plain = tolerance or usual, parse_layout(baseline(settings).layout)
    other = "one process" if plain.world_size == 1 else str(plain)
    dropout = f", dropout {config['dropout']}" if "dropout" in config else ""
    print(
        f"{printable(settings.spec or settings.model)} at {layout} against {other}: "
        f"{settings.steps} steps of {settings.batch_rows} packed rows of {settings.length} tokens, "
        f"{settings.dtype}{dropout}.",
        flush=True,
    )
    differences = compare(recipe, tolerance, timeout)
    ranked = sorted(differences, key=differences.__getitem__, reverse=True)
    width = max(map(len, ranked))
    for name in ranked:
        print(f"{name:{width}}  {differences[name]:.1e}")
    worst = f"the worst difference is {differences[ranked[0]]:.1e}, in {ranked[0]}"
    if differences[ranked[0]] > tolerance:
        raise RunError(f"{layout} differs from {other} by over {tolerance:g}: {worst}")
    how = ", bit for bit" if exact else f" within {tolerance:g}: {worst}"
    print(f"{layout} agrees with {other}{how}.")
