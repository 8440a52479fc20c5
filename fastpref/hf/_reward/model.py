"""A reward model: any Transformers decoder with a bias-free scalar head."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict, Unpack

import torch
import transformers
from torch import Tensor, nn

from fastpref._losses.margin import scalar_head
from fastpref.hf._compat import PADDING_REMEDIES
from fastpref.hf._identity import peft_layers
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._reward import adapters, checkpoints, stored_adapters
from fastpref.hf._reward.adapters import SETTINGS, AdapterSettings
from fastpref.hf._reward.decoders import decoder_of, misfit, random_head, refuse_tensors, trained_head, weight_of
from fastpref.hf._scoring.batch import PackedBatch, Prompts, as_pairs
from fastpref.hf._scoring.heads import backbone_states
from fastpref.hf._tree.known import check_padding
from fastpref.hf._tree.tree import Tokens

# What trainers expect of a Transformers model. Looked up on the backbone, so `hasattr` answers for its release.
_DELEGATED = {"config", "device", "dtype", "get_input_embeddings", "resize_token_embeddings", "_no_split_modules"}
_DELEGATED |= {"enable_input_require_grads", "gradient_checkpointing_disable", "is_gradient_checkpointing"}
_DELEGATED |= {"activation_checkpointing_enable", "activation_checkpointing_disable", "is_activation_checkpointing"}


class _CheckpointedLayers(TypedDict, total=False):
    every_n_layers: int
    offload: bool


class _PeftKeywords(TypedDict, total=False):
    """What PEFT's wrapper for `task_type="SEQ_CLS"` always passes."""

    inputs_embeds: None
    labels: None
    output_attentions: None
    output_hidden_states: None
    return_dict: bool | None


