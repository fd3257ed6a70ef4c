"""Plans and limits at a long length, beside torch's checkpoint on every block. Prints Markdown tables.

Two layers and a chunked head. Peaks are in *widths*: the bytes of one hidden state for each token.
"""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import peft
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from leantrain_compile import compile_model, find_blocks
from leantrain_head import chunk_head
from leantrain_sac import BudgetError, Policy, apply_policy, limit_memory, measure_peak, plan
from row_groups import existing_bytes
from setups import DEVICE, ON_GPU
from trials import print_header, print_row

WIDTH, CLASSES = (2048, 32000) if ON_GPU else (128, 512)
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
SHARED = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = {"intermediate_size": WIDTH * 7 // 2, "num_key_value_heads": 4, "head_dim": WIDTH // 4}
QWEN_MIXTURE = {"moe_intermediate_size": WIDTH * 3 // 8, "num_experts": 32, "num_experts_per_tok": 8}
QWEN_MIXTURE |= {"num_key_value_heads": 1, "head_dim": WIDTH // 2}
LANGUAGE_MODELS = {
    "llama": GATED,
    # A window would bring a mask as large as the length squared.
    "gemma3_text": GATED | {"sliding_window": 2**20},
    "gpt2": {"resid_pdrop": 0.0, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0},
    "mixtral": GATED | {"num_local_experts": 4},
    # These are close to the ratios of Qwen3-30B-A3B, gpt-oss-20b, DeepSeek-V3, Qwen3.5-9B and so on.
    "qwen3_moe": QWEN_MIXTURE,
    "qwen3_moe+lora": QWEN_MIXTURE,
    "gpt_oss": {
        "intermediate_size": WIDTH,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "num_key_value_heads": 1,
        "head_dim": WIDTH * 3 // 8,
        "attn_implementation": "eager",
    },
    "gemma2": GATED | {"sliding_window": 4096, "attn_implementation": "eager"},
    "deepseek_v3": {
        "moe_intermediate_size": WIDTH // 4,
        "n_routed_experts": 32,
        "num_experts_per_tok": 8,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 0,
        "num_key_value_heads": 4,
        "q_lora_rank": WIDTH // 4,
        "kv_lora_rank": WIDTH // 8,
        "qk_nope_head_dim": WIDTH // 4,
        "qk_rope_head_dim": WIDTH // 8,
        "v_head_dim": WIDTH // 4,
    },
    "qwen3_5_text": {
        "intermediate_size": 3 * WIDTH,
        "num_key_value_heads": 1,
        "head_dim": WIDTH // 4,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": WIDTH // 8,
        "linear_value_head_dim": WIDTH // 8,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "lfm2": {
        "intermediate_size": 6 * WIDTH,
        "num_key_value_heads": 1,
        "layer_types": ["conv", "full_attention"],
    },
    "granitemoehybrid": {
        "intermediate_size": WIDTH // 4,
        "shared_intermediate_size": WIDTH // 2,
        "num_local_experts": 16,
        "num_experts_per_tok": 6,
        "num_key_value_heads": 1,
        "mamba_n_heads": 16,
        "mamba_d_state": 16,
        "mamba_chunk_size": 32,
        "layer_types": ["mamba", "attention"],
    },
}

# These families run under a limit, of this share of checkpointing's peak. The others get their smallest plan.
SHARES = {"qwen3_moe": 0.25, "qwen3_moe+lora": 0.25, "mixtral": 0.35, "gpt_oss": 0.35, "deepseek_v3": 0.35}
SHARES |= {"gemma2": 0.35, "qwen3_5_text": 0.5, "lfm2": 0.5, "granitemoehybrid": 0.5}


class Subject(NamedTuple):
    model: nn.Module
    batch: dict[str, torch.Tensor]
    width_bytes: int

    def step(self) -> None:
        self.model.zero_grad()
        self.model(**self.batch).loss.backward()

    def peak(self) -> float:
        self.model.zero_grad()
        return measure_peak(self.step, DEVICE) / self.width_bytes

    def gradients(self) -> torch.Tensor:
        self.step()
        return torch.cat([p.grad.flatten().float() for p in self.model.parameters() if p.grad is not None])


def subject_of(kind: str, tokens: int) -> Subject:
    torch.manual_seed(0)
    if kind == "vit":
        side = round(tokens**0.5)
        config = transformers.ViTConfig(
            image_size=2 * side, patch_size=2, intermediate_size=4 * WIDTH, **SHARED
        )
        model, tokens = transformers.ViTForImageClassification(config), side**2
        batch = {
            "pixel_values": torch.randn(1, 3, 2 * side, 2 * side, dtype=DTYPE),
            "labels": torch.tensor([1]),
        }
    else:
        sizes = {"vocab_size": CLASSES, "max_position_embeddings": tokens, "use_cache": False}
        family, _, lora = kind.partition("+")
        config = transformers.AutoConfig.for_model(family, **sizes, **SHARED, **LANGUAGE_MODELS[kind])
        model = transformers.AutoModelForCausalLM.from_config(config)
        chunk_head(model, chunk_bytes=tokens * WIDTH * DTYPE.itemsize)
        if lora:
            stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
            adapters = peft.LoraConfig(
                r=WIDTH // 128 + 3,
                target_modules=["q_proj", "v_proj"],
                target_parameters=stacks,
                init_lora_weights=False,
            )
            model = peft.get_peft_model(model, adapters)
        batch = dict.fromkeys(("input_ids", "labels"), torch.randint(CLASSES, (1, tokens)))
    batch = {name: value.to(DEVICE) for name, value in batch.items()}
    return Subject(model.to(DEVICE, DTYPE).train(), batch, tokens * WIDTH * DTYPE.itemsize)


def with_checkpoints(subject: Subject, *, compiled: bool) -> Subject:
    subject = copy.deepcopy(subject)

    def forward(block: nn.Module, *args: object, **kwargs: object) -> object:
        return checkpoint(type(block).forward, block, *args, use_reentrant=False, **kwargs)

    if compiled:  # without this, a checkpoint around a transformers layer runs eagerly
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    for block in find_blocks(subject.model):
        block.forward = functools.partial(torch.compile(forward) if compiled else forward, block)
    return subject


def with_the_smallest_plan(subject: Subject, *, compiled: bool) -> tuple[Subject, int]:
    """Also returns the number of steps that planning for that budget took."""
    subject, runs = copy.deepcopy(subject), []
    blocks = find_blocks(compile_model(subject.model, strict=True) if compiled else subject.model)
    try:
        plan(subject.model, blocks, subject.step, "1KiB")
    except BudgetError as error:
        smallest = error.smallest
    plan(subject.model, blocks, lambda: runs.append(subject.step()), smallest).apply(blocks)
    return subject, len(runs)


def seconds(step: Callable[[], None]) -> float:
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def compare(kind: str, tokens: int, rounds: int, *, compiled: bool) -> None:
    plain = subject_of(kind, tokens)
    peer, (ours, runs) = (
        with_checkpoints(plain, compiled=compiled),
        with_the_smallest_plan(plain, compiled=compiled),
    )
    expected = plain.gradients()
    error = (ours.gradients() - expected).norm() / expected.norm()
    peer.step()
    ratios = [seconds(ours.step) / seconds(peer.step) for _ in range(rounds)]
    theirs, least = peer.peak(), ours.peak()
    figures = f"{theirs:.1f}", f"{least:.1f}", f"{least / theirs:.2f}", f"{statistics.median(ratios):.2f}"
    print_row(kind + ", compiled" * compiled, *figures, f"{error:.0e}", str(runs))


def within_a_limit(kind: str, tokens: int, rounds: int) -> None:
    """`limit_memory` gets a share of checkpointing's peak, and chooses the rest."""
    ours = subject_of(kind, tokens)
    peer = with_checkpoints(ours, compiled=False)
    expected = peer.gradients().cpu().numpy().copy()
    theirs = peer.peak()
    peer.model.zero_grad()
    limit_memory(ours.model, budget=existing_bytes(DEVICE) + int(SHARES[kind] * theirs * ours.width_bytes))
    peak = max(ours.peak() for _ in range(3))
    ratios = []
    for _ in range(rounds):
        ours.model.zero_grad()
        time_of_the_peer = seconds(peer.step)
        peer.model.zero_grad()
        ratios.append(seconds(ours.step) / time_of_the_peer)
    error = (
        torch.as_tensor(ours.gradients().cpu().numpy() - expected).norm() / torch.as_tensor(expected).norm()
    )
    times = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print_row(kind, f"{theirs:.1f}", SHARES[kind], f"{peak / theirs:.2f}", times, f"{error:.0e}")


def growth_of(kind: str, tokens: int) -> None:
    peaks = []
    for length in (tokens, 10 * tokens):
        subject = subject_of(kind, length)
        apply_policy(find_blocks(subject.model), Policy(tiles=16))
        subject.model(
            **{name: value[:, :256] for name, value in subject.batch.items()}
        )  # This probes the parts.
        peaks.append(subject.peak())
    print_row(kind, *(f"{peak:.1f}" for peak in peaks), f"{10 * peaks[1] / peaks[0]:.1f}")


def main() -> None:
    kinds = [*LANGUAGE_MODELS, "vit", "compiled", "growth"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"Width {WIDTH:,}, {arguments.tokens:,} tokens, {DTYPE}, {torch.get_num_threads()} threads.")
    if dense := [kind for kind in arguments.only if kind not in (*SHARES, "growth")]:
        print_header(
            "",
            "checkpoints",
            "smallest plan",
            "ratio",
            "time / checkpoints",
            "gradients' error",
            "steps to plan",
        )
    for kind in dense:
        compare(
            "llama" if kind == "compiled" else kind,
            arguments.tokens,
            arguments.rounds,
            compiled=kind == "compiled",
        )
    if limited := [kind for kind in arguments.only if kind in SHARES]:
        print_header(
            "", "checkpoints", "budget / that", "peak / that", "time / checkpoints", "gradients' error"
        )
    for kind in limited:
        within_a_limit(kind, arguments.tokens, arguments.rounds)
    if "growth" in arguments.only:
        short = arguments.tokens // 8
        print_header("Under Policy(tiles=16)", f"{short:,} tokens", f"{10 * short:,} tokens", "growth")
        for kind in ("llama", *SHARES):
            growth_of(kind, short)


if __name__ == "__main__":
    main()
