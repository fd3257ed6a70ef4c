"""Shrink the default configuration of any transformers architecture, by the names of its fields."""

import torch
import transformers

CLASSES = 2048

SIZES = {
    CLASSES: "vocab_size vocab_size_per_layer_input unpadded_vocab_size text_vocab_size n_words "
    "decoder_vocab_size",
    64: "hidden_size d_model n_embd n_embed emb_dim embed_dim embedding_size embedding_dim "
    "word_embed_proj_dim attention_hidden_size lru_width input_embedding_size "
    "output_embedding_size",
    32: "intermediate_size ffn_dim ffn_hidden_size d_ff d_inner n_inner dff dim_ff decoder_ffn_dim "
    "encoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size intermediate_size_mlp moe_shared_expert_intermediate_size "
    "expert_ffn_hidden_size dense_intermediate_size feed_forward_size expert_intermediate_size "
    "mlp_intermediate_size",
    16: "head_dim d_head dim_head d_kv kv_channels global_head_dim v_head_dim kv_lora_rank "
    "q_lora_rank o_lora_rank hidden_size_per_layer_input linear_key_head_dim "
    "linear_value_head_dim linear_head_dim index_head_dim mamba_d_head mamba_head_dim "
    "swa_head_dim chunk_size mamba_chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size "
    "mamba_num_heads mamba_n_heads index_topk",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads linear_num_key_heads "
    "linear_num_value_heads linear_num_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts index_n_heads swa_num_attention_heads swa_num_key_value_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts zero_expert_num",
    1: "n_group topk_group n_groups mamba_n_groups",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
NEVER_UNSET = ["head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"]
DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "num_decoder_layers",
    "depth",
]

# Fields that depend on others in ways that the table cannot express.
OVERRIDES: dict[str, dict] = {
    "bailing_hybrid": {"num_experts": 16},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_num_experts": 4},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 32},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "reformer": {
        "axial_pos_embds_dim": [32, 32],
        "axial_pos_shape": [6, 8],
        "hash_seed": 0,
        # Its dropout reseeds itself from the clock, so no two steps would agree.
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "kimi_linear": {"num_experts_per_token": 2},
    "zamba2": {
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "num_query_groups": 4,
        "mamba_headdim": 16,
    },
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 1, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
EXTRA_INPUTS = {"git": {"pixel_values": torch.zeros(2, 3, 224, 224)}}


def tiny_config(model_type: str, depth: int | None) -> transformers.PreTrainedConfig:
    """With no `depth`, all layers stay: some architectures need them to hold together."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    fields = _shrink(config_class().to_dict(), depth) | OVERRIDES.get(model_type, {})
    if "is_decoder" in fields:
        fields["is_decoder"] = True
    return config_class.from_dict(fields)


def _shrink(fields: dict, depth: int | None) -> dict:
    layers = next((fields[name] for name in DEPTHS if isinstance(fields.get(name), int)), None)
    shrunk = dict(fields)
    for name, value in fields.items():
        if name == "per_layer_config" and value and depth:
            shrunk[name] = {
                index: _shrink(layer, depth) for index, layer in value.items() if int(index) < depth
            }
        elif isinstance(value, dict) and name.endswith("config"):
            shrunk[name] = _shrink(value, depth)
        elif name in SIZE_OF and (type(value) is int or (value is None and name in NEVER_UNSET)):
            shrunk[name] = SIZE_OF[name]
        elif name in DEPTHS and type(value) is int and depth:
            shrunk[name] = depth
        elif isinstance(value, list) and len(value) == layers and depth:
            shrunk[name] = [value[0], value[-1]]
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= CLASSES:
            shrunk[name] = 1
    if fields.get("qk_rope_head_dim") and fields.get("head_dim") == fields["qk_rope_head_dim"]:
        shrunk["head_dim"] = shrunk["qk_rope_head_dim"]
    shrunk.pop("qk_head_dim", None)
    return shrunk