class RewardModel(nn.Module):
    """The reward of a sequence is a linear function of its last token's final hidden state.

    It trains under `Trainer` and Accelerate. For LoRA, wrap it with `peft.get_peft_model`: the head is then trained in
    full and saved with the adapter.

    Args:
        backbone: a Transformers decoder, which is shared and not copied. A language-model head is dropped, and a new
            `reward_head` takes its place. A classifier's `score` head is kept, and so are PEFT's layers.

    Example:
        >>> from fastpref._tools.tiny import random_llama
        >>> model = RewardModel(random_llama())
        >>> model(torch.tensor([[5, 6, 7], [8, 9, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])).shape
        torch.Size([2])
    """

    class _Head(nn.Linear):
        """A bias-free layer with one output, computed in float32 or wider whatever the dtype of its weight."""

        __module__ = "fastpref.hf"  # so that a pickle names no private module

        def __init__(self, weight: nn.Parameter) -> None:
            super().__init__(weight.shape[1], 1, bias=False, device="meta")
            self.weight = weight

        def forward(self, states: Tensor) -> Tensor:
            return scalar_head(states, self.weight[0])[..., None]

    backbone: Any
    reward_head: Any
    name_or_path: str | None = None  # where the weights under an adapter are stored
    base_model_prefix = "backbone"
    accepts_loss_kwargs = False  # so that `Trainer` divides the loss by its accumulation steps
    _keys_to_ignore_on_save = None
    _opened_from: str | PathLike[str] | None = None

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        handle = ModelHandle.of(backbone)
        if handle.learns_prompt:
            raise ValueError("A reward model would lose PEFT's virtual tokens. Use LoRA, or the plain model.")
        self.backbone = decoder_of(backbone)
        weight = trained_head(backbone, handle.core)
        self.reward_head = self._Head(random_head(ModelHandle.of(self.backbone)) if weight is None else weight)
        # Of `backbone` only the decoder stays, so keep what is noted on its outer parts.
        vars(self).update(adapters.quantization_flags(self.backbone))
        if hasattr(handle.core, "hf_device_map"):
            self.hf_device_map = handle.core.hf_device_map
        self.name_or_path = getattr(backbone, "name_or_path", handle.core.name_or_path) or None
        inner = next((module for module in backbone.modules() if isinstance(module, RewardModel)), None)
        self._keep(inner._adapter_settings() if inner else AdapterSettings.find(backbone, self.backbone))
        self.train(backbone.training)

    def forward(
        self,
        input_ids: Tensor | PackedBatch,
        attention_mask: Tensor | None = None,
        *,
        pack: bool = False,
        **unused: Unpack[_PeftKeywords],
    ) -> Tensor:
        """`[B]` rewards in float32.

        Args:
            input_ids: `[B, T]`, or a `PackedBatch`, which gives a reward for each of its completions.
            attention_mask: `[B, T]`, and 0 on padding, which may be anywhere.
            pack: feed no padding, and the tokens that rows start with in common only once. The rewards are the same.
            unused: keywords that PEFT passes. Any value but None is an error, except for `return_dict`.
        """
        for name, value in unused.items():
            if name != "return_dict" and (value is not None or name not in _PeftKeywords.__annotations__):
                raise TypeError(f"A reward model takes input_ids, attention_mask and pack, but got {name}.")
        if isinstance(input_ids, PackedBatch):
            if attention_mask is not None:
                raise ValueError("A PackedBatch has no padding. Leave attention_mask out.")
            return self._rewards(backbone_states(ModelHandle.of(self.backbone), input_ids))
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if input_ids.ndim != 2 or mask.shape != input_ids.shape:
            raise ValueError(
                f"input_ids and attention_mask must both be [B, T], got {list(input_ids.shape)} and {list(mask.shape)}."
            )
        if self.config.model_type == "cpmant" and not mask.all():
            raise ValueError(f"{type(self.backbone).__name__} ignores attention_mask. Score its rows without padding.")
        handle = ModelHandle.of(self.backbone)._replace(headless=True)
        if self.config.model_type in PADDING_REMEDIES:  # with or without padding, so that all ranks do the same
            check_padding(handle)
        return self._rewards(backbone_states(handle, input_ids, mask, pack=pack))

    def pair_rewards(
        self, prompts: Prompts, chosen: Sequence[Tokens] | None = None, rejected: Sequence[Tokens] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The chosen and the rejected rewards, `[B]` each, with no padding and each prompt fed once.

        The arguments are those of `pair_logprobs`. Under DDP or FSDP, call the wrapped model with a batch from
        `pack_pairs` instead: its rewards alternate.

        Example:
            >>> from fastpref._tools.tiny import random_llama
            >>> chosen, rejected = RewardModel(random_llama()).pair_rewards([[5, 6]], [[7, 1]], [[8, 9, 1]])
            >>> chosen.shape
            torch.Size([1])
        """
        rewards = self(as_pairs(prompts, chosen, rejected))
        return rewards[0::2], rewards[1::2]

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Write `model.safetensors`, which holds the configuration too. An earlier one stays whole until this is.

        A model with a PEFT adapter writes only that adapter and the head, in PEFT's format. That is an error if
        the weights under it are no longer the stored ones, and so is a `folder` that holds a Transformers model.
        """
        decoder, head = decoder_of(self.backbone), weight_of(self.reward_head)
        if settings := self._adapter_settings():
            stored_adapters.save_adapter(settings, decoder, head, self.name_or_path, folder)
        else:
            checkpoints.save_whole(decoder, head, folder)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | PathLike[str],
        *,
        config: Any = None,
        base: str | PathLike[str] | nn.Module | None = None,
        dtype: torch.dtype | None = None,
    ) -> "RewardModel":
        """Load a reward model, in evaluation mode. A missing, misshapen or unexpected tensor is an error.

        Args:
            name_or_folder: what `save_pretrained`, `Trainer`, Accelerate, PEFT or TRL's `RewardTrainer` saved, or a
                Transformers sequence classifier with one label. An adapter stays apart from its base, and trainable.
            config: the name, folder or configuration of the model that it was trained from. It is needed when the
                checkpoint holds only tensors, as those of `Trainer` and Accelerate do.
            base: the model under an adapter, in place of the one that the adapter names: a name, a folder, or a model
                that you have loaded, which the adapter is put into. A model with other weights is an error.
            dtype: by default each tensor keeps the dtype that it was saved in.

        Example:
            >>> import tempfile
            >>> from fastpref._tools.tiny import random_llama
            >>> model, ids = RewardModel(random_llama()), torch.tensor([[5, 6, 7]])
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     model.save_pretrained(folder)
            ...     torch.equal(RewardModel.from_pretrained(folder)(ids), model(ids))
            True
        """
        decoder, weight, name, adapter = stored_adapters.load(name_or_folder, config, base, dtype)
        model = cls(decoder)
        assert weight is not None
        if weight.shape != (new := model.reward_head.weight).shape:
            refuse_tensors(name_or_folder, misshapen=[misfit(checkpoints.HEAD, weight, new)])
        model.reward_head.weight = nn.Parameter(weight.detach().to(new.device, dtype))
        model.name_or_path, model._opened_from = name, name_or_folder
        model._keep(adapter)
        return model.eval()

    def merge_and_unload(self) -> "RewardModel":
        """Fold the PEFT adapters into the weights, in place, and return this model. Without any, nothing changes."""
        if peft_layers(self):
            adapters.refuse_offloaded(self)
            self.backbone = decoder_of(self.backbone)
            adapters.merge(self)
            for module in self.modules():
                vars(module).pop("peft_config", None)
            self._forget_adapters()
        return self

    def export(self, folder: str | PathLike[str], *, tokenizer: Any = None, pad_token_id: int | None = None) -> None:
        """Save as a Transformers sequence classifier, with its tokenizer. Merge any adapter first.

        Args:
            folder: new or empty.
            tokenizer: the one that it was trained with. The default is the one stored with the model, if any is.
            pad_token_id: that class pools at the last token which is not this one, so it must end no sequence. The
                default is the model's or the tokenizer's if that is so, or else a new token.
        """
        tokenizer = stored_tokenizer(self) if tokenizer is None else tokenizer
        decoder, head = decoder_of(self.backbone), weight_of(self.reward_head)
        checkpoints.export_classifier(decoder, head, folder, tokenizer, pad_token_id)

    def gradient_checkpointing_enable(
        self, gradient_checkpointing_kwargs: dict[str, Any] | None = None, **layers: Unpack[_CheckpointedLayers]
    ) -> None:
        """Recompute each layer's activations in backward instead of keeping them.

        The arguments are Transformers' own. The default is not to be reentrant.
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
            for key, config in value.items():
                value[key] = config = copy.copy(config)
                config.save_pretrained = partial(self._finish_adapter, config)  # the last step of PEFT's own save
            adapters.train_head_with_adapter(self, value)
        if name in ("peft_config", "backbone") and peft_layers(self.backbone):
            self._keep(AdapterSettings.find(self, decoder_of(self.backbone)))

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "peft_config":  # and deletes it when it has merged them
            self._forget_adapters()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any, **options: Any) -> None:
        """The settings describe this model's own adapters, so a state dict neither needs nor changes them."""
        state_dict.pop(prefix + SETTINGS, None)
        if SETTINGS in self._buffers:
            state_dict[prefix + SETTINGS] = self._buffers[SETTINGS]
        super()._load_from_state_dict(state_dict, prefix, *others, **options)

    def _finish_adapter(self, config: Any, folder: str, auto_mapping_dict: dict[str, str] | None = None) -> None:
        settings, decoder = self._adapter_settings(), decoder_of(self.backbone)
        assert settings is not None
        stored_adapters.write_config(settings, config, decoder, self.name_or_path, folder, auto_mapping_dict)

    def _adapter_settings(self) -> AdapterSettings | None:
        """Those on the model itself if PEFT has put any there, or else the ones that were kept."""
        kept = self._buffers.get(SETTINGS) if peft_layers(self.backbone) else None
        return AdapterSettings.find(self, decoder_of(self.backbone)) or AdapterSettings.decode(kept)

    def _keep(self, settings: AdapterSettings | None) -> None:
        if settings is not None:
            self.register_buffer(SETTINGS, settings.encode().to(ModelHandle.of(self.backbone).device))

    def _forget_adapters(self) -> None:
        self._buffers.pop(SETTINGS, None)
        self.name_or_path = None  # the weights are no longer the stored ones

    def _rewards(self, states: Tensor) -> Tensor:
        states = states.to(self.reward_head.weight.device)
        if type(self.reward_head) is nn.Linear:  # the user's own, or in a pickle of the first release
            return scalar_head(states, self.reward_head.weight)
        rewards: Tensor = self.reward_head(states)[:, 0]
        return rewards


