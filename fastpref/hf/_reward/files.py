"""Reward-model checkpoints.

Format 1 is one safetensors file, so that one rename replaces all of it. Its tensors are `backbone.model.*` and
`reward_head.weight`, and its metadata holds `fastpref_format_version` and the backbone's `config` as JSON.
"""

import copy
import json
import os
import tempfile
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import cached_file

from fastpref._autograd.vocab_parallel import is_distributed

Location = str | PathLike[str]
_FILE, _VERSION_KEY, _VERSION = "model.safetensors", "fastpref_format_version", "1"
_BACKBONE, _HEAD = "backbone.model.", "reward_head.weight"


def save(backbone: Any, head: Tensor, folder: Location) -> None:
    tensors = {_BACKBONE + name: tensor for name, tensor in _state(backbone).items()} | {_HEAD: head}
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    metadata = {"format": "pt", _VERSION_KEY: _VERSION, "config": backbone.config.to_json_string(use_diff=False)}
    Path(folder).mkdir(parents=True, exist_ok=True)
    if (Path(folder) / "config.json").exists():
        raise ValueError(f"{folder} holds a Transformers model, whose weights would be lost. Choose another folder.")
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as scratch:
        save_file(tensors, draft := Path(scratch) / _FILE, metadata)
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(Path(folder) / _FILE)


def load(source: Location, config: Any, dtype: torch.dtype | None) -> tuple[Any, Tensor]:
    """The backbone, and the head's weight."""
    path = cached_file(source, _FILE, _raise_exceptions_for_missing_entries=False)
    if isinstance(config, str | PathLike):
        config = transformers.AutoConfig.from_pretrained(config)
    if path is None:
        return _load_classifier(source, config, dtype)
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, list(file.keys())
            if _VERSION_KEY not in metadata and not any(name.startswith((_BACKBONE, _HEAD)) for name in names):
                return _load_classifier(source, config, dtype)
            tensors = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    if metadata.get(_VERSION_KEY, _VERSION) != _VERSION:
        raise ValueError(
            f"{path} has format version {metadata[_VERSION_KEY]}, and this release reads 1. Upgrade fastpref."
        )
    config = config or _stored_config(source, metadata)
    state = {name.removeprefix(_BACKBONE): tensors[name] for name in names if name.startswith(_BACKBONE)}
    strays = [name for name in names if not name.startswith(_BACKBONE) and name != _HEAD]
    _refuse(source, {"missing": [] if _HEAD in tensors else [_HEAD], "unexpected": strays})
    dtype = dtype or next((tensor.dtype for tensor in state.values() if tensor.is_floating_point()), None)
    kind = transformers.MODEL_MAPPING[type(config)]
    return _strictly(kind, source, None, _BACKBONE, config=config, state_dict=state, dtype=dtype), tensors[_HEAD]


def export(backbone: Any, head: Tensor, folder: Location, pad_token_id: int | None) -> None:
    if Path(folder).exists() and any(Path(folder).iterdir()):
        raise ValueError(f"{folder} is not empty. Export to a new folder, so that nothing is overwritten.")
    config, kinds = copy.deepcopy(backbone.config), transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if type(config) not in kinds:
        raise ValueError(f"Transformers has no sequence classifier for {config.model_type}. Use save_pretrained.")
    config.num_labels = 1
    if pad_token_id is not None:
        config.pad_token_id = config.get_text_config().pad_token_id = pad_token_id
    kind = kinds[type(config)]
    state = {f"{kind.base_model_prefix}.{name}": tensor for name, tensor in _state(backbone).items()}
    state = {name: tensor.detach() for name, tensor in (state | {"score.weight": head}).items()}
    _strictly(kind, kind.__name__, None, "", config=config, state_dict=state, dtype=backbone.dtype).save_pretrained(
        folder
    )


def check_head(source: Location, weight: Tensor, shape: torch.Size) -> None:
    if weight.shape != shape:
        _refuse(source, {"misshapen": [f"{_HEAD} ({list(weight.shape)}, not {list(shape)})"]})


def _state(backbone: Any) -> dict[str, Tensor]:
    state: dict[str, Tensor] = backbone.state_dict()
    if any(".base_layer." in name for name in state):
        raise ValueError(
            "The backbone has PEFT adapters, which a checkpoint cannot hold. Call merge_and_unload() first."
        )
    if any(is_distributed(tensor) or hasattr(tensor, "ds_id") for tensor in backbone.parameters()):
        raise ValueError(
            "The backbone is sharded. Load its full state dict into an unsharded RewardModel, and save that."
        )
    return state


def _stored_config(source: Location, metadata: dict[str, str]) -> Any:
    if _VERSION_KEY in metadata:
        settings = json.loads(metadata["config"])
        return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    try:
        return transformers.AutoConfig.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{source} does not say what its backbone is. Pass config=, the model it was trained from."
        ) from error


def _load_classifier(source: Location, config: Any, dtype: torch.dtype | None) -> tuple[Any, Tensor]:
    options = {"config": config or _stored_config(source, {}), "dtype": dtype or "auto", "use_safetensors": True}
    model = _strictly(transformers.AutoModelForSequenceClassification, source, source, "", **options)
    head = getattr(model, "score", None)
    if not isinstance(head, torch.nn.Linear) or head.bias is not None or head.out_features != 1:
        raise ValueError(f"{source} is not a decoder with a bias-free `score` head of one label: its head is {head}.")
    return model, head.weight.detach()


def _strictly(kind: Any, source: Location, location: Location | None, prefix: str, **options: Any) -> Any:
    """`from_pretrained`, which by itself would fill a missing or misshapen tensor with random values."""
    model, report = kind.from_pretrained(location, output_loading_info=True, ignore_mismatched_sizes=True, **options)
    misshapen = [f"{name} ({list(found)}, not {list(wanted)})" for name, found, wanted in report["mismatched_keys"]]
    problems = {"missing": report["missing_keys"], "misshapen": misshapen, "unexpected": report["unexpected_keys"]}
    _refuse(source, {problem: [prefix + name for name in names] for problem, names in problems.items()})
    return model


def _refuse(source: Location, problems: dict[str, Any]) -> None:
    if found := [f"{problem} {_listed(names)}" for problem, names in problems.items() if names]:
        raise ValueError(f"The tensors do not fit as a reward model for {source}: {'; '.join(found)}.")


def _listed(names: Iterable[str], most: int = 12) -> str:
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
