"""The decoder and the head: finding them in a model, and building a decoder from a configuration and tensors."""

import copy
import inspect
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations import deepspeed, is_fsdp_enabled

from fastpref._common.dtensor import is_distributed
from fastpref.hf._model.handle import ModelHandle

State = dict[str, Tensor]
HEAD_NAMES = ("reward_head", "score")  # ours, and that of Transformers' classifiers
_MOST_LISTED = 12


def decoder_of(model: nn.Module) -> Any:
    """The part of a model that ends in the last hidden states."""
    decoder = ModelHandle.of(model).core.base_model
    # Llama 4 and Mllama name themselves as their base model, and BART's relatives name a wrapper.
    while hasattr(decoder, "generate") or type(decoder).__name__.endswith("DecoderWrapper"):
        children = (child for child in decoder.children() if isinstance(child, transformers.PreTrainedModel))
        inner = [child for child in children if child.main_input_name == "input_ids"]
        if not inner:
            break
        decoder = inner[-1]
    return decoder


def is_sharded(decoder: nn.Module) -> bool:
    return any(is_distributed(x) or hasattr(x, "ds_id") or hasattr(x, "_fsdp_flattened") for x in decoder.parameters())


def random_head(decoder: ModelHandle) -> nn.Parameter:
    config, dtype = decoder.core.config.get_text_config(), decoder.embeddings.weight.dtype
    hidden_size = getattr(config, "word_embed_proj_dim", config.hidden_size)  # OPT projects its last states
    if config.model_type == "reformer":  # it joins its two residual streams
        hidden_size *= 2
    layer: Any = nn.Linear(hidden_size, 1, bias=False, device=decoder.device, dtype=dtype)
    nn.init.normal_(layer.weight, std=1 / (hidden_size + 1))
    return layer.weight


def trained_head(model: nn.Module, core: Any) -> nn.Parameter | None:
    """The head's weight if `model` is a classifier or a reward model, or wraps one. `core` is its Transformers part."""
    owners = [*(module for module in model.modules() if "reward_head" in dict(module.named_children())), core]
    head = next((getattr(owner, name) for owner in owners for name in HEAD_NAMES if hasattr(owner, name)), None)
    if head is None and not type(core).__name__.endswith("Classification"):
        return None
    weight = None if head is None else weight_of(head)
    if weight is not None and weight.shape[0] == 1 and getattr(head, "bias", None) is None:
        return weight
    stored_as = core.config.architectures or [""]
    if stored_as[0].endswith(("ForCausalLM", "LMHeadModel")):  # loading it as a classifier gave it a random head
        return None
    raise ValueError(
        f"{type(core).__name__} has a head that may be trained, but only a bias-free `score` with one label can be "
        f"kept{'' if head is None else f', and this one is {head}'}. For a new head, pass its `base_model`."
    )


def weight_of(head: Any) -> nn.Parameter:
    """The weight that `head` applies, through PEFT's wrappers and Accelerate's offloading. It takes gradients."""
    if hasattr(head, "base_layer"):
        (head := copy.deepcopy(head)).merge()
    weight = head.weight
    if hasattr(weight, "ds_id"):
        from deepspeed import zero

        with zero.GatheredParameters([weight]):
            return nn.Parameter(weight.data.clone())
    if weight.is_meta and hasattr(head, "_hf_hook"):
        return nn.Parameter(head._hf_hook.weights_map["weight"].clone())
    return weight if weight.requires_grad else nn.Parameter(weight.clone())


def parse_config(text: str) -> Any:
    """Transformers writes an infinity as `{"__float__": "Infinity"}`."""
    settings = json.loads(text, object_hook=lambda d: float(d["__float__"]) if d.keys() == {"__float__"} else d)
    model_type, classes = settings["model_type"], transformers.CONFIG_MAPPING
    if model_type in classes:
        return classes[model_type].from_dict(settings)
    for family in _families(model_type):
        for kind in family.sub_configs.values():
            if getattr(kind, "model_type", None) == model_type:
                return kind.from_dict(settings)
    raise ValueError(f"This version of Transformers has no model type {model_type!r}. Upgrade it, or pass config=.")


