"""The loop as a Python function: against a plain loop, across layouts, and across a resume."""

import json
import math
import re
from dataclasses import replace

import pytest
import torch

from shardwise import checkpoint
from shardwise.gpt import GPT, GPTConfig
from shardwise.packing import PackedLoader
from shardwise.state import initialize
from shardwise.testing import run
from shardwise.train import RunError, Settings, generate_text, load_model, read_metrics, train
from shardwise.train._cli.main import main

TEXTS = [f"{n} cubed is {n**3}" + "." * (n * 7 % 23) for n in range(16)]
SMALL = {"num_layers": 2, "d_model": 32, "d_ff": 24}


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    """The settings of six finished steps on one process. They cross the end of an epoch."""
    folder = tmp_path_factory.mktemp("one")
    data = folder / "data.jsonl"
    data.write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    settings = Settings(
        out=folder / "run",
        data=[data],
        model="tiny-moe",
        overrides=SMALL,
        steps=6,
        batch_rows=5,
        length=25,
        seed=3,
        dtype="float64",
    )
    train(settings)
    return settings


def assert_same_run(out, reference):
    for line, expected in zip(read_metrics(out), read_metrics(reference), strict=True):
        for measured in ("tokens_per_second", "tflops", "peak_memory"):
            del line[measured], expected[measured]
        assert line.pop("expert_load", None) == expected.pop("expert_load", None)
        assert line == pytest.approx(expected, rel=0, abs=1e-9)
    weights, expected = load_model(out).state_dict(), load_model(reference).state_dict()
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-9)


def test_the_loop_equals_a_plain_loop(one):
    model = GPT(GPTConfig.preset("tiny-moe", **SMALL), dtype=torch.float64)
    initialize(model, 3)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    documents = [[*text.encode(), 256] for text in TEXTS]
    loader = PackedLoader(documents, 25, 5, seed=3, epochs=None, overflow="split")
    for index, (line, batch) in enumerate(zip(read_metrics(one.out), loader, strict=False)):
        out = model(
            batch.input_ids,
            segment_ids=batch.segment_ids,
            position_ids=batch.position_ids,
            targets=batch.targets,
        )
        out.loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = 3e-3 * (0.55 + 0.45 * math.cos(math.pi * index / 5))
        optimizer.step()
        optimizer.zero_grad()
        expected = {name: (term.sum / term.count).item() for name, term in out.terms.items()}
        expected |= {"loss": out.loss.item(), "grad_norm": norm.item()}
        expected |= {"step": index + 1, "tokens": (batch.segment_ids != 0).sum().item()}
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=0, abs=1e-9)
    saved = load_model(one.out).state_dict()
    torch.testing.assert_close(saved, model.state_dict(), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("world_size", "first", "second"),
    [
        (2, "tp=2,sp", "dp=2"),
        pytest.param(2, "dp=2,etp=2", "tp=2,ep=2", marks=pytest.mark.soak),
        (4, "dp=2,tp=2,sp,ep=4", "dp=4,ep=2"),
        pytest.param(4, "tp=4", "dp=2,tp=2,ep=2", marks=pytest.mark.soak),
        (2, "pp=2", "fsdp=2"),
        pytest.param(4, "fsdp=2,cp=2", "pp=2,fsdp=2,ep=2", marks=pytest.mark.soak),
    ],
)
def test_a_resume_on_another_layout_equals_one_process(one, tmp_path, world_size, first, second):
    run(train, world_size, replace(one, out=tmp_path, layout=first, stop_after=3))
    run(train, world_size, replace(one, out=tmp_path, layout=second, micro_rows=1))
    assert_same_run(tmp_path, one.out)


def test_ranks_without_a_row_still_equal_one_process(one, tmp_path):
    train(replace(one, out=tmp_path / "one", batch_rows=1, steps=3))
    settings = replace(one, out=tmp_path / "many", batch_rows=1, steps=3)
    run(train, 4, replace(settings, layout="dp=4,ep=4", stop_after=2))
    train(replace(settings, layout="dp=1"))
    assert_same_run(tmp_path / "many", tmp_path / "one")


