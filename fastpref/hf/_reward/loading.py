"""Opening a reward model, whoever saved it. No tensor is ever left at a random value."""

import copy
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._reward.adapters import SETTINGS, AdapterSettings, attach_adapter, attach_state, base_tensors
from fastpref.hf._reward.decoder import (
    HEAD_NAMES,
    State,
    build_decoder,
    decoder_of,
    parse_config,
    refuse_tensors,
    restore_dtypes,
    strictly,
    trained_head,
)
from fastpref.hf._reward.files import (
    ADAPTER_CONFIG,
    BACKBONE,
    HEAD,
    MIXED_DTYPES,
    VERSION,
    VERSION_KEY,
    Location,
    find,
    plain_name,
    read_tensors,
)
from fastpref.hf._reward.record import ChangedError, Record


class Loaded(NamedTuple):
    decoder: Any
    head: Tensor | None  # a language model under an adapter has none
    name: str | None  # where the decoder's own weights are stored
    adapter: AdapterSettings | None = None


def load(source: Location, config: Any, base: Location | nn.Module | None, dtype: torch.dtype | None) -> Loaded:
    tensors, metadata = read_tensors(source)
    if path := find(source, ADAPTER_CONFIG):
        named = json.loads(Path(path).read_bytes()).get("base_model_name_or_path")
        if not tensors or (named and os.path.realpath(named) == os.path.realpath(source)):
            return _load_adapter(source, base or named or config, config, dtype)
        if not is_ours(tensors, metadata):
            raise ValueError(f"{source} holds both a whole model and another model's adapter. Move one of them.")
    return _load_whole(source, config or getattr(base, "config", base), dtype, needs_head=True)


def holds_reward_model(source: Location) -> bool:
    """Whether a checkpoint or an adapter has a scalar head, rather than being a language model's."""
    tensors, metadata = read_tensors(source)
    if not tensors and (path := find(source, ADAPTER_CONFIG)):
        tensors, named = read_tensors(source, adapter=True)[0], json.loads(Path(path).read_bytes())
        if not _head_names(tensors) and (base := named.get("base_model_name_or_path")):
            return holds_reward_model(base)
    return is_ours(tensors, metadata) or bool(_head_names(tensors))


def stored_decoder(name: Location, config: Any = None) -> Any:
    """The decoder of any whole model as it is stored, mapped into the host's memory."""
    with torch.random.fork_rng([]):
        return _load_whole(name, config, None, needs_head=False, device_map="cpu").decoder


def _load_whole(source: Location, config: Any, dtype: torch.dtype | None, *, needs_head: bool, **how: Any) -> Loaded:
    tensors, metadata = read_tensors(source)
    if not tensors:
        raise FileNotFoundError(f"{source} holds no model.safetensors, shards of one, or PEFT adapter.")
    if (version := metadata.get(VERSION_KEY, VERSION)) != VERSION:
        raise ValueError(f"{source} has format version {version}, and this release reads 1. Upgrade fastpref.")
    config = _config(source, config, metadata)
    if is_ours(tensors, metadata):
        return _load_ours(source, config, dtype, tensors, metadata)
    how |= {"config": config, "dtype": dtype or "auto"}
    if not needs_head and not _head_names(tensors):
        model = strictly(transformers.AutoModelForCausalLM, source, source, "", **how)
        return Loaded(decoder_of(model), None, os.fspath(source))
    config.num_labels = len(tensors.get("score.weight", [0]))  # some published configurations leave it out
    model = strictly(transformers.AutoModelForSequenceClassification, source, source, "", **how)
    head = getattr(model, "score", None)
    if not isinstance(head, nn.Linear) or head.bias is not None or head.out_features != 1:
        raise ValueError(f"{source} is not a decoder with a bias-free `score` head of one label: its head is {head}.")
    if dtype is None and getattr(config, MIXED_DTYPES, False):
        restore_dtypes(model, tensors)
    return Loaded(decoder_of(model), head.weight, os.fspath(source))


def _load_ours(source: Location, config: Any, dtype: torch.dtype | None, tensors: State, metadata: Any) -> Loaded:
    """Format 1, its keys without the metadata, or the state dict of a `RewardModel`."""
    prefix = BACKBONE if any(name.startswith(BACKBONE) for name in tensors) else "backbone."
    settings = AdapterSettings.decode(tensors.pop(SETTINGS)) if SETTINGS in tensors else None
    head = _pop_head(tensors)
    strays = [name for name in tensors if not name.startswith(prefix)]
    refuse_tensors(source, {"missing": [HEAD] if head is None else [], "unexpected": strays})
    state = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    if VERSION_KEY in metadata and "lm_head.weight" in state:  # the first release kept Llama 4's whole language model
        state = {name.removeprefix("model."): tensor for name, tensor in state.items() if name != "lm_head.weight"}
    plain = base_tensors(state, settings.configs) if settings else state
    if any(".base_layer." in name for name in plain):
        raise ValueError(
            f"{source} holds a PEFT adapter's tensors without its settings. Build the model as it was trained, and "
            "call load_state_dict."
        )
    # Some families compute other values in eager attention. The other implementations agree with one another.
    attention = {"attn_implementation": "eager"} if metadata.get("attention") == "eager" else {}
    decoder = build_decoder(source, config, plain, dtype, prefix, **attention)
    buffer_dtypes = {} if dtype else json.loads(metadata.get("buffer_dtypes", "{}"))
    for name, buffer in decoder.named_buffers():
        if stored := buffer_dtypes.get(plain_name(name)):  # `model.to(dtype)` had rounded its rotary frequencies
            buffer.data = buffer.to(getattr(torch, stored))
    if settings is None or plain.keys() == state.keys():
        return Loaded(decoder, head, os.fspath(source))
    attach_state(source, settings, decoder, state)
    if dtype is None:
        restore_dtypes(decoder, state)
    return Loaded(decoder, head, None, settings)


