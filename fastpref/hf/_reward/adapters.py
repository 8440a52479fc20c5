"""PEFT adapters in a reward model. PEFT is imported only once there is one.

An adapter's configuration names modules relative to the model that PEFT wrapped: a language model, a classifier, a
`RewardModel` or the decoder itself. A reward model keeps only the decoder, so it notes the decoder's path in that
model, and `_host` puts it there again to save or load the adapter.
"""

import dataclasses
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastpref.hf._identity import peft_layers
from fastpref.hf._reward.decoders import HEAD_NAMES, State, head_names, refuse_tensors, table_name, weight_of

SETTINGS = "peft_settings"  # the reward model's buffer that holds `AdapterSettings`
_PREFIX = "base_model.model."
_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


class AdapterSettings(NamedTuple):
    """Kept in a buffer as JSON, because `Trainer` and Accelerate save only tensors, and those omit LoRA's scale."""

    path: str
    configs: dict[str, dict[str, Any]]

    @classmethod
    def find(cls, model: nn.Module, decoder: nn.Module) -> "AdapterSettings | None":
        """From the innermost part of `model` that PEFT has wrapped."""
        owners = [module for module in model.modules() if "peft_config" in vars(module)]
        if not owners or not peft_layers(decoder):
            return None
        configs: Any = owners[-1].peft_config
        for config in configs.values():
            _check_self_contained(config)
        path = next(name for name, module in owners[-1].named_modules() if module is decoder)
        return cls(path, {name: config.to_dict() for name, config in configs.items()})

    @classmethod
    def decode(cls, tensor: Tensor | None) -> "AdapterSettings | None":
        return None if tensor is None else cls(**json.loads(bytes(tensor.tolist())))

    def encode(self) -> Tensor:
        return torch.tensor(list(json.dumps(self._asdict(), default=sorted).encode()), dtype=torch.uint8)

    def only(self) -> tuple[str, Any]:
        """The adapter's name, and its `PeftConfig`."""
        import peft

        if len(self.configs) != 1:
            raise ValueError(f"A checkpoint holds one adapter, not {list(self.configs)}. Merge or delete the others.")
        ((name, fields),) = self.configs.items()
        return name, peft.PeftConfig.from_peft_type(**fields)


def refuse_offloaded(module: nn.Module) -> None:
    """The weights of such a layer are placeholders, and whatever is written to them is lost in silence."""
    adapted = (layer for layer in module.modules() if layer._modules.keys() & {"base_layer", "original_module"})
    parts = (part for layer in adapted for part in layer.modules())
    if any(getattr(getattr(part, "_hf_hook", None), "offload", False) for part in parts):
        raise ValueError("An adapter cannot be loaded or merged into offloaded layers. Load the model on one device.")


def train_head_with_adapter(model: Any, configs: dict[str, Any]) -> None:
    """Called when PEFT has wrapped a reward model. It would leave the head frozen, and out of the adapter's file."""
    from peft.utils import ModulesToSaveWrapper

    for name, config in configs.items():
        if config.task_type not in (None, "SEQ_CLS", "FEATURE_EXTRACTION"):
            raise ValueError(f"A reward model takes task_type='SEQ_CLS' or none, got {config.task_type}.")
        is_stored = config.inference_mode or config.auto_mapping  # its file decides whether it has a head
        if is_stored or isinstance(model.reward_head, ModulesToSaveWrapper):
            continue
        head = model.reward_head
        model.reward_head = ModulesToSaveWrapper(getattr(head, "base_layer", head), name)
        model.reward_head.set_adapter(name)
        config.modules_to_save = [*(getattr(config, "modules_to_save", None) or ()), "reward_head"]


def merge(module: nn.Module) -> None:
    """Fold each adapter into its layer, and put that layer in its wrapper's place."""
    child: Any
    for name, child in module.named_children():
        if hasattr(child, "unload_and_optionally_merge_module"):
            child = child.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        elif hasattr(child, "base_layer"):
            child.merge()
            child = child.get_base_layer()
        setattr(module, name, child)
        merge(child)


def detach_adapter(settings: AdapterSettings, decoder: Any, head: Tensor) -> tuple[Any, State]:
    """PEFT's configuration and tensors, as a classifier's adapter unless it was made on a `RewardModel`."""
    import peft

    name, config = settings.only()
    head_name, task = ("reward_head", None) if settings.path == "backbone" else ("score", "SEQ_CLS")
    kept = [*_without_head(getattr(config, "modules_to_save", None)), head_name]
    config = dataclasses.replace(config, task_type=task, inference_mode=True)
    config.modules_to_save = kept
    host = _host(decoder, f"{_PREFIX}{settings.path}".rstrip("."))
    host.peft_config = {name: config}
    return config, peft.get_peft_model_state_dict(host, adapter_name=name) | {f"{_PREFIX}{head_name}.weight": head}


