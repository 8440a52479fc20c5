"""Whole reward models on disk: our format 1, a trainer's state dict, and Transformers' classifiers.

Format 1 is one safetensors file, so that one rename replaces all of it. No tensor is ever left at a random value.
"""

import copy
import json
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.utils import cached_file

from fastpref.hf._identity import peft_layers
from fastpref.hf._reward import adapters, decoders
from fastpref.hf._reward.decoders import State, plain_name

Location = str | os.PathLike[str]
WEIGHTS, HEAD = "model.safetensors", "reward_head.weight"
EXPORTED = "fastpref_reward_model"  # in an exported configuration: it was a `RewardModel`
_MIXED_DTYPES = "fastpref_mixed_dtypes"  # likewise: do not cast the tensors to one dtype
MERGE = "Call its merge_and_unload() first."
_VERSION_KEY, _VERSION = "fastpref_format_version", "1"
_BACKBONE = "backbone.model."
_WHOLE_MODELS = (WEIGHTS, "pytorch_model.bin", "pytorch_model_fsdp.bin")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")


class Loaded(NamedTuple):
    decoder: Any
    head: Tensor | None  # a language model under an adapter has none
    name: str | None  # where the decoder's own weights are stored
    adapter: adapters.AdapterSettings | None = None


def find(source: Location, name: str) -> str | None:
    """The local path of a file in a folder or on the Hub."""
    path: str | None = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    return path


def read_tensors(source: Location, *, adapter: bool = False) -> tuple[State, dict[str, str]]:
    """The tensors under their `plain_name`, mapped into memory, and the metadata. Without a file, both are empty."""
    for name in _ADAPTERS if adapter else _WHOLE_MODELS:
        if path := find(source, name):
            return _read(path)
        if index := find(source, f"{name}.index.json"):
            shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
            return {key: x for shard in shards for key, x in _read(cached_file(source, shard))[0].items()}, {}
    return {}, {}


