"""Small mixtures, hybrids and models with eager attention, and a count of their GEMMs."""

import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from limited_runs import CLASSES, HERE

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "qwen3_moe": HEADS | {"moe_intermediate_size": 16, "num_experts": 16, "num_experts_per_tok": 8},
    "mixtral": HEADS | {"intermediate_size": 112, "num_local_experts": 4},
    "gpt_oss": HEADS
    | {"intermediate_size": 32, "num_local_experts": 8, "num_experts_per_tok": 4, "sliding_window": 9},
    "gemma2": HEADS | {"intermediate_size": 64, "sliding_window": 70, "attn_implementation": "eager"},
    "deepseek_v3": {
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 16,
        "n_routed_experts": 8,
        "num_experts_per_tok": 4,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
    },
    "qwen3_5_text": HEADS
    | {
        "intermediate_size": 96,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "granitemoehybrid": HEADS
    | {
        "intermediate_size": 16,
        "shared_intermediate_size": 16,
        "num_local_experts": 8,
        "mamba_n_heads": 8,
        "mamba_n_groups": 2,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
        "layer_types": ["mamba", "attention"],
    },
    "jamba": HEADS
    | {"intermediate_size": 32, "num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
}


def family(kind, **options):
    if not transformers.__version__.startswith("5"):
        pytest.skip("needs transformers 5")
    sizes = {"vocab_size": CLASSES, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(
        kind, **{"use_cache": False} | sizes | FAMILIES[kind] | options
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(HERE).train()
    return model, model.model.layers


def with_lora_on_the_experts(model, r=3):
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(
        r=r, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def gemm_flops(step):
    def grouped(left, right, *_, **__):
        return 2 * left[-2] * left[-1] * right[-1]

    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten._grouped_mm: grouped}) as counter:
        step()
    return counter.get_total_flops()
