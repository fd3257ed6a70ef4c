"""Small models, and a training step to compare them by."""

import copy

import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from devices import DEVICE
from leantrain_compile import compile_model

SIZES = {
    "vocab_size": 101,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


class Block(nn.Module):
    def __init__(self, index=0):
        super().__init__()
        self.index, self.up, self.down = index, nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).tanh())


class Stack(nn.Module):
    def __init__(self, block=Block, depth=4):
        super().__init__()
        self.embed, self.head = nn.Linear(3, 8), nn.Linear(8, 2)
        self.layers = nn.ModuleList(block(index) for index in range(depth))

    def forward(self, inputs):
        hidden = self.embed(inputs)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden).square().mean()


def features(length=5):
    return {"inputs": torch.randn(2, length, 3)}


def causal_lm(model_type="llama", attention=None, **overrides):
    config = transformers.AutoConfig.for_model(model_type, **{**SIZES, **overrides})
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(DEVICE)


def tokens(length=9, size=2, padded=False):
    ids = torch.randint(3, 101, (size, length), device=DEVICE)
    mask = torch.ones_like(ids)
    if padded:
        mask[0, length // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def compiled_copy(model, **options):
    return compile_model(copy.deepcopy(model), **{"backend": "aot_eager", "whole_model": False, **options})


def step(model, batch):
    model.zero_grad(set_to_none=True)
    output = model(**batch)
    loss = getattr(output, "loss", output)
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_step(model, reference, batch):
    torch.testing.assert_close(step(model, batch), step(reference, batch), rtol=1e-3, atol=1e-4)


def batch_of(*rows):
    """Each row is a text of 1 for a token and 0 for padding."""
    mask = torch.tensor([[int(mark) for mark in row.ljust(max(map(len, rows)), "0")] for row in rows])
    ids = torch.randint(3, 101, mask.shape) * mask
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    return {"input_ids": ids.to(DEVICE), "attention_mask": mask.to(DEVICE), "labels": labels.to(DEVICE)}


def ragged(*lengths):
    return batch_of(*("1" * length for length in lengths or (13, 2, 7)))


def gemm_flops(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return sum(
        flops for op, flops in counter.get_flop_counts()["Global"].items() if "attention" not in str(op)
    )


def answers(prompts=(12, 9), each=3, side="left", longest=6):
    """As under GRPO: each prompt stands in several rows, padded on that side, before unlike answers."""
    rows = []
    for length in prompts:
        prompt = torch.randint(3, 101, (length,)).tolist()
        before = [0] * (max(prompts) - length) * (side == "left")
        rows += [
            (before + prompt, [3 + index, *torch.randint(3, 101, (longest - 1 - index % longest,)).tolist()])
            for index in range(each)
        ]
    ids = nn.utils.rnn.pad_sequence([torch.tensor(a + b) for a, b in rows], True)
    labels = nn.utils.rnn.pad_sequence([torch.tensor([-100] * len(a) + b) for a, b in rows], True, -100)
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def distinct_tokens(batch):
    """Count the prefixes that end in a real token."""
    rows = zip(batch["input_ids"].tolist(), batch["attention_mask"].tolist(), strict=True)
    return len({(*ids[: end + 1], *real[:end]) for ids, real in rows for end in range(len(ids)) if real[end]})
