"""Writing a reward model: whole, as an adapter, or as a Transformers classifier."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from fastpref.hf._reward import files, record
from fastpref.hf._reward.adapters import AdapterSettings, detach_adapter, has_adapters, without_wrappers
from fastpref.hf._reward.decoder import State, is_sharded, main_dtype, restore_dtypes, strictly
from fastpref.hf._reward.files import WEIGHTS, Location, plain_name, replacing
from fastpref.hf._reward.loading import stored_decoder

_MERGE = "Call its merge_and_unload() first."
_NEW_PADDING = "<|reward_pad|>"


def save_whole(decoder: Any, head: Tensor, folder: Location) -> None:
    state = _state(decoder)
    _refuse_to_replace(folder, "config.json", "a Transformers model, whose weights would be lost")
    tensors = {files.BACKBONE + name: tensor for name, tensor in state.items()} | {files.HEAD: head}
    unsaved = {plain_name(name): x for name, x in decoder.named_buffers() if plain_name(name) not in state}
    dtypes = {name: str(x.dtype).removeprefix("torch.") for name, x in unsaved.items() if x.is_floating_point()}
    metadata = {
        "format": "pt",
        files.VERSION_KEY: files.VERSION,
        "config": decoder.config.to_json_string(use_diff=False),
    }
    metadata |= {"buffer_dtypes": json.dumps(dtypes), "attention": str(decoder.config._attn_implementation)}
    with replacing(folder) as scratch:
        save_file(_on_host(tensors), scratch / WEIGHTS, metadata)


def save_adapter(settings: AdapterSettings, decoder: Any, head: Tensor, base: str | None, folder: Location) -> None:
    _refuse_sharded(decoder)
    if not base:
        raise ValueError(
            f"This reward model has a PEFT adapter, and no stored model to put it on again when it is loaded. {_MERGE}"
        )
    for other in ("config.json", WEIGHTS):
        _refuse_to_replace(folder, other, "a whole model, which would be loaded in place of the adapter")
    config, tensors = detach_adapter(settings, decoder, head, base)
    recorded = _record(settings, config, decoder, base, tensors)
    with replacing(folder) as scratch:
        save_file(_on_host(tensors), scratch / "adapter_model.safetensors", {"format": "pt"})
        type(config).save_pretrained(config, scratch, auto_mapping_dict=(config.auto_mapping or {}) | recorded)


def finish_adapter(
    settings: AdapterSettings, config: Any, decoder: Any, base: str | None, folder: Location, mapping: Any
) -> None:
    """Write the configuration beside the tensors that a `PeftModel` has just saved."""
    config, tensors = copy.copy(config), files.read_tensors(folder, adapter=True)[0]

    def write(base: str | None) -> None:
        recorded, config.base_model_name_or_path = _record(settings, config, decoder, base, tensors), base
        type(config).save_pretrained(config, folder, auto_mapping_dict=(mapping or {}) | recorded)

    try:
        write(base)
    except (OSError, ValueError):
        write(None)  # so that those tensors never open on the wrong model
        raise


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
    config.update({"num_labels": 1, "pad_token_id": pad, files.EXPORTED: True})
    text.pad_token_id = pad
    if pad is not None and pad >= text.vocab_size:
        table = next(name for name, module in decoder.named_modules() if module is decoder.get_input_embeddings())
        table, growth = plain_name(f"{table}.weight"), pad + 1 - text.vocab_size
        own[table], text.vocab_size = torch.nn.functional.pad(own[table], (0, 0, 0, growth)), pad + 1
    state = {f"{kind.base_model_prefix}.{name}": tensor for name, tensor in own.items()}
    state["score.weight"] = head.detach()
    if len({tensor.dtype for tensor in state.values() if tensor.is_floating_point()}) > 1:
        setattr(config, files.MIXED_DTYPES, True)
    classifier = strictly(kind, kind.__name__, None, "", config=config, state_dict=dict(state), dtype=main_dtype(state))
    restore_dtypes(classifier, state)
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
    tokenizer.add_special_tokens({"pad_token": _NEW_PADDING if pad is None else tokenizer.convert_ids_to_tokens(pad)})
    return tokenizer.pad_token_id, tokenizer


def _record(settings: AdapterSettings, config: Any, decoder: Any, base: str | None, tensors: State) -> dict[str, Any]:
    held = {without_wrappers(plain_name(name)).removeprefix(f"{settings.path}.") for name in tensors}
    if getattr(config, "init_lora_weights", None) in ("pissa", "olora"):  # which change them again when loaded
        held |= {without_wrappers(plain_name(name)) for name, _ in decoder.named_parameters() if ".base_layer." in name}
    is_remote = type(decoder).__module__.startswith("transformers_modules")  # whose code only the user may run
    stored = stored_decoder(base) if base and not is_remote else None
    try:
        return {record.KEY: record.Record.of(decoder, settings.configs, stored, held)._asdict()}
    except record.ChangedError as error:
        raise ValueError(
            f"This reward model's {error} is no longer the one in {base}, and an adapter would lose that. {_MERGE} Or "
            "save the whole model, and add the adapter to what from_pretrained then opens."
        ) from None


def _on_host(tensors: State) -> State:
    return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}


def _state(decoder: Any) -> State:
    if has_adapters(decoder):
        raise ValueError(f"This reward model has a PEFT adapter, which a whole checkpoint cannot hold. {_MERGE}")
    _refuse_sharded(decoder)
    state = decoder.state_dict()
    if any(tensor.is_meta for tensor in state.values()):
        from accelerate.utils.modeling import get_state_dict_offloaded_model

        state = get_state_dict_offloaded_model(decoder)
    return {plain_name(name): tensor for name, tensor in state.items()}


def _refuse_sharded(decoder: Any) -> None:
    if is_sharded(decoder):
        raise ValueError(
            "The backbone is sharded. Save with Trainer.save_model or Accelerator.save_model, which gather it. "
            "from_pretrained opens what they write."
        )


def _refuse_to_replace(folder: Location, name: str, what: str) -> None:
    if (Path(folder) / name).exists():
        raise ValueError(f"{folder} holds {what}. Choose another folder.")
