"""Writing a reward model: whole, as an adapter, or as a Transformers classifier.

Format 1 is one safetensors file, so that one rename replaces all of it. Its tensors are `backbone.model.*` and
`reward_head.weight`. Its metadata holds `fastpref_format_version` and the backbone's `config` as JSON, and may hold two
things that neither of those says: the `attention` implementation, and the `buffer_dtypes` of unsaved buffers.
"""

import copy
import json
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import save_file
from torch import Tensor

from fastpref._common.dtensor import is_distributed
from fastpref.hf._reward.adapters import AdapterSettings, has_adapters, write_adapter
from fastpref.hf._reward.decoder import State, main_dtype, restore_dtypes, strictly
from fastpref.hf._reward.files import WEIGHTS, Location, plain_name, replacing

VERSION_KEY, VERSION = "fastpref_format_version", "1"
BACKBONE, HEAD = "backbone.model.", "reward_head.weight"
MIXED_DTYPES = "fastpref_mixed_dtypes"  # in an exported configuration: do not cast the tensors to one dtype
_MERGE = "Call its merge_and_unload() first."


def save_whole(decoder: Any, head: Tensor, folder: Location) -> None:
    state = _state(decoder)
    _refuse_to_replace(folder, "config.json", "a Transformers model, whose weights would be lost")
    tensors = {BACKBONE + name: tensor for name, tensor in state.items()} | {HEAD: head}
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    unsaved = {plain_name(name): x for name, x in decoder.named_buffers() if plain_name(name) not in state}
    dtypes = {name: str(x.dtype).removeprefix("torch.") for name, x in unsaved.items() if x.is_floating_point()}
    metadata = {"format": "pt", VERSION_KEY: VERSION, "config": decoder.config.to_json_string(use_diff=False)}
    metadata |= {"buffer_dtypes": json.dumps(dtypes), "attention": str(decoder.config._attn_implementation)}
    with replacing(folder) as scratch:
        save_file(tensors, scratch / WEIGHTS, metadata)


def save_adapter(settings: AdapterSettings, decoder: Any, head: Tensor, base: str | None, folder: Location) -> None:
    _refuse_sharded(decoder)
    name, _ = settings.only()
    if not base:
        raise ValueError(
            f"This reward model has a PEFT adapter, and no stored model to put it on again when it is loaded. {_MERGE}"
        )
    if trained := [key for key, x in decoder.named_parameters() if x.requires_grad and name not in key.split(".")]:
        raise ValueError(f"This reward model also trains {trained[0]}, which its adapter does not hold. {_MERGE}")
    for other in ("config.json", WEIGHTS):
        _refuse_to_replace(folder, other, "a whole model, which would be loaded in place of the adapter")
    with replacing(folder) as scratch:
        write_adapter(settings, decoder, head, base, scratch)


def export_classifier(decoder: Any, head: Tensor, folder: Location, pad_token_id: int | None) -> None:
    if Path(folder).exists() and any(Path(folder).iterdir()):
        raise ValueError(f"{folder} is not empty. Export to a new folder, so that nothing is overwritten.")
    config, kinds = copy.deepcopy(decoder.config), transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if type(config) not in kinds:
        raise ValueError(f"Transformers has no sequence classifier for {config.model_type}. Use save_pretrained.")
    if getattr(config, "quantization_config", None) is not None:
        raise ValueError(
            "A quantized backbone cannot be exported. Save the adapter with save_pretrained, load that with "
            "from_pretrained, which puts it on the unquantized model, call merge_and_unload(), and export that."
        )
    config.num_labels = 1
    if pad_token_id is not None:
        config.pad_token_id = config.get_text_config().pad_token_id = pad_token_id
    kind = kinds[type(config)]
    state = {f"{kind.base_model_prefix}.{name}": tensor for name, tensor in _state(decoder).items()}
    state["score.weight"] = head.detach()
    if len({tensor.dtype for tensor in state.values() if tensor.is_floating_point()}) > 1:
        setattr(config, MIXED_DTYPES, True)
    classifier = strictly(kind, kind.__name__, None, "", config=config, state_dict=dict(state), dtype=main_dtype(state))
    restore_dtypes(classifier, state)
    classifier.save_pretrained(folder)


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
    if any(is_distributed(tensor) or hasattr(tensor, "ds_id") for tensor in decoder.parameters()):
        raise ValueError(
            "The backbone is sharded. Save with Trainer.save_model or Accelerator.save_model, which gather it. "
            "from_pretrained opens what they write."
        )


def _refuse_to_replace(folder: Location, name: str, what: str) -> None:
    if (Path(folder) / name).exists():
        raise ValueError(f"{folder} holds {what}. Choose another folder.")
