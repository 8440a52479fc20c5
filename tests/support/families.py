"""A tiny random model of any causal family in the installed Transformers."""

import copy
import inspect

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_PARAMETERS = 3_000_000
_SIZES = {
    260: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions context_length",
    48: "intermediate_size ffn_dim n_inner d_ff dff dim_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner "
    "intermediate_size_mlp dense_intermediate_size feed_forward_size prefix_dense_intermediate_size",
    32: "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim lru_width embedding_dim "
    "attention_hidden_size input_embedding_size output_embedding_size out_hidden_size pooler_hidden_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size mamba_d_head mamba_head_dim o_lora_rank "
    "index_head_dim",
    8: "head_dim d_head dim_head kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim "
    "linear_value_head_dim mamba_d_state state_size ssm_state_size chunk_size mamba_chunk_size global_head_dim "
    "hidden_size_per_layer_input laurel_rank rotary_dim",
    6: "sliding_window",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers num_attention_heads n_head "
    "n_heads num_heads decoder_attention_heads encoder_attention_heads num_decoder_attention_heads num_key_value_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads "
    "linear_num_key_heads linear_num_value_heads index_n_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace encoder_layers num_encoder_layers depth "
    "eos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
SMALL |= {"initializer_range": 0.1, "init_std": 0.1, "is_decoder": True, "bos_token_id": 2}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"] * 2}
_INKLING = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 8, "sliding_window_size": 6}
_INKLING |= {"layer_types": ["hybrid_sliding", "hybrid"] * 2, "unpadded_vocab_size": 250}
_LOOP = {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1}
_ZAMBA = {"layers_block_type": ["mamba", "hybrid"] * 2}
PARTICULAR = {
    "bailing_hybrid": _LINEAR,
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8}},
    "doge": {"sliding_window": None},  # its default
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "shared_experts_intermediate_size": 16, "head_dim": 16},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3_text": _SLIDING,
    "gemma3n_text": _SLIDING,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 6},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "inkling_text": _INKLING,
    "inkling2_text": _INKLING,
    "inkling2_loop_text": _INKLING | _LOOP,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _LINEAR | {"linear_head_dim": 8, "linear_num_heads": 4, "num_experts_per_token": 2},
    "kolibri1": _SLIDING,
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "phi4_multimodal_audio": {"num_blocks": 1, "nemo_conv_channels": 32, "depthwise_separable_out_channel": 32},
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 8}
    | {"indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attention_head_size": 8, "attn_layers": ["local"] * 2}
    | {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0},
    "roc_bert": {"shape_embed_dim": 8, "pronunciation_embed_dim": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"attention_hidden_size": 64},
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


def build(family):
    """In float32 and without dropout. Raises if the family needs more than smaller sizes."""
    cls = transformers.CONFIG_MAPPING[family]
    config = cls(**_settings(cls))
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise MemoryError(f"{count:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.train(family == "reformer")  # which has gradients in no other mode
    with torch.no_grad():
        for weight in model.parameters():  # many gates and biases start at 0, which would hide what they do
            weight += 0.05 * torch.randn_like(weight)
        model(input_ids=torch.arange(30, 42)[None], attention_mask=torch.ones(1, 12).long(), use_cache=False)
    return model


def _settings(cls):
    taken = {name for each in cls.__mro__ for name in inspect.signature(each.__init__).parameters}
    settings = {name: size for name, size in SMALL.items() if name in taken}
    for name in getattr(cls, "sub_configs", {}):
        if isinstance(part := getattr(cls(), name), transformers.PretrainedConfig):
            settings[name] = _settings(type(part)) | {"model_type": part.model_type}
    return settings | copy.deepcopy(PARTICULAR.get(cls.model_type, {}))
