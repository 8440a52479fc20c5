"""Adapters on disk. Each records the model under it, so that it is opened on that model and in the same form."""

import copy
import json
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

from fastpref._common.dtensor import is_distributed
from fastpref.hf._identity import Identity, identity_of
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._reward import adapters, checkpoints, decoders
from fastpref.hf._reward.adapters import AdapterSettings
from fastpref.hf._reward.checkpoints import MERGE, Loaded, Location, load_whole, read_tensors
from fastpref.hf._reward.decoders import is_quantized, main_dtype, tensors_of

ADAPTER_CONFIG = "adapter_config.json"
_KEY, _VERSION = "fastpref", 2  # in the `auto_mapping` of PEFT's configuration. Version 1 had no record.
_NOT_SETTINGS = {"vocab_size", "dtype", "torch_dtype", "quantization_config", "_name_or_path", "architectures"}
_NOT_SETTINGS |= {"id2label", "label2id"}


class Record(NamedTuple):
    """docs/margin-ranking.md describes the fields."""

    format_version: int
    base: dict[str, str] | None
    quantization: dict[str, Any] | None
    settings: dict[str, Any]
    attention: str | None
    dtype: str
    dtypes: dict[str, str]

    @classmethod
    def of(cls, decoder: Any, names: Collection[str], base: str | None, held: Collection[str]) -> "Record":
        """Of a `decoder` that was loaded from `base`, if any. Its adapters have these `names`, and tensors `held`."""
        own, quantization, settings = adapters.base_tensors(tensors_of(decoder), names), _quantization(decoder), {}
        if not base or type(decoder).__module__.startswith("transformers_modules"):  # only the user may run that code
            dtype, identity = main_dtype(own), None if decoders.is_sharded(decoder) else identity_of(decoder)
        else:
            stored = _stored_decoder(base)
            dtype, identity = _loading_dtype(decoder, names, stored, held, base), identity_of(stored)
            was, now = (each.config.get_text_config().to_dict() for each in (stored, decoder))
            settings = {key: now[key] for key in sorted(now.keys() - _NOT_SETTINGS) if now[key] != was.get(key)}
            quantization = None if _quantization(stored) else quantization
        others = {name: x for name, x in own.items() if x.dtype != dtype or not isinstance(x, nn.Parameter)}
        attention = "eager" if decoder.config._attn_implementation == "eager" else None
        dtypes = str(dtype).removeprefix("torch."), decoders.dtypes_of(others)
        return cls(_VERSION, identity and identity._asdict(), quantization, settings, attention, *dtypes)

    @classmethod
    def find(cls, source: object, config: Any) -> "Record | None":
        """In an adapter's `PeftConfig`."""
        if (fields := (config.auto_mapping or {}).get(_KEY)) is None:
            return None
        if (version := fields.get("format_version")) != _VERSION:
            raise ValueError(f"{source} has format version {version}, and this release reads 2. Upgrade fastpref.")
        return cls(**fields)

    def differences(self, decoder: nn.Module) -> list[str]:
        """What the adapter's base had, and `decoder` has not."""
        return Identity(**self.base).differences(identity_of(decoder)) if self.base else []


def save_adapter(settings: AdapterSettings, decoder: Any, head: Tensor, base: str | None, folder: Location) -> None:
    checkpoints.refuse_sharded(decoder)
    if not base:
        raise ValueError(
            f"This reward model has a PEFT adapter, and no stored model to put it on again when it is loaded. {MERGE}"
        )
    for other in ("config.json", checkpoints.WEIGHTS):
        checkpoints.refuse_to_replace(folder, other, "a whole model, which would be loaded in place of the adapter")
    config, tensors = adapters.detach_adapter(settings, decoder, head)
    with checkpoints.replacing(folder) as scratch:
        checkpoints.write_tensors(tensors, scratch / "adapter_model.safetensors", {"format": "pt"})
        write_config(settings, config, decoder, base, scratch, config.auto_mapping)