def build_decoder(
    source: object, config: Any, state: State, dtype: torch.dtype | None, prefix: str, **extra: Any
) -> Any:
    """A decoder with exactly these tensors, which `source` holds under `prefix`. With no `dtype`, none is cast."""
    kind, config, options = _decoder_class(config, state.keys())
    options |= {"config": config, "state_dict": dict(state), "dtype": dtype or main_dtype(state), **extra}
    decoder = strictly(kind, source, None, prefix, **options)
    if dtype is None:
        restore_dtypes(decoder, state)
    return decoder


def main_dtype(state: State) -> torch.dtype | None:
    """The floating dtype that most tensors have."""
    counts = Counter(tensor.dtype for tensor in state.values() if tensor.is_floating_point())
    return max(counts, key=counts.__getitem__, default=None)


def restore_dtypes(model: nn.Module, state: State) -> None:
    """Undo the casts of `from_pretrained`, which knows one dtype for a whole model."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in state and tensor.dtype != state[name].dtype and tensor.is_floating_point():
            tensor.data = state[name].to(tensor.device, copy=True)


def strictly(kind: Any, source: object, location: object, prefix: str, **options: Any) -> Any:
    """`from_pretrained`, which by itself would fill a missing or misshapen tensor with random values."""
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with ExitStack() as stack:  # once a trainer is set to shard, it would also leave the weights to the other ranks
        if deepspeed.is_deepspeed_zero3_enabled():
            stack.enter_context(mock.patch.object(deepspeed, "_hf_deepspeed_config_weak_ref", None))
        if is_fsdp_enabled():
            stack.enter_context(mock.patch.dict(os.environ, FSDP_CPU_RAM_EFFICIENT_LOADING="false"))
        model, report = kind.from_pretrained(location, **options)
    stored, built = options.get("state_dict", {}), model.state_dict()
    mismatched = [entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]]
    misshapen = [misfit(name, stored[name], built[name].shape) if name in stored else name for name in mismatched]
    problems = {"missing": report["missing_keys"], "misshapen": misshapen, "unexpected": report["unexpected_keys"]}
    refuse_tensors(source, {problem: [prefix + name for name in names] for problem, names in problems.items()})
    return model


def misfit(name: str, tensor: Tensor, shape: Iterable[int]) -> str:
    return f"{name} ({list(tensor.shape)}, not {list(shape)})"


def refuse_tensors(source: object, problems: Mapping[str, Collection[str]]) -> None:
    def listed(names: list[str]) -> str:
        more = len(names) - _MOST_LISTED
        return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")

    if found := [f"{problem} {listed(sorted(names))}" for problem, names in problems.items() if names]:
        raise ValueError(f"The tensors do not fit as a reward model for {source}: {'; '.join(found)}.")


def _decoder_class(config: Any, names: Collection[str]) -> tuple[Any, Any, dict[str, Any]]:
    """A class, its configuration and its options: the family's causal decoder if the names are its, or `AutoModel`'s.

    They differ where `AutoModel` adds a pooler (BERT), an encoder (BART) or a vision tower.
    """
    causal, bare = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING
    for kind in [causal[family] for family in _families(config.model_type) if family in causal][:1]:
        own = config if isinstance(config, kind.config_class) else config.get_text_config()
        if isinstance(own, kind.config_class):
            with torch.device("meta"):
                decoder = decoder_of(kind(copy.deepcopy(own)))
            if decoder.state_dict().keys() == set(names) or type(config) not in bare:
                options = {"add_pooling_layer": any(name.startswith("pooler.") for name in names)}
                may_pool = options.keys() <= inspect.signature(type(decoder)).parameters.keys()
                return type(decoder), decoder.config, options if may_pool else {}
    if type(config) not in bare:
        raise ValueError(f"Transformers has no decoder for {type(config).__name__}. Register one with AutoModel.")
    return bare[type(config)], config, {}


def _families(model_type: str) -> list[Any]:
    """The configuration classes whose types begin this one, longest first: `mllama` for `mllama_text_model`."""
    names = [name for name in transformers.CONFIG_MAPPING if f"{model_type}_".startswith(f"{name}_")]
    return [transformers.CONFIG_MAPPING[name] for name in sorted(names, key=len, reverse=True)]
