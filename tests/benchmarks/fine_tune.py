"""`shardwise train` fine-tunes SmolLM2-135M on Debian's fortunes, on two ranks in bfloat16."""

import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

import peer_training
import torch
import transformers
from fortunes import read_fortunes
from harness import OURS, Table, check_agreement, has_bfloat16, need_devices, on_ranks

from shardwise.train import Settings, read_metrics

MODEL, RANKS = "HuggingFaceTB/SmolLM2-135M", 2


def measure(setup):
    need_devices(setup, RANKS)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = Settings(
            out=folder / "run",
            model=one_layer(folder / "model") if setup.smoke else MODEL,
            data=[folder / "train.jsonl"],
            eval_data=[folder / "held_out.jsonl"],
            layout=f"dp={RANKS}",
            steps=1 + setup.rounds(setup.pick(5, cuda=50, smoke=2)),
            batch_rows=setup.pick(RANKS, cuda=16 * RANKS, smoke=RANKS),
            length=setup.pick(256, cuda=1024, smoke=32),
            lr=1e-4,
            warmup=0,
            decay="constant",
            dtype="bfloat16",
            device=setup.device,
            compile=True,
        )
        documents, held_out = write_texts(settings, held_out=setup.pick(24, cuda=500, smoke=4))
        before = held_out_loss(settings, held_out)
        runs = {OURS: train(settings)}
        for name, compiled in {"compiled": True, "eager": False}.items():
            theirs = replace(settings, compile=compiled)
            runs[f"transformers, packed, {name}"] = on_ranks(peer, RANKS, setup, theirs, documents)
    yield table(setup, settings, runs, before)
    if not runs[OURS][-1]["eval_loss"] < before:
        raise AssertionError("The held-out loss did not fall.")


def load(settings, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        settings.model, dtype=torch.float32, **options
    )
    return model.to(settings.device)


def one_layer(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=1)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return str(folder)


def write_texts(settings, held_out):
    """Write both files, of distinct texts that fit in a row. Return their tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    texts = sorted(set(read_fortunes()))
    random.Random(0).shuffle(texts)
    ids = ([*tokens, tokenizer.eos_token_id] for tokens in tokenizer(texts).input_ids)
    tokens = {text: x for text, x in zip(texts, ids, strict=True) if len(x) <= settings.length}
    parts = [*tokens][held_out:], [*tokens][:held_out]
    for path, part in zip([*settings.data, *settings.eval_data], parts, strict=True):
        path.write_text("\n".join(json.dumps({"text": text}) for text in part))
    return [[tokens[text] for text in part] for part in parts]


@torch.no_grad()
def held_out_loss(settings, documents):
    """That of the model as it comes, by transformers in float32."""
    model, count = load(settings), sum(len(document) - 1 for document in documents)
    rows = (torch.tensor([document], device=model.device) for document in documents)
    return sum(float(model(row, labels=row, num_items_in_batch=count).loss) for row in rows)


def train(settings):
    """The metrics of the real command, with one thread a rank like every side."""
    command = [sys.executable, "-m", "shardwise.train", "train", "--compile"]
    command += ["--data", *settings.data, "--eval-data", *settings.eval_data]
    names = "out model layout steps batch_rows length lr warmup decay dtype device"
    for name in names.split():
        command += [f"--{name.replace('_', '-')}", getattr(settings, name)]
    subprocess.run(map(str, command), env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    return read_metrics(settings.out)


def peer(setup, settings, documents):
    transformers.logging.disable_progress_bar()
    model = load(settings, attn_implementation=peer_training.packed_attention(setup.device))
    return list(peer_training.train(model, documents, settings))


def table(setup, settings, runs, before):
    def column(lines, name):
        return {name: torch.tensor([line[name] for line in lines])}

    for side, lines in runs.items():
        for name, tolerance in {"tokens": 0, "cross_entropy": 1e-2}.items():
            check_agreement(side, column(lines, name), column(runs[OURS], name), tolerance)
    timed = {side: lines[1:] for side, lines in runs.items()}  # The first step compiles.
    seconds = {side: [x["tokens"] / x["tokens_per_second"] for x in timed[side]] for side in runs}
    speeds = {side: median(x["tokens_per_second"] for x in timed[side]) for side in runs}
    title = (
        f"{MODEL} at {settings.layout} in bfloat16, "
        f"{settings.steps} steps of {settings.batch_rows} rows of {settings.length} tokens"
    )
    notes = [f"held-out loss: {before:.3f} before, {runs[OURS][-1]['eval_loss']:.3f} after"]
    if setup.device == "cpu" and not has_bfloat16():
        notes.append("this CPU has no bfloat16 instructions, so every side emulates them")
    return Table(title, seconds, figures={"tokens/s": speeds}, notes=notes)