def test_steps_lost_after_the_last_save_are_logged_once(one, tmp_path, monkeypatch):
    save = checkpoint.Manager.save_async

    def fill_the_disk(manager, step, state):
        if step == 4:
            manager.wait()
            raise checkpoint.CheckpointError("No space left on device")
        return save(manager, step, state)

    settings = replace(one, out=tmp_path, save_every=2)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.Manager, "save_async", fill_the_disk)
        with pytest.raises(RunError, match="cannot save in .*: No space left"):
            train(settings)
    assert len(read_metrics(tmp_path)) == 4
    train(settings)
    assert_same_run(tmp_path, one.out)


def test_a_finished_run_is_left_alone_until_it_is_given_more_steps(one, tmp_path, capsys):
    settings = replace(one, out=tmp_path, steps=2)
    train(settings)
    before = read_metrics(tmp_path)
    train(settings)
    assert "already at step 2" in capsys.readouterr().err
    train(replace(settings, steps=3))
    assert "--steps was 2 and is now 3" in capsys.readouterr().err
    assert read_metrics(tmp_path)[:-1] == before


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"data": []}, "the data was .* 16 documents"),
        ({"overrides": SMALL | {"top_k": 1}}, "top_k was 2 and is now 1"),
        ({"overrides": SMALL | {"moe.noise": 0.5}}, "moe.noise was .* and is now 0.5"),
        ({"length": 32}, "--length was 25 and is now 32"),
        ({"batch_rows": 4}, "--batch-rows was 5 and is now 4"),
        ({"dtype": "float32"}, "dtype was float64 and is now float32"),
        ({"seed": 4}, "--seed was 3 and is now 4"),
    ],
)
def test_a_resume_with_other_data_or_another_model_is_refused(one, changes, difference):
    with pytest.raises(RunError, match=difference):
        train(replace(one, **changes))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lower_precision_learns_a_text_by_heart_in_float32_weights(tmp_path, dtype):
    data = tmp_path / "data.txt"
    data.write_text("naïve layouts")
    flags = {"steps": 60, "batch_rows": 1, "length": 16, "lr": 1e-2, "dtype": dtype}
    train(Settings(out=tmp_path, data=[data], model="tiny-moe", overrides=SMALL, **flags))
    assert {p.dtype for p in load_model(tmp_path).parameters()} == {torch.float32}
    assert generate_text(tmp_path, "na") == "ïve layouts"
    assert generate_text(tmp_path, "na", max_new_tokens=4) == "ïve"


def test_a_damaged_checkpoint_is_named(one, tmp_path):
    settings = replace(one, out=tmp_path)
    train(replace(settings, stop_after=1))
    shard = next(tmp_path.rglob("*.safetensors"))
    shard.unlink()
    with pytest.raises(RunError, match=f"cannot resume .*{shard.name}"):
        train(settings)
    with pytest.raises(RunError, match=f"cannot load .*{shard.name}"):
        load_model(tmp_path)


def test_without_data_it_says_what_it_trains_on(one, tmp_path, capsys):
    train(replace(one, out=tmp_path, data=[], steps=1))
    assert "pydoc_data.topics" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train --out run --set num_layer=2", "num_layer.*num_layers"),
        ("train --out run --set num_layers=two", "num_layers"),
        ("train --out run --set vocab_size=100", "vocab_size=100 .* 257"),
        ("train --out run --model huge", "huge"),
        ("train --out run --layout xp=2", "xp"),
        ("train --out run --model tiny-moe --layout dp=2,ep=4", "ep"),
        ("train --out run --layout pp=4 --schedule zbv", "8 stages, .* num_layers=4"),
        ("train --out run --layout pp=2 --micro-rows 8", "needs 2 micro-batches .* 8 rows into 1"),
        ("train --out run --eval-every 2", "needs --eval-data"),
        ("train --config none.toml", "cannot read none.toml"),
        ("train --out run --set num_heads=5", "--set: .*5"),
        ("train --out run --layout dp=2,ep=2", "num_experts=0"),
        ("train --out run --data .", "the folder holds no file of data"),
        ("generate run --prompt a", "no saved run in run"),
        ("generate run --prompt=", "--prompt is empty"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 1
    assert re.fullmatch(f"shardwise: .*{cause}.*\n", capsys.readouterr().err)
    assert not list(tmp_path.iterdir())


def test_a_layout_must_fit_the_ranks_that_are_running(one, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(RunError, match="it has 2 ranks, but 3 are running"):
        train(replace(one, layout="dp=2"))