def _load_adapter(source: Location, base: Any, config: Any, dtype: torch.dtype | None) -> Loaded:
    import peft

    tensors = read_tensors(source, adapter=True)[0]
    if not tensors:
        raise FileNotFoundError(f"{source} has {ADAPTER_CONFIG}, but no adapter_model.safetensors.")
    head, adapter = _pop_head(tensors), peft.PeftConfig.from_pretrained(source)
    record = Record.find(source, adapter)
    if isinstance(base, nn.Module):
        core = ModelHandle.of(base).core
        under = Loaded(decoder_of(base), trained_head(base, core), getattr(base, "name_or_path", None))
        if record and (found := record.differences(under.decoder)) and not _came_from(record, under):
            raise _misfit(source, "base=", found)
    elif isinstance(base, str | os.PathLike) and record:
        under = _load_recorded(source, record, base, config, dtype)
    elif isinstance(base, str | os.PathLike):
        # The head has the dtype that the model was trained in, which need not be the one that it is stored in.
        under = _load_whole(base, config, dtype or getattr(head, "dtype", None), needs_head=False)
    else:
        raise ValueError(f"The adapter in {source} does not name the model under it. Pass base=, that model.")
    if (head := under.head if head is None else head) is None:
        raise ValueError(
            f"Neither the adapter in {source} nor its base model has a trained head, so its rewards would be random. "
            "PEFT saves a classifier's head under task_type='SEQ_CLS' or modules_to_save=['score']."
        )
    head, settings = attach_adapter(source, adapter, under.decoder, head, tensors)
    return under._replace(head=head, adapter=settings)


def _load_recorded(source: Location, record: Record, base: Location, config: Any, dtype: torch.dtype | None) -> Loaded:
    if found := record.differences(stored_decoder(base, config)):
        raise _misfit(source, base, found)
    config = _config(base, config, read_tensors(base)[1])
    config.get_text_config().update(record.settings)
    how: dict[str, Any] = {"attn_implementation": record.attention} if record.attention else {}
    if record.quantization:
        how["quantization_config"] = transformers.quantizers.AutoQuantizationConfig.from_dict(record.quantization)
    under = _load_whole(base, config, dtype or getattr(torch, record.dtype), needs_head=False, **how)
    if dtype is None:
        record.cast(under.decoder)
    return under


def _came_from(record: Record, given: Loaded) -> bool:
    """Whether a model was loaded from the recorded base, and has only been quantized or given more tokens."""
    if not given.name or record.differences(stored := stored_decoder(given.name)):
        return False
    table = given.decoder.get_input_embeddings().weight
    try:
        Record.of(given.decoder, (), stored, [name for name, x in given.decoder.named_parameters() if x is table])
    except ChangedError:
        return False
    return True


def _misfit(source: Location, base: object, differences: list[str]) -> ValueError:
    return ValueError(
        f"The adapter in {source} does not fit its base model: it was trained on one with {', '.join(differences)}, "
        f"unlike {base}. Pass that one as base=."
    )


def is_ours(tensors: State, metadata: dict[str, str]) -> bool:
    return VERSION_KEY in metadata or any(name.startswith((BACKBONE, "reward_head.")) for name in tensors)


def _head_names(tensors: State) -> list[str]:
    return [name for name in tensors if name.partition(".")[0] in HEAD_NAMES]


def _pop_head(tensors: State) -> Tensor | None:
    """Where PEFT has kept the original beside the trained copy, that is the copy."""
    names = [name for name in _head_names(tensors) if name.endswith(".weight") and ".lora_" not in name]
    weights = [tensors.pop(name) for name in sorted(names, key=lambda name: ".modules_to_save." in name)]
    return weights[-1].clone() if weights else None


def _config(source: Location, given: Any, metadata: dict[str, str]) -> Any:
    if isinstance(given, str | os.PathLike):
        return _config(given, None, {} if find(given, "config.json") else read_tensors(given)[1])
    if given is not None:
        return copy.deepcopy(given)
    if VERSION_KEY in metadata:
        return parse_config(metadata["config"])
    if find(source, "config.json") is None:
        raise ValueError(f"{source} does not say what its backbone is. Pass config=, the model it was trained from.")
    return transformers.AutoConfig.from_pretrained(source)
