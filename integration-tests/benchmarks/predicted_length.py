"""Predict the longest sequence on which an 8B Llama trains with LoRA in 80 GB, from a run without values.

The whole step runs on meta tensors, with the real tape, tiles and offloader. What a GPU's kernels allocate
inside themselves is added: for attention by FlashAttention's source, and for the head by a trace of its own.
"""

import sys
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers

from leantrain_compile import find_blocks
from leantrain_head import chunk_head
from leantrain_sac import Policy, apply_policy
from leantrain_sac._offloading import copy_stream, offloader
from setups import LLAMA_8B

sys.path.append(str(Path(__file__).parents[2] / "packages/head/benchmarks"))
from traffic import Meter, cost_of

GIB = 2**30
USABLE = 0.9 * 80e9  # the rest is for what the allocator reserves
META = torch.device("meta")


class NoLink:
    device = META

    def compute_stream(self):
        return None

    def host_memory(self, size):
        return torch.empty(size, dtype=torch.uint8, device=META)

    def device_memory(self, size, compute):
        return self.host_memory(size)

    def copy(self, pairs, compute):
        return None


class Peak(Meter):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, inside = super().__torch_dispatch__(func, types, args, kwargs), 0
        if "flash_attention_backward" in str(func):  # dq in fp32, and dk and dv for every query head
            inside = 4 * args[1].nbytes
        elif str(func).startswith(("leantrain_head.summarize", "leantrain_head.differentiate")):
            inside = cost_of(*args[0].shape, len(args[1]), None, frozen=True).scratch_bytes + args[0].nbytes
        self.peak = max(self.peak, self.live + inside)
        return result


def flash_attention(module, query, key, value, mask, **_):
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, 0.0, True)[0].transpose(
        1, 2
    ), None


def build() -> torch.nn.Module:
    transformers.AttentionInterface.register("on_meta", flash_attention)
    config = transformers.LlamaConfig(
        vocab_size=LLAMA_8B.classes, hidden_size=LLAMA_8B.width, intermediate_size=LLAMA_8B.inner,
        num_hidden_layers=LLAMA_8B.layers, num_attention_heads=LLAMA_8B.heads, num_key_value_heads=8,
    )  # fmt: skip
    with META:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="on_meta"
        )
        return chunk_head(
            peft.get_peft_model(model, peft.LoraConfig(r=LLAMA_8B.rank, target_modules="all-linear"))
        )


def lasting_bytes(model: torch.nn.Module) -> int:
    return sum(p.nbytes * (3 if p.requires_grad else 1) for p in model.parameters())


def peak_and_host(model: torch.nn.Module, tokens: int) -> tuple[int, int]:
    """With the weights, the gradients and AdamW's state."""
    ids = torch.empty(1, tokens, dtype=torch.int64, device=META)
    model.zero_grad()
    with (
        mock.patch.dict(copy_stream.copy_streams, {META: NoLink()}),
        mock.patch.object(offloader, "offloaders", {}) as offloaders,
        mock.patch.object(offloader, "host_memory", return_value=(2**50, 0)),
        Peak() as meter,
    ):
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return lasting_bytes(model) + meter.peak, sum(
        len(each.spare) for each in offloaders.values()
    ) * offloader.SLAB_BYTES


def main() -> None:
    model = build().train()
    print("| A prediction | tokens | GiB on the device | GiB on the host |\n| --- | --- | --- | --- |")
    for policy in (Policy(), Policy(tiles=16, offload=True)):
        apply_policy(find_blocks(model), policy)
        fixed, trial = lasting_bytes(model), 100_000
        a_token = (peak_and_host(model, trial)[0] - fixed) / trial
        tokens = int((USABLE - fixed) / a_token) // 1000 * 1000
        peak, host = peak_and_host(model, tokens)
        print(f"| `{policy}` | {tokens:,} | {peak / GIB:.1f} | {host / GIB:.1f} |", flush=True)


if __name__ == "__main__":
    main()
