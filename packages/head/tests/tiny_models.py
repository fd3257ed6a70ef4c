"""Small real transformers models, and the comparison of two models' steps."""

import copy

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from head_reference import Allocations
from leantrain_head import chunk_head

CLASSES = 1031
CHUNK_BYTES = 32 * CLASSES * 4
SIZES = {
    "vocab_size": CLASSES,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny(model_type="llama", **overrides):
    config = transformers.AutoConfig.for_model(model_type, **{**SIZES, **overrides})
    return transformers.AutoModelForCausalLM.from_config(config)


def chunked_copy(model):
    return chunk_head(copy.deepcopy(model), chunk_bytes=CHUNK_BYTES)


def batch_of(length=40, size=2):
    ids = torch.randint(3, CLASSES, (size, length))
    labels = ids.clone()
    labels[0, : length // 4] = -100
    return {"input_ids": ids, "labels": labels}


def step(model, batch, loss_of=lambda output: output.loss):
    """The loss and every gradient, with the same random numbers each time."""
    model.zero_grad(set_to_none=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        loss = loss_of(model(**batch))
        loss.backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_step(model, reference, batch, *, chunked=True, tolerance=1e-4, **options):
    expected = step(reference, batch, **options)
    with Allocations() as allocations:
        actual = step(model, batch, **options)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 10)
    tokens = batch.get("labels", batch["input_ids"])[:, 1:].numel()
    assert (max(allocations.sizes) < 0.9 * tokens * CLASSES) == chunked


LINEAR_HEADS = {
    "plain": ("llama", {}),
    "soft-capped": ("gemma2", {"final_logit_softcapping": 0.5}),
    "multiplied": ("cohere", {"logit_scale": 8.0}),
    "divided": ("granite", {"logits_scaling": 0.125}),
    "biased": ("phi", {}),
    "multi-layer": ("bert", {"is_decoder": True}),
    "own loss": ("bart", {"decoder_layers": 1, "decoder_ffn_dim": 24, "decoder_attention_heads": 2}),
    "auxiliary loss": (
        "mixtral",
        {"output_router_logits": True, "num_local_experts": 2, "router_aux_loss_coef": 1.0},
    ),
}


class Normalised(nn.Linear):
    def forward(self, hidden):
        return F.linear(hidden, F.normalize(self.weight), self.bias)


class Counting(nn.Linear):
    def __init__(self, *args):
        super().__init__(*args)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, hidden):
        self.calls += 1
        return super().forward(hidden) + self.calls


def centred(width, classes):
    head = nn.Linear(width, classes)
    head.register_forward_hook(lambda module, args, logits: logits - logits.mean(1, keepdim=True))
    return head


def with_head(make, **overrides):
    model = tiny(**overrides)
    model.lm_head = make(16, CLASSES)
    return model


def adapted(model, options):
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    )