def _read(path: str) -> tuple[State, dict[str, str]]:
    if path.endswith(".bin"):
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {plain_name(name): tensor for name, tensor in tensors.items()}, {}
    try:
        with safe_open(path, "pt") as file:
            return {plain_name(name): file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error


def is_ours(tensors: State, metadata: dict[str, str]) -> bool:
    return _VERSION_KEY in metadata or any(name.startswith((_BACKBONE, "reward_head.")) for name in tensors)


def config_for(source: Location, given: Any) -> Any:
    """The configuration of the model in `source`, unless another is `given`, or named."""
    if isinstance(given, str | os.PathLike):
        return transformers.AutoConfig.from_pretrained(given) if find(given, "config.json") else config_for(given, None)
    if given is not None:
        return copy.deepcopy(given)
    if _VERSION_KEY in (metadata := read_tensors(source)[1]):
        return decoders.parse_config(metadata["config"])
    if find(source, "config.json") is None:
        raise ValueError(f"{source} does not say what its backbone is. Pass config=, the model it was trained from.")
    return transformers.AutoConfig.from_pretrained(source)


def load_whole(source: Location, config: Any, dtype: torch.dtype | None, *, needs_head: bool, **how: Any) -> Loaded:
    tensors, metadata = read_tensors(source)
    if not tensors:
        raise FileNotFoundError(f"{source} holds no model.safetensors, shards of one, or PEFT adapter.")
    if (version := metadata.get(_VERSION_KEY, _VERSION)) != _VERSION:
        raise ValueError(f"{source} has format version {version}, and this release reads 1. Upgrade fastpref.")
    config = config_for(source, config)
    if is_ours(tensors, metadata):
        return _load_ours(source, config, dtype, tensors, metadata)
    how |= {"config": config, "dtype": dtype or "auto"}
    if not needs_head and not decoders.head_names(tensors):
        model = decoders.strictly(transformers.AutoModelForCausalLM, source, **how)
        return Loaded(decoders.decoder_of(model), None, os.fspath(source))
    config.num_labels = len(tensors.get("score.weight", [0]))  # some published configurations leave it out
    model = decoders.strictly(transformers.AutoModelForSequenceClassification, source, **how)
    head = getattr(model, "score", None)
    if not isinstance(head, nn.Linear) or head.bias is not None or head.out_features != 1:
        raise ValueError(f"{source} is not a decoder with a bias-free `score` head of one label: its head is {head}.")
    if dtype is None and getattr(config, _MIXED_DTYPES, False):
        decoders.restore_dtypes(model, tensors)
    return Loaded(decoders.decoder_of(model), head.weight, os.fspath(source))


def _load_ours(source: Location, config: Any, dtype: torch.dtype | None, tensors: State, metadata: Any) -> Loaded:
    """Format 1, its keys without the metadata, or the state dict of a `RewardModel`."""
    prefix = _BACKBONE if any(name.startswith(_BACKBONE) for name in tensors) else "backbone."
    settings, head = adapters.AdapterSettings.decode(tensors.pop(adapters.SETTINGS, None)), decoders.pop_head(tensors)
    strays = [name for name in tensors if not name.startswith(prefix)]
    decoders.refuse_tensors(source, missing=[HEAD] if head is None else [], unexpected=strays)
    state = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    if _VERSION_KEY in metadata and "lm_head.weight" in state:  # the first release kept Llama 4's whole language model
        state = {name.removeprefix("model."): tensor for name, tensor in state.items() if name != "lm_head.weight"}
    plain = adapters.base_tensors(state, settings.configs) if settings else state
    if any(".base_layer." in name for name in plain):
        raise ValueError(
            f"{source} holds a PEFT adapter's tensors without its settings. Build the model as it was trained, and "
            "call load_state_dict."
        )
    # Some families compute other values in eager attention. The other implementations agree with one another.
    how = {"attn_implementation": "eager"} if metadata.get("attention") == "eager" else {}
    decoder = decoders.build_decoder(source, config, plain, dtype, prefix, **how)
    if has_adapter := settings is not None and plain.keys() != state.keys():
        adapters.attach_state(source, settings, decoder, state)
    if dtype is None:
        decoders.restore_dtypes(decoder, state)
        decoders.cast(decoder, json.loads(metadata.get("buffer_dtypes", "{}")))  # `model.to` rounds rotary frequencies
    return Loaded(decoder, head, None, settings) if has_adapter else Loaded(decoder, head, os.fspath(source))


def save_whole(decoder: Any, head: Tensor, folder: Location) -> None:
    state = _state(decoder)
    refuse_to_replace(folder, "config.json", "a Transformers model, whose weights would be lost")
    unsaved = {name: x for name, x in decoders.tensors_of(decoder).items() if name not in state}
    metadata = {"format": "pt", _VERSION_KEY: _VERSION, "config": decoder.config.to_json_string(use_diff=False)}
    metadata["buffer_dtypes"] = json.dumps(decoders.dtypes_of(unsaved))
    metadata["attention"] = str(decoder.config._attn_implementation)
    with replacing(folder) as scratch:
        write_tensors({_BACKBONE + name: x for name, x in state.items()} | {HEAD: head}, scratch / WEIGHTS, metadata)


def export_classifier(decoder: Any, head: Tensor, folder: Location, tokenizer: Any, pad_token_id: int | None) -> None:
    if Path(folder).exists() and any(Path(folder).iterdir()):
        raise ValueError(f"{folder} is not empty. Export to a new folder, so that nothing is overwritten.")
    config, kinds = copy.deepcopy(decoder.config), transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if type(config) not in kinds:
        raise ValueError(f"Transformers has no sequence classifier for {config.model_type}. Use save_pretrained.")
    if getattr(config, "quantization_config", None) is not None:
        raise ValueError(
            "A quantized backbone cannot be exported. Save the adapter with save_pretrained, open it with "
            "from_pretrained(folder, base=the unquantized model, loaded), call merge_and_unload(), and export that."
        )
    kind, own, text = kinds[type(config)], _state(decoder), config.get_text_config()
    pad, tokenizer = _padding(text, copy.deepcopy(tokenizer), pad_token_id)
    config.update({"num_labels": 1, "pad_token_id": pad, EXPORTED: True})
    text.pad_token_id = pad
    if pad is not None and pad >= text.vocab_size:
        table, growth = decoders.table_name(decoder), pad + 1 - text.vocab_size
        own[table], text.vocab_size = nn.functional.pad(own[table], (0, 0, 0, growth)), pad + 1
    state = {f"{kind.base_model_prefix}.{name}": x for name, x in own.items()} | {"score.weight": head.detach()}
    if len(set(decoders.dtypes_of(state).values())) > 1:
        setattr(config, _MIXED_DTYPES, True)
    classifier = decoders.strictly(kind, kind.__name__, state, config=config, dtype=decoders.main_dtype(state))
    decoders.restore_dtypes(classifier, state)
    classifier.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _padding(config: Any, tokenizer: Any, given: int | None) -> tuple[int | None, Any]:
    """A pad id that ends no sequence, and the tokenizer if it can pad with that: TRL takes the tokenizer's."""
    eos = getattr(config, "eos_token_id", None)
    ends = {*(eos if isinstance(eos, list) else [eos]), getattr(tokenizer, "eos_token_id", None)} - {None}
    if tokenizer is not None and tokenizer.chat_template:
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
        ends.add(tokenizer.apply_chat_template(chat, tokenize=True, return_dict=True)["input_ids"][-1])
    pad = getattr(config, "pad_token_id", None) if given is None else given
    if pad in ends and (given is not None or tokenizer is None):
        raise ValueError(
            f"The pad id {pad} ends sequences, so a classifier would read their rewards one token early. Pass "
            "tokenizer= and no pad_token_id, or a pad_token_id that ends none."
        )
    if tokenizer is None:
        return pad, None
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special} - ends
    if given is not None and given not in special:  # as a pad token, it would split the words that it is part of
        return given, None
    pad = next((each for each in (pad, tokenizer.pad_token_id) if each in special), None)
    token = "<|reward_pad|>" if pad is None else tokenizer.convert_ids_to_tokens(pad)
    tokenizer.add_special_tokens({"pad_token": token})
    return tokenizer.pad_token_id, tokenizer