def write_config(
    settings: AdapterSettings, config: Any, decoder: Any, base: str | None, folder: Location, mapping: Any
) -> None:
    """PEFT's configuration with our record, beside the tensors that we or a `PeftModel` have just saved."""
    config, saved = copy.copy(config), read_tensors(folder, adapter=True)[0]
    held = {adapters.without_wrappers(name).removeprefix(f"{settings.path}.") for name in saved}
    if getattr(config, "init_lora_weights", None) in ("pissa", "olora"):  # which change them again when loaded
        held |= {adapters.without_wrappers(name) for name in tensors_of(decoder) if ".base_layer." in name}

    def write(base: str | None) -> None:
        record, config.base_model_name_or_path = Record.of(decoder, settings.configs, base, held), base
        type(config).save_pretrained(config, folder, auto_mapping_dict=(mapping or {}) | {_KEY: record._asdict()})

    try:
        write(base)
    except (OSError, ValueError):
        write(None)  # so that those tensors never open on the wrong model
        raise


def load(source: Location, config: Any, base: Location | nn.Module | None, dtype: torch.dtype | None) -> Loaded:
    """An adapter on its base, or a whole model."""
    if (named := _base_named_by(source)) is not None:
        tensors, metadata = read_tensors(source)
        if not tensors or (named and os.path.realpath(named) == os.path.realpath(source)):
            return _load_adapter(source, base or named or config, config, dtype)
        if not checkpoints.is_ours(tensors, metadata):
            raise ValueError(f"{source} holds both a whole model and another model's adapter. Move one of them.")
    return load_whole(source, config or getattr(base, "config", base), dtype, needs_head=True)


def holds_reward_model(source: Location) -> bool:
    """Whether a checkpoint or an adapter has a scalar head, rather than being a language model's."""
    tensors, metadata = read_tensors(source)
    if tensors or (base := _base_named_by(source)) is None:
        return checkpoints.is_ours(tensors, metadata) or bool(decoders.head_names(tensors))
    return bool(decoders.head_names(read_tensors(source, adapter=True)[0]) or (base and holds_reward_model(base)))


def _base_named_by(source: Location) -> str | None:
    """None without an adapter, and "" if that names no base."""
    path = checkpoints.find(source, ADAPTER_CONFIG)
    return path and (json.loads(Path(path).read_bytes()).get("base_model_name_or_path") or "")


def _load_adapter(source: Location, base: Any, config: Any, dtype: torch.dtype | None) -> Loaded:
    import peft

    if not (tensors := read_tensors(source, adapter=True)[0]):
        raise FileNotFoundError(f"{source} has {ADAPTER_CONFIG}, but no adapter_model.safetensors.")
    if not isinstance(base, str | os.PathLike | nn.Module):
        raise ValueError(f"The adapter in {source} does not name the model under it. Pass base=, that model.")
    head, adapter = decoders.pop_head(tensors), peft.PeftConfig.from_pretrained(source)
    record = Record.find(source, adapter)
    if record and (found := _misfits(record, base, config)):
        raise ValueError(
            f"The adapter in {source} does not fit its base model: it was trained on one with {', '.join(found)}, "
            f"unlike {'base=' if isinstance(base, nn.Module) else base}. Pass that one as base=."
        )
    if isinstance(base, nn.Module):
        trained = decoders.trained_head(base, ModelHandle.of(base).core)
        under = Loaded(decoders.decoder_of(base), trained, getattr(base, "name_or_path", None))
    elif record:
        under = _load_as_recorded(record, base, config, dtype)
    else:  # the head has the dtype that the model was trained in, which need not be the one that it is stored in
        under = load_whole(base, config, dtype or getattr(head, "dtype", None), needs_head=False)
    if (head := under.head if head is None else head) is None:
        raise ValueError(
            f"Neither the adapter in {source} nor its base model has a trained head, so its rewards would be random. "
            "PEFT saves a classifier's head under task_type='SEQ_CLS' or modules_to_save=['score']."
        )
    head, settings = adapters.attach_adapter(source, adapter, under.decoder, head, tensors)
    return under._replace(head=head, adapter=settings)


