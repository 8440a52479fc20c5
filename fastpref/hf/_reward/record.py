"""What an adapter records of the model under it, so that it is opened on that model and in the same form."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastpref._common.dtensor import is_distributed
from fastpref.hf._identity import Identity, identity_of
from fastpref.hf._reward.adapters import base_tensors
from fastpref.hf._reward.decoder import State, is_sharded, main_dtype
from fastpref.hf._reward.files import plain_name

KEY, VERSION = "fastpref", 2  # in the `auto_mapping` of PEFT's configuration. Version 1 had no record.
_NOT_SETTINGS = {"vocab_size", "dtype", "torch_dtype", "quantization_config", "_name_or_path", "architectures"}
_NOT_SETTINGS |= {"id2label", "label2id"}


class ChangedError(ValueError):
    """A decoder's weights are no longer the stored ones."""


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
    def of(cls, decoder: Any, adapters: Collection[str], stored: Any, held: Collection[str]) -> "Record":
        """Of a `decoder` that was loaded from `stored`, unless that is None. An adapter holds the tensors `held`."""
        own, quantization, settings = base_tensors(_tensors(decoder), adapters), _quantization(decoder), {}
        if stored is None:
            dtype, base = main_dtype(own), None if is_sharded(decoder) else identity_of(decoder)
        else:
            dtype, base = _loading_dtype(own, stored, held, sharded=is_sharded(decoder)), identity_of(stored)
            was, now = (each.config.get_text_config().to_dict() for each in (stored, decoder))
            settings = {key: now[key] for key in sorted(now.keys() - _NOT_SETTINGS) if now[key] != was.get(key)}
            quantization = None if _quantization(stored) else quantization
        others = (item for item in own.items() if item[1].dtype != dtype or not isinstance(item[1], nn.Parameter))
        dtypes = {name: _name(x.dtype) for name, x in others if _is_plain(x)}
        attention = "eager" if decoder.config._attn_implementation == "eager" else None
        return cls(VERSION, base and base._asdict(), quantization, settings, attention, _name(dtype), dtypes)

    @classmethod
    def find(cls, source: object, config: Any) -> "Record | None":
        """In an adapter's `PeftConfig`."""
        if (fields := (config.auto_mapping or {}).get(KEY)) is None:
            return None
        if (version := fields.get("format_version")) != VERSION:
            raise ValueError(f"{source} has format version {version}, and this release reads 2. Upgrade fastpref.")
        return cls(**fields)

    def differences(self, decoder: nn.Module) -> list[str]:
        """What the adapter's base had, and `decoder` has not."""
        return Identity(**self.base).differences(identity_of(decoder)) if self.base else []

    def cast(self, decoder: nn.Module) -> None:
        for name, tensor in _tensors(decoder).items():
            if _is_plain(tensor) and (name in self.dtypes or isinstance(tensor, nn.Parameter)):  # releases add buffers
                tensor.data = tensor.to(getattr(torch, self.dtypes.get(name, self.dtype)))


def _loading_dtype(own: State, stored: nn.Module, held: Collection[str], *, sharded: bool) -> torch.dtype:
    """A dtype in which `stored` is loaded as these tensors. PEFT saves on one rank, so no other is asked."""
    wanted = stored.state_dict().keys() - set(held)
    theirs, changed = {name: x for name, x in _tensors(stored).items() if name in wanted}, []
    for dtype in dict.fromkeys([main_dtype(own) or torch.float32, torch.bfloat16, torch.float16, torch.float32]):
        misfits = (name for name, x in theirs.items() if not (_gives(x, dtype, own[name]) if name in own else sharded))
        changed.append(next(misfits, None))
        if changed[-1] is None:
            return dtype
    raise ChangedError(changed[0])


def _gives(stored: Any, dtype: torch.dtype, own: Any) -> bool:
    """Whether `stored`, loaded in `dtype`, becomes `own`. Of a shard, the first rank has the beginning."""
    shard = own.to_local() if is_distributed(own) else getattr(own, "ds_tensor", None)
    if shard is None and getattr(own, "_fsdp_flattened", False):
        shard = own
    if own.is_meta or (shard is not None and (dist.get_rank() > 0 or _is_quantized(own))):
        return True
    if _is_quantized(own):
        if not _is_quantized(stored):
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


def _tensors(decoder: nn.Module) -> State:
    found = [*decoder.named_parameters(remove_duplicate=False), *decoder.named_buffers(remove_duplicate=False)]
    return {plain_name(name): tensor for name, tensor in found}


def _quantization(decoder: Any) -> dict[str, Any] | None:
    config = getattr(decoder.config, "quantization_config", None)
    return config if config is None or isinstance(config, dict) else dict(config.to_dict())


def _is_quantized(tensor: Tensor) -> bool:
    return type(tensor).__module__.startswith("bitsandbytes")


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not _is_quantized(tensor)


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