def _state(decoder: Any) -> State:
    if peft_layers(decoder):
        raise ValueError(f"This reward model has a PEFT adapter, which a whole checkpoint cannot hold. {MERGE}")
    refuse_sharded(decoder)
    state = decoder.state_dict()
    if any(tensor.is_meta for tensor in state.values()):
        from accelerate.utils.modeling import get_state_dict_offloaded_model

        state = get_state_dict_offloaded_model(decoder)
    return {plain_name(name): tensor for name, tensor in state.items()}


def refuse_sharded(decoder: Any) -> None:
    if decoders.is_sharded(decoder):
        raise ValueError(
            "The backbone is sharded. Save with Trainer.save_model or Accelerator.save_model, which gather it. "
            "from_pretrained opens what they write."
        )


def refuse_to_replace(folder: Location, name: str, what: str) -> None:
    if (Path(folder) / name).exists():
        raise ValueError(f"{folder} holds {what}. Choose another folder.")


def write_tensors(tensors: State, path: Path, metadata: dict[str, str]) -> None:
    save_file({name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}, path, metadata)


@contextmanager
def replacing(folder: Location) -> Iterator[Path]:
    """A scratch folder, whose files are renamed into `folder` at the end. What a killed save left is removed first."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    with FileLock(lock := folder / ".saving.lock"):  # so that no other process's scratch folder is in use
        for stale in folder.glob(".saving-*"):
            shutil.rmtree(stale)
        (scratch := folder / f".saving-{os.getpid()}").mkdir()
        try:
            yield scratch
            drafts = sorted(scratch.iterdir())
            for draft in drafts:
                with draft.open("rb+") as written:
                    os.fsync(written.fileno())
            for draft in drafts:
                draft.replace(folder / draft.name)
        finally:
            shutil.rmtree(scratch)
            with suppress(PermissionError):  # Windows removes it on release instead
                lock.unlink()