def as_reward_model(module: nn.Module) -> nn.Module | None:
    """What gives the rewards of a `RewardModel`, if `module` is one or is a classifier that was loaded from one."""
    if any(isinstance(part, RewardModel) for part in module.modules()):
        return module
    core: Any = next((part for part in module.modules() if isinstance(part, transformers.PreTrainedModel)), None)
    if core is None:
        return None
    name = core.config.name_or_path
    for config in getattr(core, "peft_config", {}).values():
        record = stored_adapters.Record.find(name, config)
        is_lost = "reward_head" in (getattr(config, "modules_to_save", None) or ())  # that class calls it `score`
        if is_lost or (record and (record.quantization or record.differences(decoder_of(core)))):
            raise ValueError(
                f"Loaded as a classifier, this adapter of {name} does not give the rewards that it was trained to. "
                "Pass fastpref.trl.ModelReward(hf.RewardModel.from_pretrained(folder), tokenizer) in its place."
            )
        if record:
            return RewardModel(core)
    if getattr(core.config, checkpoints.EXPORTED, False):
        return RewardModel(core)
    if Path(name, checkpoints.WEIGHTS).is_file() and checkpoints.is_ours(*checkpoints.read_tensors(name)):
        return RewardModel.from_pretrained(name).to(core.device)  # the classifier found none of its names
    return None


def stored_tokenizer(model: nn.Module) -> Any:
    """The tokenizer in the folder that `model` was opened from, or else with its base. There may be none."""
    own = next(part for part in model.modules() if isinstance(part, RewardModel))
    for source in filter(None, (own._opened_from, own.config.name_or_path)):
        with suppress(OSError):  # the base has moved
            if any(checkpoints.find(source, name) for name in ("tokenizer_config.json", "tokenizer.json")):
                return transformers.AutoTokenizer.from_pretrained(source)
    return None
