"""Train a small Llama on packed rows with transformers.Trainer, and compare with padded rows.

Run it with `python docs/examples/trainer_packing.py`. It needs accelerate, and downloads nothing.
"""

from copy import deepcopy
from tempfile import TemporaryDirectory

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

from shardwise.packing import hf

examples = []
for n in range(16):
    prompt, reply = list(f"Count to {n % 8}:".encode()), list(b" 1 2 3 4 5 6 7"[: n % 8 * 2] + b".")
    examples.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})


def pad(examples):
    """The usual collator: a row for each document."""
    ids, labels = ([torch.tensor(e[name]) for e in examples] for name in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


class KeepFloat64(TorchFunctionMode):
    """For the check only: transformers rounds norms and losses to float32 in a float64 model."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_cast = function in (torch.Tensor.float, torch.Tensor.to)
        if is_cast and (args[0].dtype, result.dtype) == (torch.float64, torch.float32):
            return args[0]
        return result


def train(model, collator):
    """Return every step's loss and gradients."""
    steps = []

    class RecordingTrainer(Trainer):
        def training_step(self, *args, **kwargs):
            with KeepFloat64():
                loss = super().training_step(*args, **kwargs)
            steps.append({"loss": loss} | {n: p.grad.clone() for n, p in model.named_parameters()})
            return loss

    with TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            num_train_epochs=4,
            learning_rate=2e-2,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        RecordingTrainer(model, arguments, data_collator=collator, train_dataset=examples).train()
    return steps


set_seed(0)
config = LlamaConfig(
    vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
model = LlamaForCausalLM(config).double()
expected = train(deepcopy(model), pad)

print("method:", hf.enable_packing(model))
found = train(model, hf.PackingCollator(model))

torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)
pairs = zip(found, expected, strict=True)
difference = max((ours[name] - theirs[name]).abs().max() for ours, theirs in pairs for name in ours)
before, after = found[0]["loss"], found[-1]["loss"]
print(f"loss: {before:.2f} -> {after:.2f}, difference from padded rows: {difference:.1e}")
