"""A decoder and its head: finding them in a model, naming their tensors, and building a decoder from those."""

import copy
import inspect
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations import deepspeed, is_fsdp_enabled

from fastpref._common.dtensor import is_distributed
from fastpref.hf._identity import whole_tensor
from fastpref.hf._model.handle import ModelHandle

State = dict[str, Tensor]
HEAD_NAMES = ("reward_head", "score")  # ours, and that of Transformers' classifiers
_MOST_LISTED = 12
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|\b_(orig_mod|\w+_wrapped_module)\.|\bbase_model\.model\.")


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
    if hasattr(weight, "ds_id") or (weight.is_meta and hasattr(head, "_hf_hook")):
        return nn.Parameter(whole_tensor(head, "weight", weight).clone())
    return weight if weight.requires_grad else nn.Parameter(weight.clone())


def head_names(tensors: State) -> list[str]:
    return [name for name in tensors if name.partition(".")[0] in HEAD_NAMES]


def pop_head(tensors: State) -> Tensor | None:
    """Where PEFT has kept the original beside the trained copy, that is the copy."""
    names = [name for name in head_names(tensors) if name.endswith(".weight") and ".lora_" not in name]
    weights = [tensors.pop(name) for name in sorted(names, key=lambda name: ".modules_to_save." in name)]
    return weights[-1].clone() if weights else None


def plain_name(name: str) -> str:
    """A tensor's name without what DDP, FSDP, `torch.compile` and a `PeftModel` put into it."""
    return _WRAPPERS.sub("", name)


def table_name(decoder: Any) -> str:
    """The `plain_name` of the input embeddings' weight."""
    table = decoder.get_input_embeddings()
    return next(plain_name(f"{name}.weight") for name, module in decoder.named_modules() if module is table)


def tensors_of(decoder: nn.Module) -> State:
    """Its parameters and all of its buffers, also those that a state dict leaves out."""
    found = [*decoder.named_parameters(remove_duplicate=False), *decoder.named_buffers(remove_duplicate=False)]
    return {plain_name(name): tensor for name, tensor in found}


def is_quantized(tensor: Tensor) -> bool:
    return type(tensor).__module__.startswith("bitsandbytes")


def dtypes_of(tensors: State) -> dict[str, str]:
    """Of those that a cast would change, for `cast`."""
    floats = {name: x.dtype for name, x in tensors.items() if x.is_floating_point() and not is_quantized(x)}
    return {name: str(dtype).removeprefix("torch.") for name, dtype in floats.items()}


def cast(decoder: nn.Module, dtypes: Mapping[str, str]) -> None:
    for name in dtypes.keys() & dtypes_of(tensors := tensors_of(decoder)).keys():
        tensors[name].data = tensors[name].to(getattr(torch, dtypes[name]))


def main_dtype(state: State) -> torch.dtype | None:
    """The floating dtype that most tensors have."""
    counts = Counter(tensor.dtype for tensor in state.values() if tensor.is_floating_point())
    return max(counts, key=counts.__getitem__, default=None)


def restore_dtypes(model: nn.Module, state: State) -> None:
    """Undo the casts of `from_pretrained`, which knows one dtype for a whole model."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in state and tensor.dtype != state[name].dtype and tensor.is_floating_point():
            tensor.data = state[name].to(tensor.device, copy=True)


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


def build_decoder(source: object, config: Any, state: State, dtype: torch.dtype | None, prefix: str, **how: Any) -> Any:
    """A decoder with exactly these tensors, which `source` holds under `prefix`.

    It is the family's causal decoder if the names are its, or else `AutoModel`'s. They differ where `AutoModel` adds a
    pooler (BERT), an encoder (BART) or a vision tower.
    """
    causal, bare = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING
    how["dtype"] = dtype or main_dtype(state)
    for kind in [causal[family] for family in _families(config.model_type) if family in causal][:1]:
        own = config if isinstance(config, kind.config_class) else config.get_text_config()
        if isinstance(own, kind.config_class):
            with torch.device("meta"):
                decoder = decoder_of(kind(copy.deepcopy(own)))
            if decoder.state_dict().keys() == state.keys() or type(config) not in bare:
                if "add_pooling_layer" in inspect.signature(type(decoder)).parameters:
                    how["add_pooling_layer"] = any(name.startswith("pooler.") for name in state)
                return strictly(type(decoder), source, state, prefix, config=decoder.config, **how)
    if type(config) not in bare:
        raise ValueError(f"Transformers has no decoder for {type(config).__name__}. Register one with AutoModel.")
    return strictly(bare[type(config)], source, state, prefix, config=config, **how)


def strictly(kind: Any, source: object, state: State | None = None, prefix: str = "", **how: Any) -> Any:
    """`from_pretrained` of `source` or of its `state`. By itself it fills a missing or misshapen tensor at random."""
    how |= {"state_dict": state and dict(state), "output_loading_info": True, "ignore_mismatched_sizes": True}
    with ExitStack() as stack:  # once a trainer is set to shard, it would also leave the weights to the other ranks
        if deepspeed.is_deepspeed_zero3_enabled():
            stack.enter_context(mock.patch.object(deepspeed, "_hf_deepspeed_config_weak_ref", None))
        if is_fsdp_enabled():
            stack.enter_context(mock.patch.dict(os.environ, FSDP_CPU_RAM_EFFICIENT_LOADING="false"))
        model, report = kind.from_pretrained(source if state is None else None, **how)
    built, mismatched = model.state_dict(), (x if isinstance(x, str) else x[0] for x in report["mismatched_keys"])
    misshapen = [misfit(name, state[name], built[name]) if state and name in state else name for name in mismatched]
    refuse_tensors(
        source, prefix, missing=report["missing_keys"], misshapen=misshapen, unexpected=report["unexpected_keys"]
    )
    return model


def misfit(name: str, stored: Tensor, built: Tensor) -> str:
    return f"{name} ({list(stored.shape)}, not {list(built.shape)})"


def refuse_tensors(source: object, prefix: str = "", **problems: Collection[str]) -> None:
    def listed(names: list[str]) -> str:
        more = len(names) - _MOST_LISTED
        return ", ".join(prefix + name for name in names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")

    if found := [f"{problem} {listed(sorted(names))}" for problem, names in problems.items() if names]:
        raise ValueError(f"The tensors do not fit as a reward model for {source}: {'; '.join(found)}.")


def _families(model_type: str) -> list[Any]:
    """The configuration classes whose types begin this one, longest first: `mllama` for `mllama_text_model`."""
    names = [name for name in transformers.CONFIG_MAPPING if f"{model_type}_".startswith(f"{name}_")]
    return [transformers.CONFIG_MAPPING[name] for name in sorted(names, key=len, reverse=True)]
