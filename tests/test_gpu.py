"""What only a GPU can show, each against the CPU or a plain reference.

`pytest tests/test_gpu.py` needs nothing installed from this repository, and skips without a GPU.
With `-m soak` the same bodies run on the CPU, with gloo in place of NCCL.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from device_steps import DOCUMENTS, FUSED, MODELS, train_and_generate
from torch.testing import assert_close

from shardwise.gpt import GPT
from shardwise.layers import linear_cross_entropy
from shardwise.moe import MoE
from shardwise.packing import PackedBatch, document_attention
from shardwise.packing._attention.kernels import flex as _flex
from shardwise.packing._attention.kernels import varlen as _varlen
from shardwise.state import fold_key, initialize, keyed_mask, keyed_uniform, token_keys
from shardwise.train import Settings, read_metrics, train

# Drivers and kernels warn in ways that differ by machine, and a cold compiler takes minutes.
pytestmark = [pytest.mark.filterwarnings("default"), pytest.mark.timeout(900)]

# The error allowed, as a share of a tensor's norm.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# Initial values and noise pass through float32's erfinv, whose last bit depends on the device.
ACROSS_DEVICES = 1e-4


@pytest.fixture(params=["cuda", pytest.param("cpu", marks=pytest.mark.soak)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    return request.param


def assert_near(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name in found:
        a, b = (torch.as_tensor(x[name]).detach().cpu().double() for x in (found, expected))
        assert a.shape == b.shape, name
        assert (a - b).norm() <= tolerance * b.norm() + 1e-12, name


def with_gradients(output, inputs):
    probe = torch.arange(output.numel()).cos().view(output.shape).bfloat16().to(output)
    gradients = torch.autograd.grad(output, list(inputs.values()), probe)
    return {"output": output, **dict(zip(inputs, gradients, strict=True))}


def draw(**shapes):
    """Values that every dtype holds exactly, so that only the computation rounds."""
    return {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}


def leaves(tensors, device="cpu", dtype=torch.float64):
    return {name: x.detach().to(device, dtype).requires_grad_() for name, x in tensors.items()}


def autocast(device, dtype):
    return torch.autocast(device, dtype, enabled=dtype.itemsize == 2)


def has_fast_kernels(device):
    return device == "cuda" and torch.cuda.get_device_capability() >= (8, 0)


def spy(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


SEGMENTS = torch.tensor([[1] * 290 + [2] + [3] * 29, [0] * 7 + [1] * 150 + [2] * 160 + [0] * 3])
QUERIES = {"all": [*range(320)], "zigzag": [*range(80), *range(240, 320)], "last": [315, 316]}


def plain_attention(query, key, value, positions, window):
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    back, mine = positions[:, None] - torch.arange(key.shape[1]), SEGMENTS[:, positions, None]
    seen = (mine == SEGMENTS[:, None]) & (back >= 0) & (back < (window or key.shape[1]))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[3] ** 0.5
    weights = scores.masked_fill(~seen[:, None], -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, value) * (mine != 0)[..., None]


@pytest.mark.parametrize(
    ("kv_heads", "head_dim", "dtype"),
    [
        (4, 64, torch.bfloat16),
        (2, 8, torch.float16),
        (1, 12, torch.bfloat16),
        (2, 8, torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("queries", QUERIES)
def test_attention_equals_a_dense_mask(device, queries, window, kv_heads, head_dim, dtype):
    positions, keys = torch.tensor(QUERIES[queries]), (*SEGMENTS.shape, kv_heads, head_dim)
    values = draw(query=(2, len(positions), 4, head_dim), key=keys, value=keys)
    ours, plain = leaves(values, device, dtype), leaves(values)
    with spy(_varlen, "varlen_forward") as kernel:
        out = document_attention(
            **ours, documents=SEGMENTS.to(device), queries=positions, window=window
        )
    expected = plain_attention(**plain, positions=positions, window=window)

    assert_near(with_gradients(out, ours), with_gradients(expected, plain), TOLERANCES[dtype])
    one_call = has_fast_kernels(device) and dtype.itemsize == 2 and head_dim % 8 == 0
    assert kernel.call_count == one_call


@pytest.mark.parametrize(
    ("dtype", "width", "options"),
    [
        (torch.float32, 64, {}),
        (torch.float32, 192, {}),
        (torch.bfloat16, 64, {"window": 200, "soft_cap": 2.0, "dropout": 0.25}),
    ],
    ids=["float32", "wide heads", "soft cap and dropout"],
)
def test_flex_attention_equals_the_cpus_and_drops_the_same_weights(device, dtype, width, options):
    keys = (*SEGMENTS.shape, 2, width)
    values = draw(query=(*SEGMENTS.shape, 4, width), key=keys, value=keys)
    options = options | {"dropout_keys": torch.randint(2**62, values["query"].shape[:3])}
    ours, plain = leaves(values, device, dtype), leaves(values)
    with spy(_flex, "_compiled") as kernel:
        out = document_attention(**ours, documents=SEGMENTS, **options)
    expected = document_attention(**plain, documents=SEGMENTS, **options)

    assert_near(with_gradients(out, ours), with_gradients(expected, plain), TOLERANCES[dtype])
    assert kernel.called == (device == "cuda")


def plain_moe(weights, choices):
    x, gate, up, down = (weights[n] for n in ("x", "experts.gate", "experts.up", "experts.down"))
    shares = F.linear(x, weights["router.weight"]).gather(1, choices).softmax(-1)
    hidden = F.silu(torch.einsum("td,efd->tef", x, gate)) * torch.einsum("td,efd->tef", x, up)
    outputs = torch.einsum("tef,edf->ted", hidden, down)[torch.arange(len(x))[:, None], choices]
    return (shares[..., None] * outputs).sum(1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("d_ff", [128, 20])
@pytest.mark.parametrize("tokens", [3, 301])
def test_grouped_matmuls_equal_every_expert_on_every_token(device, tokens, d_ff, dtype):
    moe = MoE(64, d_ff, 8, top_k=2, device=device)
    initialize(moe, seed=0)
    # Given, since rounding may flip the router's. The first, the last and one between get nothing.
    choices = torch.tensor([1, 2, 3, 5, 6])[torch.rand(tokens, 5).argsort()[:, :2]]
    ours = leaves(draw(x=(tokens, 64)), device, torch.float32) | dict(moe.named_parameters())
    plain = leaves(ours)
    with spy(F, "grouped_mm") as kernel, autocast(device, dtype):
        out, _ = moe(ours["x"], choices=choices.to(device))

    expected = with_gradients(plain_moe(plain, choices), plain)
    assert_near(with_gradients(out, ours), expected, TOLERANCES[dtype])
    grouped = device == "cuda" and torch.cuda.get_device_capability()[0] in (9, 10)
    assert kernel.called == (grouped and dtype.itemsize == 2 and d_ff % 8 == 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("chunk_tokens", [None, 37])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_fused_loss_equals_torchs_on_whole_logits(device, reduction, chunk_tokens, dtype):
    values = draw(hidden=(2, 100, 32), weight=(1003, 32), bias=(1003,))
    values["weight"] /= 4
    targets = torch.randint(1003, (2, 100)).masked_fill(torch.rand(2, 100) < 0.2, -100)
    options = {"reduction": reduction, "label_smoothing": 0.1}
    ours, plain = leaves(values, device, torch.promote_types(dtype, torch.float32)), leaves(values)
    with autocast(device, dtype):
        loss = linear_cross_entropy(
            **ours, targets=targets.to(device), chunk_tokens=chunk_tokens, **options
        )
    expected = F.cross_entropy(F.linear(*plain.values()).mT, targets, **options)
    assert_near(with_gradients(loss, ours), with_gradients(expected, plain), TOLERANCES[dtype])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_keyed_randomness_has_the_bits_of_the_cpu(device, compiled):
    def drawn(key):
        key = fold_key(key, 7)
        return key, keyed_mask(key, range(3, 99), 0.3), keyed_uniform(key, range(3, 99))

    key = token_keys(1, 2, torch.arange(3, device=device), 50)
    found = torch.compile(drawn, fullgraph=True, disable=not compiled)(key)
    assert_close(
        [x.cpu() for x in found], list(drawn(token_keys(1, 2, range(3), 50))), rtol=0, atol=0
    )


@contextmanager
def no_waits(device):
    """CUDA raises at whatever makes the host wait for it."""
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


# Wide enough for FlexAttention and for the fused loss. Every token takes every expert, so that no
# choice can flip.
WIDE = FUSED.replace(vocab_size=2**15, d_model=64, top_k=4, mtp_depth=0)


@pytest.mark.parametrize(
    ("config", "dtype", "compiled"),
    [
        (WIDE, torch.bfloat16, False),
        (WIDE, torch.bfloat16, True),
        (
            WIDE.replace(
                num_layers=1, attention_dropout=0.1, attention={"window": 50}, moe={"layers": (0,)}
            ),
            torch.float32,
            True,
        ),
        (WIDE.replace(mixers=("delta", "mamba"), attention={"window": None}), torch.bfloat16, True),
    ],
    ids=["eager", "compiled", "compiled with attention dropout", "compiled recurrences"],
)
def test_a_micro_batch_never_waits_and_equals_one_on_the_cpu(device, config, dtype, compiled):
    batch = PackedBatch.from_documents([*DOCUMENTS, range(100)], 128)
    key = token_keys(0, 0, batch.rows, 128)

    def step(model, where, dtype):
        with autocast(where, dtype):
            loss = model(batch.input_ids, batch.segment_ids, targets=batch.targets, key=key).loss
        names, parameters = zip(*model.named_parameters(), strict=True)
        return {
            "loss": loss,
            **dict(zip(names, torch.autograd.grad(loss, parameters), strict=True)),
        }

    model, plain = GPT(config, device=device), GPT(config)
    for each in (model, plain):
        initialize(each, seed=0)
    if compiled:
        step(model.compile_parts(fullgraph=True), device, dtype)
    with no_waits(device):
        found = step(model, device, dtype)
    # A gradient has been through all of the layers' roundings.
    assert_near(found, step(plain, "cpu", torch.float32), 2 * TOLERANCES[dtype])


@pytest.mark.parametrize("options", [{}, {"recompute": "block"}, {"offload": True}], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_a_step_a_checkpoint_and_generation_equal_those_on_the_cpu(
    device, model, options, tmp_path
):
    found = train_and_generate(device, MODELS[model], folder=tmp_path / "saved", **options)
    assert_near(found, train_and_generate("cpu", MODELS[model]), ACROSS_DEVICES)


@contextmanager
def importable():
    """The ranks that the trainer starts must find Shardwise."""
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        yield


def run_settings(out, device, dtype="float64", **changes):
    overrides = {"num_layers": 2, "dropout": 0.1, "attention_dropout": 0.0}
    overrides["mtp_depth"] = 0 if "objective" in changes else 1
    changes = {"steps": 8, "batch_rows": 4, "length": 64, "compile": False} | changes
    return Settings(
        out=out, model="tiny-moe", overrides=overrides, device=device, dtype=dtype, **changes
    )


def losses(out):
    return [line["loss"] for line in read_metrics(out)]


@pytest.fixture(scope="module")
def cpu_losses(tmp_path_factory):
    train(run_settings(out := tmp_path_factory.mktemp("cpu") / "run", "cpu"))
    return losses(out)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", ACROSS_DEVICES), ("bfloat16", 0.02)])
def test_a_run_that_stops_and_resumes_follows_the_cpus_curve(
    device, dtype, tolerance, cpu_losses, tmp_path
):
    settings = run_settings(tmp_path / "run", device, dtype)
    with spy(_varlen, "varlen_forward") as kernel:
        train(replace(settings, stop_after=4))
        train(settings)
    assert losses(settings.out) == pytest.approx(cpu_losses, rel=tolerance)
    assert kernel.called == (has_fast_kernels(device) and dtype == "bfloat16")


METHODS = {
    "muon": {"optimizer": "muon"},
    "lora": {"lora_rank": 8},
    "dpo": {"objective": "dpo", "lr": 1e-4},
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", ACROSS_DEVICES), ("bfloat16", 0.02)])
@pytest.mark.parametrize("method", METHODS)
def test_other_ways_to_train_follow_the_cpus_curve(device, method, dtype, tolerance, tmp_path):
    options = METHODS[method]
    if method == "dpo":
        pairs = [{"prompt": f"{n}=", "chosen": str(n * n), "rejected": "no"} for n in range(200)]
        (data := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
        options = options | {"data": [data]}
    train(run_settings(tmp_path / "ours", device, dtype, **options))
    train(run_settings(tmp_path / "plain", "cpu", **options))
    assert losses(tmp_path / "ours") == pytest.approx(losses(tmp_path / "plain"), rel=tolerance)


def shardwise(*words):
    with importable():
        command = [sys.executable, "-m", "shardwise.train", *map(str, words)]
        process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    print(process.stdout, process.stderr)
    return process.stdout + process.stderr


@pytest.mark.parametrize("model", ["tiny", "tiny-moe"])
def test_the_commands_take_a_gpu_by_default(device, model, tmp_path):
    """So training is compiled, and in float32."""
    out, hidden = tmp_path / "run", {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    with mock.patch.dict(os.environ, hidden):
        said = shardwise("train", "--out", out, "--model", model, "--steps", 6)
        shardwise("generate", out, "--prompt", "The", "--max-new-tokens", 4)
    assert device == "cpu" or torch.cuda.get_device_name() in said
    train(Settings(out=tmp_path / "plain", model=model, steps=6, device="cpu"))
    assert losses(out) == pytest.approx(losses(tmp_path / "plain"), rel=10 * ACROSS_DEVICES)


def need_two(device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


# Each is a model, a layout and a kind of context parallelism.
COLLECTIVE = [
    *(
        ("fused", x, "gather")
        for x in ("dp=2", "fsdp=2,ep=2", "tp=2", "tp=2,sp,etp=2", "cp=2,ep=2")
    ),
    ("fused", "cp=2", "ulysses"),
    ("mixed", "cp=2", "gather"),
]
POINT_TO_POINT = [("fused", "pp=2", "gather"), *((model, "cp=2", "ring") for model in MODELS)]


def one_rank(rank, device, backend, cases, folder):
    os.environ["LOCAL_RANK"] = "0" if backend == "gloo" else str(rank)
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{folder / 'store'}", rank=rank, world_size=2)
    for number, (model, layout, context) in enumerate(cases):
        options = {"folder": folder / f"saved-{number}", "context": context}
        result = train_and_generate(device, MODELS[model], layout, **options)
        torch.save(result, folder / f"{number}-{rank}")
    dist.destroy_process_group()


def assert_two_ranks_equal_one(device, backend, cases, folder):
    torch.multiprocessing.spawn(one_rank, (device, backend, cases, folder), nprocs=2)
    alone = {model: train_and_generate(device, MODELS[model]) for model in {x[0] for x in cases}}
    for number, case in enumerate(cases):
        expected = alone[case[0]]
        results = [torch.load(folder / f"{number}-{rank}") for rank in range(2)]
        missing = expected.keys() - results[0].keys() - results[1].keys()
        assert missing == ({"tokens"} if "pp=2" in case else set())
        for result in results:
            theirs = {f"{name} at {case}": value for name, value in result.items()}
            ones = {f"{name} at {case}": expected[name] for name in result}
            assert_near(theirs, ones, TOLERANCES[torch.float64])


def test_two_ranks_on_one_device_give_the_numbers_of_one(device, tmp_path):
    """NCCL refuses to share a GPU. gloo takes its tensors, except to send and receive."""
    assert_two_ranks_equal_one(device, "gloo", COLLECTIVE, tmp_path)


def test_two_ranks_give_the_numbers_of_one(device, tmp_path):
    need_two(device)
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    assert_two_ranks_equal_one(device, backend, COLLECTIVE + POINT_TO_POINT, tmp_path)


def test_a_run_on_two_ranks_resumes_on_another_layout(device, cpu_losses, tmp_path):
    need_two(device)
    with importable():
        train(run_settings(tmp_path / "run", device, layout="fsdp=2,ep=2", stop_after=4))
        train(run_settings(tmp_path / "run", device, layout="pp=2"))
    assert losses(tmp_path / "run") == pytest.approx(cpu_losses, rel=ACROSS_DEVICES)