def attach_adapter(source: object, config: Any, decoder: Any, head: Tensor, tensors: State) -> tuple[Tensor, Any]:
    """Put the `tensors` of an adapter's file on `decoder`. Returns the head, which they may adapt, and the settings."""
    import peft

    table, size = table_name(decoder), decoder.get_input_embeddings().num_embeddings
    for name, tensor in tensors.items():
        if f".{without_wrappers(name)}".endswith(f".{table}") and len(tensor) != size:
            decoder.resize_token_embeddings(len(tensor), mean_resizing=False)  # tokens were added for training
    host = _host(decoder, path := _decoder_path(decoder, tensors))
    if adapted_head := next((name.partition(".")[0] for name in head_names(tensors)), None):
        host.add_module(adapted_head, layer := nn.Linear(head.shape[1], 1, bias=False, device="meta"))
        layer.weight = nn.Parameter(head)
    wrapped = _inject(host, config, "default", widen=any(x.dtype == torch.float32 for x in tensors.values()))
    try:
        report = peft.set_peft_model_state_dict(wrapped, {_PREFIX + name: x for name, x in tensors.items()})
    except (KeyError, RuntimeError) as error:
        raise ValueError(f"The adapter in {source} does not fit its base model: {error}") from error
    missing = [name for name in report.missing_keys if "default" in name.split(".")]
    refuse_tensors(source, missing=missing, unexpected=report.unexpected_keys)
    settings = AdapterSettings(path, {"default": wrapped.peft_config["default"].to_dict()})
    return weight_of(getattr(host, adapted_head)) if adapted_head else head, settings


def attach_state(source: object, settings: AdapterSettings, decoder: Any, state: State) -> None:
    """Put the adapter of a whole state dict on the `decoder` that was built from its `base_tensors`."""
    name, config = settings.only()
    _inject(_host(decoder, settings.path), config, name, widen=True)
    report = decoder.load_state_dict(state, strict=False)
    refuse_tensors(source, missing=report.missing_keys, unexpected=report.unexpected_keys)


def base_tensors(state: State, adapters: Collection[str]) -> State:
    """A whole state dict as it would be without these adapters."""
    return {without_wrappers(name): x for name, x in state.items() if set(adapters).isdisjoint(name.split("."))}


def without_wrappers(name: str) -> str:
    return _WRAPPED.sub("", name)


def _inject(host: nn.Module, config: Any, name: str, *, widen: bool) -> Any:
    """A trainable adapter, in float32 if `widen`. The head stays a plain layer."""
    import peft

    _check_self_contained(config)
    config.inference_mode, config.task_type = False, None
    config.modules_to_save = _without_head(getattr(config, "modules_to_save", None)) or None
    wrapped = peft.PeftModel(host, config, name, autocast_adapter_dtype=widen)
    refuse_offloaded(host)
    return wrapped


def _host(decoder: Any, path: str) -> Any:
    host = decoder
    for name in reversed(path.split(".") if path else []):
        host = nn.ModuleDict({name: host})
        vars(host).update(quantization_flags(decoder), config=decoder.config, base_model_prefix=name)
        vars(host).update(get_input_embeddings=decoder.get_input_embeddings, get_output_embeddings=lambda: None)
    return host


def quantization_flags(decoder: nn.Module) -> dict[str, bool]:
    """What PEFT reads to choose its bitsandbytes layers. Transformers sets these on the outermost model only."""
    layers = {type(module).__name__ for module in decoder.modules()}
    flags = {"is_loaded_in_4bit": "Linear4bit", "is_loaded_in_8bit": "Linear8bitLt"}
    return {flag: True for flag, layer in flags.items() if layer in layers}


def _decoder_path(decoder: nn.Module, names: Collection[str]) -> str:
    """What comes before the decoder's own modules in the names of an adapter's tensors."""
    children = dict(decoder.named_children())
    for parts in (name.split(".") for name in names):
        for depth, part in enumerate(parts):
            if part in children:
                return ".".join(parts[:depth])
    return ""


def _without_head(names: Collection[str] | None) -> list[str]:
    return [name for name in names or () if name not in HEAD_NAMES]


def _check_self_contained(config: Any) -> None:
    """These methods act through `PeftModel.forward`, which a reward model does not call."""
    if config.is_prompt_learning:
        raise ValueError("A reward model would lose PEFT's virtual tokens. Use LoRA, or the plain model.")
    if getattr(config, "alora_invocation_tokens", None) or config.peft_type in ("XLORA", "POLY"):
        raise ValueError("A reward model cannot switch aLoRA, X-LoRA or Poly adapters on and off. Use plain LoRA.")