def _misfits(record: Record, base: Any, config: Any) -> list[str]:
    """A model in memory also fits if it came from the recorded one, and has only been quantized or given tokens."""
    if not isinstance(base, nn.Module):
        return record.differences(_stored_decoder(base, config))
    found, name = record.differences(decoder := decoders.decoder_of(base)), getattr(base, "name_or_path", None)
    if found and name and not record.differences(stored := _stored_decoder(name)):
        with suppress(ValueError):
            _loading_dtype(decoder, (), stored, [decoders.table_name(decoder)], name)
            return []
    return found


def _load_as_recorded(record: Record, base: Location, config: Any, dtype: torch.dtype | None) -> Loaded:
    (config := checkpoints.config_for(base, config)).get_text_config().update(record.settings)
    how: dict[str, Any] = {"attn_implementation": record.attention} if record.attention else {}
    if record.quantization:
        how["quantization_config"] = transformers.quantizers.AutoQuantizationConfig.from_dict(record.quantization)
    under = load_whole(base, config, dtype or getattr(torch, record.dtype), needs_head=False, **how)
    if dtype is None:
        weights = dict(under.decoder.named_parameters(remove_duplicate=False))
        decoders.cast(under.decoder, dict.fromkeys(weights, record.dtype) | record.dtypes)
    return under


def _stored_decoder(name: Location, config: Any = None) -> Any:
    """The decoder of any whole model as it is stored, mapped into the host's memory."""
    with torch.random.fork_rng([]):
        return load_whole(name, config, None, needs_head=False, device_map="cpu").decoder


def _loading_dtype(decoder: Any, names: Collection[str], stored: Any, held: Collection[str], base: str) -> torch.dtype:
    """A dtype in which `stored` is loaded as the decoder's tensors. PEFT saves on one rank, so no other is asked."""
    own, sharded = adapters.base_tensors(tensors_of(decoder), names), decoders.is_sharded(decoder)
    wanted = stored.state_dict().keys() - set(held)
    theirs, changed = {name: x for name, x in tensors_of(stored).items() if name in wanted}, []
    for dtype in dict.fromkeys([main_dtype(own) or torch.float32, torch.bfloat16, torch.float16, torch.float32]):
        misfits = (name for name, x in theirs.items() if not (_gives(x, dtype, own[name]) if name in own else sharded))
        changed.append(next(misfits, None))
        if changed[-1] is None:
            return dtype
    raise ValueError(
        f"This reward model's {changed[0]} is no longer the one in {base}, and an adapter would lose that. {MERGE} Or "
        "save the whole model, and add the adapter to what from_pretrained then opens."
    )


def _gives(stored: Any, dtype: torch.dtype, own: Any) -> bool:
    """Whether `stored`, loaded in `dtype`, becomes `own`. Of a shard, the first rank has the beginning."""
    shard = own.to_local() if is_distributed(own) else getattr(own, "ds_tensor", None)
    if shard is None and getattr(own, "_fsdp_flattened", False):
        shard = own
    if own.is_meta or (shard is not None and (dist.get_rank() > 0 or is_quantized(own))):
        return True
    if is_quantized(own):
        if not is_quantized(stored):
            options = {name: getattr(own, name) for name in ("blocksize", "quant_type") if hasattr(own, name)}
            stored = type(own)(stored.data.to(dtype), requires_grad=False, **options).to(own.device)
        return torch.equal(_code_counts(stored), _code_counts(own))
    values = stored.data.to(dtype) if stored.is_floating_point() else stored.data
    if shard is not None:
        size = min(values.numel(), shard.numel())  # a shard may be padded
        values, own = values.flatten()[:size], shard.flatten()[:size]
    return torch.equal(values.to(own.device, own.dtype), own)


def _code_counts(weight: Tensor) -> Tensor:
    """How often each half byte occurs. A CPU reorders them."""
    codes = weight.data.flatten().view(torch.uint8)
    return ((codes % 16).bincount(minlength=16) + (codes // 16).bincount(minlength=16)).cpu()


def _quantization(decoder: Any) -> dict[str, Any] | None:
    config = getattr(decoder.config, "quantization_config", None)
    return config if config is None or isinstance(config, dict) else dict(config.to_dict())
