"""`--lora-rank`: training, resuming, and all that reads such a run."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from shardwise import checkpoint
from shardwise.data import ByteTokenizer
from shardwise.gpt import GPT, GPTConfig, load_pretrained, save_pretrained
from shardwise.state import Layout, initialize
from shardwise.train import (
    GPTModel,
    RunError,
    Settings,
    Trainer,
    TrainSpec,
    TransformersModel,
    evaluate,
    export,
    generate_text,
    load_model,
    read_metrics,
    train,
)
from shardwise.train._cli.main import main
from shardwise.train._job.needs import least_held
from shardwise.train._spec.spec import load_spec
from shardwise.train._step.recipe import Recipe

SMALL = {"num_layers": 2, "d_model": 8, "num_heads": 2}
SPARSE = {"model": "tiny-moe", "overrides": SMALL | {"moe.router_bias": True, "dropout": 0.1}}
MY_MODEL = f"{Path(__file__).parents[3]}/docs/examples/my_model.py:spec"
PLAIN = Settings(
    out="run", data=["data.txt"], length=16, batch_rows=4, steps=3, lr=0.02, dtype="float64"
)
IDS = torch.arange(40, 52)[None]
soak = partial(pytest.param, marks=pytest.mark.soak)
close = partial(assert_close, rtol=1e-9, atol=1e-11)


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shardwise.train._report.picture.draw_picture", lambda folder: None)
    Path("data.txt").write_text(" ".join(str(n**3) for n in range(60)))
    return replace(PLAIN, lora_rank=2, lora_alpha=6.0)


def pretrained(folder="source", seed=5, **changes):
    initialize(model := GPT(GPTConfig(257, 8, 2, 2, init_std=0.2, **changes)), seed)
    save_pretrained(model, folder)
    ByteTokenizer().save(Path(folder))
    return model.eval()


def losses(out):
    return [line["loss"] for line in read_metrics(out)]


def stored(path):
    return checkpoint.contents(f"run/checkpoint/{path}").tensors


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("dp=1", "dp=1"),
        soak("pp=2,tp=2,sp,etp=2", "fsdp=2,cp=2,ep=2"),
        soak("fsdp=2,tp=2,ep=2,etp=2", "pp=2,dp=2"),
    ],
)
def test_a_run_resumes_on_another_layout_and_stores_its_frozen_weights_once(run, first, second):
    run = replace(run, **SPARSE, keep=3, save_every=1)
    train(replace(run, out="whole"))
    train(replace(run, layout=first, stop_after=1))
    written = {x: x.stat().st_mtime_ns for x in Path("run/checkpoint/frozen").iterdir()}
    train(Settings(out="run", layout=second))
    close(losses("run"), losses("whole"))
    close(load_model("run").state_dict(), load_model("whole").state_dict())
    assert written == {x: x.stat().st_mtime_ns for x in Path("run/checkpoint/frozen").iterdir()}
    names = [x for x in stored("step-00000003") if x.startswith(("model.", "optimizer."))]
    assert all("lora." in name or name.endswith("router.bias") for name in names)
    assert not load_model("run").blocks["0"].mlp.router.bias.any()


def test_all_that_reads_a_run_sees_its_adapters_and_none_needs_its_source(run):
    base = pretrained().double()
    train(replace(run, model="source", eval_data=["data.txt"], stop_after=2))
    pretrained(seed=6)  # The folder now holds other weights.
    with Trainer(Settings(out="run")) as trainer:
        held_out = trainer.step()["eval_loss"]
        logits = trainer.stages[0].eval()(IDS).logits
    shutil.rmtree("source")
    assert (logits - base(IDS).logits).abs().max() > 1e-3
    close(load_model("run")(IDS).logits, logits)
    close(float(evaluate("run", ["data.txt"])), held_out)
    export("run", "merged")
    close(load_pretrained("merged", dtype=torch.float64)(IDS).logits, logits)
    export("run", "base", base=True)
    close(load_pretrained("base", dtype=torch.float64).state_dict(), base.state_dict())

    for out, settings in (("full", PLAIN), ("again", replace(run, lora_rank=3))):
        train(replace(settings, out=out, model="run", lr=0.0, steps=1))
        close(load_model(out)(IDS).logits, logits)
    assert generate_text("run", "1 8", max_new_tokens=6) == generate_text(
        "full", "1 8", max_new_tokens=6
    )


@pytest.mark.parametrize("layout", ["dp=1", soak("fsdp=2,tp=2,ep=2"), soak("pp=2,fsdp=2")])
def test_under_bfloat16_frozen_weights_have_16_bits_and_merge_in_32(run, layout):
    base = pretrained(num_experts=2).state_dict()
    train(replace(run, model="source", dtype="bfloat16", layout=layout, stop_after=2))
    train(Settings(out="run", layout="dp=1", eval_data=["data.txt"]))
    for name, (dtype, _) in (stored("frozen") | stored("step-00000003")).items():
        if name.startswith("model."):
            precise = "lora." in name or "router" in name
            assert dtype == (torch.float32 if precise else torch.bfloat16), name
    last = read_metrics("run")[-1]["eval_loss"]
    assert float(evaluate("run", ["data.txt"], micro_rows=4)) == pytest.approx(last, rel=1e-6)
    name = "blocks.1.mlp.experts.up"
    a, b = checkpoint.read("run/checkpoint/step-00000003", f"model.{name}_lora").values()
    expected = base[name].bfloat16().float() + 3 * b @ a
    assert_close(load_model("run").state_dict()[name], expected)
    export("run", "merged", dtype="bfloat16", layout="tp=2,etp=2" if "=2" in layout else None)
    assert_close(load_pretrained("merged").state_dict()[name], expected.bfloat16().float())


@pytest.mark.soak
@pytest.mark.parametrize(
    ("model", "changes", "layout"),
    [
        (GPTModel(), {}, "dp=1"),
        (GPTModel(), {"num_experts": 2}, "dp=1"),
        (TransformersModel(), {}, "dp=1"),
        (TransformersModel(), {}, "fsdp=2,tp=2,sp"),
    ],
    ids=str,
)
def test_peft_loads_an_exported_adapter_onto_the_source(run, model, changes, layout):
    import peft
    import transformers

    pretrained(**changes)
    run = replace(run, model="source", dtype="float32")
    train(replace(run, layout=layout, stop_after=2), TrainSpec(model=model))
    train(Settings(out="run", layout="dp=1"), TrainSpec(model=model))
    train(replace(run, out="whole"), TrainSpec(model=model))
    assert losses("run") == pytest.approx(losses("whole"), rel=1e-5)
    main(["export", "run", "adapter", "--adapter"])
    main(["export", "run", "merged"])
    assert (
        json.loads(Path("adapter/adapter_config.json").read_text())["base_model_name_or_path"]
        == "source"
    )
    load = transformers.AutoModelForCausalLM.from_pretrained
    logits = peft.PeftModel.from_pretrained(load("source"), "adapter")(IDS).logits
    assert_close(logits, load("merged")(IDS).logits)
    assert_close(logits, load_model("run")(IDS).logits)
    assert (logits - load("source")(IDS).logits).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("start", "base"),
    [({"model": "source"}, "source"), ({"model": "runs/a"}, None), ({"init_from": "runs/a"}, None)],
)
def test_an_adapter_never_names_a_run_as_its_base_even_one_that_is_gone(run, start, base):
    pretrained()
    train(replace(PLAIN, out="runs/a", model="source", steps=1))
    train(replace(run, **start, steps=2, stop_after=1))
    shutil.rmtree("runs")
    train(Settings(out="run"))
    export("run", "adapter", adapter=True)
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == base


@pytest.mark.soak
def test_a_model_of_ones_own_takes_adapters(run):
    run, spec = replace(run, spec=MY_MODEL), load_spec(MY_MODEL)
    train(replace(run, out="whole"))
    train(replace(run, layout="pp=2,tp=2", stop_after=1))
    train(Settings(out="run", layout="fsdp=2"))
    close(losses("run"), losses("whole"))
    close(load_model("run", spec).state_dict(), load_model("whole", spec).state_dict())
    train(replace(PLAIN, out="plain", spec=MY_MODEL, steps=1))
    close(losses("run")[0], losses("plain")[0])


@pytest.mark.soak
@pytest.mark.parametrize(
    "flags",
    [
        "--model tiny-moe --layout pp=2,tp=2,sp,etp=2 --schedule zero-bubble --set num_layers=4",
        "--model tiny-moe --layout fsdp=2,cp=2,ep=2 --lora-targets experts blocks.1",
    ],
)
def test_verify_compares_the_adapters(flags, capsys):
    main(["verify", "--lora-rank", "2", "--steps", "2", *flags.split()])
    out = capsys.readouterr().out
    assert "up_lora.B" in out
    assert "agrees with one process within 1e-09" in out


@pytest.mark.soak
def test_a_run_with_remote_checkpoints_outlives_its_folder(run, tmp_path):
    place = f"memory://{tmp_path.name}"
    run = replace(run, overrides=SMALL, lora_targets=("query", "mlp"))
    train(replace(run, out="whole"))
    train(replace(run, checkpoints=place, stop_after=2))
    shutil.rmtree("run")
    train(replace(run, checkpoints=place))
    close(load_model("run").state_dict(), load_model("whole").state_dict())


@pytest.mark.soak
def test_transformers_own_experts_stay_frozen_and_must_be_left_out(run):
    pretrained(num_experts=2)
    run, spec = replace(run, model="source", dtype="bfloat16"), TrainSpec(model=TransformersModel())
    with pytest.raises(RunError, match=r"experts\.gate_up_proj can take no adapter"):
        train(run, spec)
    train(replace(run, lora_targets=["q_proj", "o_proj"], layout="fsdp=2,ep=2", stop_after=2), spec)
    train(Settings(out="run", layout="dp=1"), spec)
    experts = stored("frozen")["model.model.layers.0.mlp.experts.down_proj"]
    assert experts.dtype == torch.bfloat16
    assert generate_text("run", "1 8", max_new_tokens=2) is not None
    export("run", "adapter", adapter=True)
    with pytest.raises(RunError, match="PEFT adapter"):
        train(replace(PLAIN, out="next", model="adapter"))


def test_frozen_weights_that_are_lost_or_another_runs_are_refused(run):
    run = replace(run, overrides=SMALL, stop_after=1)
    train(run)
    train(replace(run, out="other", seed=1))
    shutil.rmtree("run/checkpoint/frozen")
    for problem in ("steps need the weights in", "has another run's weights"):
        for command in (partial(train, Settings(out="run")), partial(load_model, "run")):
            with pytest.raises(RunError, match=problem):
                command()
        shutil.copytree("other/checkpoint/frozen", "run/checkpoint/frozen", dirs_exist_ok=True)


def test_a_run_that_died_before_its_first_step_was_saved_starts_anew(run, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.Manager, "save_async", die)
        with pytest.raises(KeyboardInterrupt):
            train(replace(run, overrides=SMALL, steps=1))
    assert stored("frozen")
    train(replace(run, overrides=SMALL | {"d_model": 12}, steps=1))
    assert load_model("run").config.d_model == 12


class Unaware(GPTModel):
    def stages(self, build):
        return super().stages(replace(build, lora_rank=None))


def test_what_cannot_work_is_refused_by_name(run):
    pretrained()
    for settings, message in [
        (replace(run, lora_targets=["query", "q_proj"]), "'q_proj' matches no.*attention.query"),
        (replace(run, **SPARSE, bias_rate=0.1), "freezes the routers' biases"),
        (replace(run, model="source", overrides={"vocab_size": 260}), "new tokens could not learn"),
        (replace(PLAIN, lora_alpha=6.0), "--lora-alpha 6.0 would have no effect"),
    ]:
        with pytest.raises(RunError, match=message):
            train(settings)
    with pytest.raises(RunError, match=r"calls build\.shard"):
        train(replace(run, overrides=SMALL), TrainSpec(model=Unaware()))


def test_memory_and_flops_leave_out_what_frozen_weights_do_not_need(run):
    config = json.loads(json.dumps(GPTConfig(257, 64, 2, 2).to_dict()))
    recipe = Recipe.of(replace(run, dtype="bfloat16", lora_targets=["query"]), TrainSpec(), config)
    [held], frozen = least_held(recipe), recipe.num_parameters()
    assert sum(held.peak(recipe).values()) == 2 * frozen + 4 * (2 * 2 * 2 * 64)
    assert len(least_held(replace(recipe, layout=Layout(pp=2)))) == 2
    model = recipe.full_model("meta")
    assert recipe.flops(model, [16]) == pytest.approx(2 / 3 * model.flops([16]), rel=0.02)
