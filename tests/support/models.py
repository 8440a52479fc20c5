"""Tiny random models of many families."""

import pytest
import torch
import transformers

from fastpref.hf._compat import IS_VERSION_4

V = 200
COMMON = {
    "vocab_size": V,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}  # all of them, so that rounding cannot flip a choice

FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"head_dim": 8, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 3},
    "gemma": {"head_dim": 8},
    "gemma2": MIXED | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 0.05, "attn_implementation": "eager"},
    "gemma3_text": MIXED,
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "phi": {},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.15},
    "olmo2": {},
    "bert": {"is_decoder": True},
    "mixtral": EXPERTS,
    "mamba": {"state_size": 4},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 32, "logits_soft_cap": 2.0, "attention_window_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
    "gpt_oss": MIXED | EXPERTS,
    "llama4_text": EXPERTS | {"attention_chunk_size": 32, "head_dim": 8, "intermediate_size_mlp": 48},
}
IDS = torch.randint(2, V - 1, (2, 9), generator=torch.Generator().manual_seed(0))
PAIRS = [[5, 6, 7], [8]], [[9, 10], [11, 12, 13]], [[14, 15, 16, 17], [18]]


def tiny(family="llama", dtype=torch.float32, device="cpu", **changes):
    if family == "mamba" and IS_VERSION_4 and transformers.utils.is_kernels_available():
        pytest.skip("beside the kernels package, Transformers 4 downloads a kernel to build Mamba")
    settings = COMMON | FAMILIES[family] | changes
    attention = settings.pop("attn_implementation", None)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype)
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model.to(device).eval()


def tiny_llava(dtype=torch.float32):
    """With its inputs: two rows, each with an image of four patches."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**vision, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**COMMON), image_token_index=V - 1
    )
    ids = torch.randint(2, V - 1, (2, 12))
    ids[:, 1:5] = V - 1
    inputs = {"input_ids": ids, "pixel_values": torch.randn(2, 3, 8, 8)}
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval(), inputs


def with_lora(model, **options):
    """With adapters that are not zero, as they are after some training."""
    import peft

    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=3, task_type="CAUSAL_LM", **options)).eval()


def snapshot(model):
    return [(set(vars(m)), m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]


def own_logprobs(logits, ids=IDS):
    return logits[:, -ids.shape[1] : -1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]


def own_pair_logprobs(model):
    """`[2, pairs]` sums for `PAIRS`, from the model's own logits, one sequence at a time."""

    def alone(prompt, completion):
        ids = torch.tensor([prompt + completion])
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
        return own_logprobs(logits, ids)[0, len(prompt) - 1 :].sum()

    return torch.stack([torch.stack(list(map(alone, PAIRS[0], side))) for side in PAIRS[1:]])
