"""What a model computes, as three short strings that can be stored beside its results and compared later.

A name does not identify a model: a folder can be trained on, and a repository updated. Nor do its bytes, since one
checkpoint is loaded in several dtypes, sharded, and named and laid out differently by each release of Transformers.
"""

import dataclasses
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastpref._common.dtensor import is_distributed
from fastpref.hf._compat import PreTrainedConfig

_CHUNK = 2**20  # elements that are cast at a time on a CPU, where they then stay in its cache
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DERIVED = ("inv_freq", "masked_bias", "position_ids")  # buffers that only some releases save
_IDLE = re.compile(  # settings that change no output in evaluation mode, or that the weights show anyway
    r"^_|_token_(id|index)|dropout|pdrop|layerdrop|^init|_loss_coef|output_router|use_cache|checkpointing|version|dtype"
    r"|^(vocab|hidden|intermediate)_size|^num_hidden_layers|^head_dim|^tie_|^quantization|^auto_map|^pretraining_tp"
    r"|^summary_|name_or_path|^(revision|inference_mode|task_type|modules_to_save|target_modules|exclude_modules)$"
)


class Identity(NamedTuple):
    """Scored rows and reward adapters store it, so what it means cannot change without their format versions."""

    weights: str  # a digest of them as bfloat16, one as float16, and one as they are unless some have 16 bits
    config: str  # "key=value" for each setting of the text model
    adapter: str  # the same for a PEFT adapter's settings that are not its defaults

    def differences(self, present: "Identity") -> list[str]:
        """What this had and `present` has not, such as "other weights". A cast makes no difference."""
        old, new = self.weights.split(), present.weights.split()
        same = old[2] == new[2] if len(old) == len(new) == 3 else old[0] == new[0] or old[1] == new[1]
        found = [] if same else ["other weights"]
        was, now = _parsed(self.config), _parsed(present.config)
        keys = was.keys() & now.keys()  # releases add and remove settings
        if self.adapter and present.adapter:
            was, now = was | _parsed(self.adapter), now | _parsed(present.adapter)
            keys |= _parsed(f"{self.adapter} {present.adapter}").keys()
        elif self.adapter or present.adapter:
            found.append("an adapter" if self.adapter else "no adapter")
        values = ((key, was.get(key, "default"), now.get(key, "default")) for key in sorted(keys))
        return found + [f"{key}={before} in place of {after}" for key, before, after in values if before != after]


