"""What `Trainer`, Accelerate and PEFT expect of a Transformers model, for a module that only holds one."""

from typing import Any, TypedDict, Unpack

from torch import nn

from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._reward import adapters
from fastpref.hf._reward.adapters import SETTINGS, AdapterSettings
from fastpref.hf._reward.decoder import decoder_of

# Looked up on the backbone, so that `hasattr` answers for the installed version of Transformers.
_DELEGATED = {
    "config",
    "device",
    "dtype",
    "get_input_embeddings",
    "resize_token_embeddings",
    "enable_input_require_grads",
    "activation_checkpointing_enable",
    "activation_checkpointing_disable",
    "gradient_checkpointing_disable",
    "is_activation_checkpointing",
    "is_gradient_checkpointing",
    "_no_split_modules",
}


class _CheckpointedLayers(TypedDict, total=False):
    every_n_layers: int
    offload: bool


class HostedModule(nn.Module):
    """The base of `RewardModel`."""

    backbone: Any
    reward_head: Any
    name_or_path: str | None  # where the weights under an adapter are stored; PEFT writes it into the adapter
    base_model_prefix = "backbone"
    accepts_loss_kwargs = False  # so that `Trainer` divides the loss by its accumulation steps
    _keys_to_ignore_on_save = None

    def gradient_checkpointing_enable(
        self, gradient_checkpointing_kwargs: dict[str, Any] | None = None, **layers: Unpack[_CheckpointedLayers]
    ) -> None:
        """Recompute each layer's activations in backward instead of keeping them.

        Args:
            gradient_checkpointing_kwargs: for `torch.utils.checkpoint.checkpoint`. The default is not to be reentrant.
            layers: `every_n_layers` and `offload`, where the installed Transformers has them.
        """
        options = gradient_checkpointing_kwargs or {"use_reentrant": False}
        enable = getattr(self.backbone, "activation_checkpointing_enable", self.backbone.gradient_checkpointing_enable)
        enable(options, **layers)
        if options.get("use_reentrant", True):  # after frozen embeddings, such layers would get no gradient
            self.backbone.enable_input_require_grads()

    def get_output_embeddings(self) -> None:
        """There is no language-model head."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backbone, name) if name in _DELEGATED else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "peft_config":  # PEFT sets this on the model that it wraps, once its layers are in place
            adapters.train_head_with_adapter(self, value)
        if name in ("peft_config", "backbone") and adapters.has_adapters(self.backbone):
            keep_settings(self, AdapterSettings.find(self, decoder_of(self.backbone)))

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "peft_config":  # and deletes it when it has merged them
            forget_adapters(self)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any, **options: Any) -> None:
        """The settings describe this model's own adapters, so a state dict neither needs nor changes them."""
        state_dict.pop(prefix + SETTINGS, None)
        if SETTINGS in self._buffers:
            state_dict[prefix + SETTINGS] = self._buffers[SETTINGS]
        super()._load_from_state_dict(state_dict, prefix, *others, **options)


def take_place_of(reward: HostedModule, model: nn.Module) -> None:
    """Keep what is noted on the outer parts of `model`, of which only the decoder stays."""
    core = ModelHandle.of(model).core
    vars(reward).update(adapters.quantization_flags(reward.backbone))
    if hasattr(core, "hf_device_map"):
        reward.hf_device_map = core.hf_device_map
    reward.name_or_path = getattr(model, "name_or_path", core.name_or_path) or None
    inner = next((module for module in model.modules() if isinstance(module, HostedModule)), None)
    settings = adapter_settings(inner) if inner else AdapterSettings.find(model, decoder_of(reward.backbone))
    keep_settings(reward, settings)


def adapter_settings(reward: HostedModule) -> AdapterSettings | None:
    """Those on the model itself if PEFT has put any there, or else the ones that were kept."""
    found = AdapterSettings.find(reward, decoder_of(reward.backbone))
    if found is None and adapters.has_adapters(reward.backbone) and hasattr(reward, SETTINGS):
        return AdapterSettings.decode(getattr(reward, SETTINGS))
    return found


def keep_settings(reward: HostedModule, settings: AdapterSettings | None) -> None:
    if settings is not None:
        reward.register_buffer(SETTINGS, settings.encode().to(ModelHandle.of(reward.backbone).device))


def forget_adapters(reward: HostedModule) -> None:
    reward._buffers.pop(SETTINGS, None)
    reward.name_or_path = None  # the weights are no longer the stored ones
