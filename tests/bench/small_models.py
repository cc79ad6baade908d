"""A small random model of any architecture in transformers, made by shrinking its default config."""

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
SEQ2SEQ = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
WITH_IMAGES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

_VALUES = {  # Each goes to those of its names that a config has.
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups n_shared_experts num_shared_experts",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token top_k_experts moe_k moe_topk depth "
    "encoder_layers decoder_layers num_encoder_layers num_decoder_layers linear_num_key_heads index_n_heads o_groups",
    4: "num_hidden_layers n_layer n_layers num_layers num_blocks num_attention_heads n_head n_heads num_heads "
    "encoder_attention_heads decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads rotary_dim",
    8: "sliding_window sliding_window_size attention_chunk_size window_size attention_window_size chunk_size "
    "mamba_chunk_size state_size mamba_d_state ssm_state_size mamba_n_heads mamba_num_heads "
    "qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input",
    16: "head_dim d_kv kv_channels v_head_dim global_head_dim linear_head_dim linear_key_head_dim "
    "linear_value_head_dim mamba_d_head mamba_head_dim index_head_dim kv_lora_rank q_lora_rank o_lora_rank",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size",
    48: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim d_ff dff n_inner ffn_hidden_size "
    "encoder_ffn_dim decoder_ffn_dim",
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size out_hidden_size projection_dim input_embedding_size output_embedding_size "
    "projector_input_dim projector_output_dim vision_output_dim",
    128: "mamba_d_ssm",
    512: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
}
_SMALL = {name: value for value, names in _VALUES.items() for name in names.split()}
_TOKENS = {"eos_token_id": 0, "bos_token_id": 1, "pad_token_id": 2}
_MAMBA_AND_ATTENTION = {"attn_layer_period": 2, "attn_layer_offset": 1}
_SPLIT_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}

_EXCEPTIONS = {  # what the sizes above leave out, or get wrong
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "falcon": {"head_dim": None},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": _MAMBA_AND_ATTENTION,
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "moshi": {"sliding_window": 64},  # Only its cache has the window, so its own two ways of running differ past it.
    "qwen3_vl_moe_text": {"sliding_window": None},
    "qwen2_5_vl_text": _SPLIT_ROPE,
    "zaya": {"num_experts_per_tok": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "kv_channels": None, "attention_hidden_size": None},
}
_EXCEPTIONS |= {name: {"decoder_start_token_id": 1} for name in ("t5", "longt5", "switch_transformers")}


def _small_settings(default):
    """What to pass to a config's class, given its default instance."""
    stored = default.to_dict()
    settings = {name: value for name, value in (_SMALL | _TOKENS).items() if name in stored}
    if "kv_lora_rank" in stored:  # Latent attention has a key for each head, and rotates only a part of it.
        settings |= {"num_key_value_heads": 4, "head_dim": None}
    if stored.get("decoder_start_token_id") is not None:
        settings["decoder_start_token_id"] = 1
    if "is_decoder" in stored and not default.is_encoder_decoder:
        settings["is_decoder"] = True
    for name in default.sub_configs:
        part = getattr(default, name, None)
        if part is not None:
            settings[name] = _small_settings(part) | {"model_type": part.model_type}
    settings |= _EXCEPTIONS.get(default.model_type, {})
    return {name: value for name, value in settings.items() if value is not None}


def small_config(model_type, **changes):
    default = transformers.AutoConfig.for_model(model_type)
    return type(default)(**_small_settings(default) | changes)


def auto_class(config):
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if config.model_type in WITH_IMAGES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@torch.no_grad()
def small_model(model_type, **changes):
    """Its weights are large enough for position, context and every fault in them to show in the logits."""
    config = small_config(model_type, **changes)
    kind = auto_class(config)
    with torch.device("meta"):
        count = kind.from_config(config).num_parameters()
    if count > 2e7:
        raise ValueError(f"it still has {count:,} parameters")

    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32)
    for weight in model.parameters():
        if weight.requires_grad and weight.ndim > 1:
            weight.normal_(std=0.1)
        elif weight.requires_grad:
            weight.add_(0.05 * torch.randn_like(weight))
    return model.eval()