def identity_of(model: nn.Module, adapter: str | None = None) -> Identity:
    """Of `model` with the PEFT adapter of that name, or without its adapters. If it is sharded, every rank must ask.

    Every weight is read where it lies, and only the sums of its rows come to the host. An untrained LoRA is no adapter.
    """
    dtypes = [torch.bfloat16, torch.float16, torch.float32]
    found: dict[bool, set[tuple[torch.dtype, str]]] = {False: set(), True: set()}  # sets, so tied weights count once
    sums, adapts = Counter[tuple[torch.dtype, str]](), False
    for path, module, tensor in _tensors(model, adapter):
        is_added = adapter in path and "modules_to_save" not in path
        adapts = adapts or (is_added and "lora_A" not in path and ("lora_B" not in path or bool(tensor.any())))
        layer = next(filter(str.isdecimal, path), "")  # the rest of a name changes between releases
        if type(module).__name__ == "Linear4bit" and path[-1] == "weight":  # a CPU reorders its codes
            codes = tensor.flatten().view(torch.uint8)
            total = int((codes % 16 + codes // 16).sum())
            found[False] |= {(dtype, f"{layer} {total}") for dtype in dtypes}
            continue
        dtypes = dtypes[:2] if tensor.dtype in dtypes[:2] else dtypes
        for dtype in dtypes:
            if "experts" in path and not is_added:  # Transformers 5 joins a layer's experts, and transposes some
                sums[dtype, layer] += int(sum(x.view(_INTEGERS[x.itemsize]).sum() for x in _rows(tensor, dtype)))
            else:
                found[is_added].add((dtype, f"{layer} {_digest(_row_sums(tensor, dtype))}"))
    parts = found[False] | {(dtype, f"{layer} {total}") for (dtype, layer), total in sums.items()}
    parts |= found[True] if adapts else set()
    weights = (_digest(repr(sorted(text for own, text in parts if own == dtype)).encode()) for dtype in dtypes)
    config = next(found for module in model.modules() if (found := _config_of(module)) is not None)
    return Identity(
        " ".join(weights),
        _written(_model_settings(config.get_text_config())),
        _written(_adapter_settings(_adapters(model)[adapter])) if adapts and adapter else "",
    )


def active_adapter(model: nn.Module) -> str | None:
    found = (getattr(layer, "active_adapters", ()) for layer in peft_layers(model))
    return next((name for names in found for name in names), None)


def parameters_sha256(model: nn.Module, dtype: torch.dtype) -> str:
    """What scored rows of format 1 know of their model: the bytes of its parameters, here without any adapter's."""
    digest = hashlib.sha256()
    for _, _, tensor in _tensors(model, None, buffers=False):
        digest.update(tensor.to("cpu", dtype).flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _tensors(
    model: nn.Module, adapter: str | None, *, buffers: bool = True
) -> Iterator[tuple[list[str], nn.Module, Tensor]]:
    """Each tensor that the model computes with, whole, after the parts of its name and its module."""
    others, seen = _adapters(model).keys() - {adapter}, set[int]()
    replaced = tuple(
        f"{name}.original_module."
        for name, module in model.named_modules()
        if adapter in (module._modules.get("modules_to_save") or ())
    )
    with ExitStack() as stack:
        if any(hasattr(module, "_fsdp_wrapped_module") for module in model.modules()):
            from torch.distributed.fsdp import FullyShardedDataParallel

            stack.enter_context(FullyShardedDataParallel.summon_full_params(model, writeback=False))
        for prefix, module in model.named_modules():
            unsaved = module._non_persistent_buffers_set
            own = [*module.named_parameters(recurse=False), *(module.named_buffers(recurse=False) if buffers else ())]
            for name, tensor in own:
                path = f"{prefix}.{name}"
                is_unused = path.startswith(replaced) or not others.isdisjoint(path.split(".")) or name in unsaved
                if not (is_unused or id(tensor) in seen or tensor.dtype == torch.bool or name.endswith(_DERIVED)):
                    seen.add(id(tensor))
                    yield path.split("."), module, whole_tensor(module, name, tensor)


def whole_tensor(module: Any, name: str, tensor: Any) -> Any:
    """The values of `module`'s tensor of this name, even if it is sharded or offloaded."""
    if hasattr(tensor, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([tensor]):
            return tensor.data.clone()
    if is_distributed(tensor) and not tensor.is_meta:
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    if tensor.is_meta:  # offloaded by Accelerate, or on a rank that has yet to receive its weights
        stored = getattr(getattr(module, "_hf_hook", None), "weights_map", None)
        return torch.zeros(1, dtype=tensor.dtype) if stored is None else stored[name]
    return tensor.data


def _rows(tensor: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    rows = tensor.reshape(len(tensor) if tensor.ndim > 1 else 1, -1) if tensor.numel() else tensor.new_zeros(1, 1)
    for chunk in rows.split(max(_CHUNK * (1 if tensor.is_cpu else 64) // rows.shape[1], 1)):
        yield (chunk.to(dtype) if chunk.is_floating_point() else chunk).contiguous()


def _row_sums(tensor: Tensor, dtype: torch.dtype) -> bytes:
    """Of the bits, read as integers that wrap around: exact, and so the same on every device."""
    sums = []
    for rows in _rows(tensor, dtype):
        bits = rows.view(torch.uint8)
        if bits.shape[1] % 8 or bits.storage_offset() % 8:
            bits = nn.functional.pad(bits, (0, -bits.shape[1] % 8)).clone()
        sums.append(bits.view(torch.int64).sum(1))
    return torch.cat(sums).cpu().numpy().tobytes()


def _config_of(module: nn.Module) -> Any:
    config = vars(module).get("config")
    return config if isinstance(config, PreTrainedConfig) else None


def _adapters(model: nn.Module) -> dict[str, Any]:
    """Each adapter's configuration. Layers that were taken out of PEFT's wrapper know only the names."""
    named = dict.fromkeys(name for layer in peft_layers(model) for name in getattr(layer, "active_adapters", ()))
    return named | {
        name: own for module in model.modules() for name, own in vars(module).get("peft_config", {}).items()
    }


def peft_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__module__.startswith("peft.")]


def _model_settings(config: Any) -> dict[str, Any]:
    """With RoPE's in one form: Transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    common = PreTrainedConfig().to_dict().keys() - {"model_type", "is_decoder"}
    settings = {key: value for key, value in config.to_dict().items() if key not in common}
    rope = settings.pop("rope_parameters", None) or settings.pop("rope_scaling", None) or {}
    for key, value in rope.items():
        settings |= {f"{key}.{name}": x for name, x in value.items()} if isinstance(value, Mapping) else {key: value}
    if "rope_theta" in settings:
        settings["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    return settings


def _adapter_settings(config: Any) -> dict[str, Any]:
    if config is None:
        return {}
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    given = {key: value for key, value in config.to_dict().items() if value not in (defaults.get(key), {}, None)}
    return given | {"peft_type": config.peft_type.value}


def _written(settings: Mapping[str, Any]) -> str:
    def short(value: object) -> str:
        plain = json.dumps(value, sort_keys=True, default=lambda x: sorted(x) if isinstance(x, set) else str(x))
        text = re.sub(r"\.0\b", "", plain).strip('"')  # 10000.0 is 10000
        return text if len(text) <= 24 and " " not in text else _digest(text.encode())[:8]

    kept = (key for key in sorted(settings) if re.fullmatch(r"[\w.]+", key) and not _IDLE.search(key))
    return " ".join(f"{key}={short(settings[key])}" for key in kept)


def _parsed(text: str) -> dict[str, str]:
    return dict(item.split("=", 1) for item in text.split())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
