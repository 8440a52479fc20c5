"""A reward model: any Transformers decoder with a bias-free scalar head."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor, nn

from fastpref._losses.margin import scalar_head
from fastpref.hf._compat import PADDING_REMEDIES
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._reward import adapters, loading, saving
from fastpref.hf._reward.decoder import decoder_of, misfit, refuse_tensors
from fastpref.hf._reward.head import ScalarHead, random_head, trained_head, weight_of
from fastpref.hf._reward.hosted import HostedModule, adapter_settings, forget_adapters, keep_settings, take_place_of
from fastpref.hf._scoring.batch import PackedBatch, Prompts, as_pairs
from fastpref.hf._scoring.heads import backbone_states
from fastpref.hf._tree.known import check_padding
from fastpref.hf._tree.tree import Tokens


class _PeftKeywords(TypedDict, total=False):
    """What PEFT's wrapper for `task_type="SEQ_CLS"` always passes."""

    inputs_embeds: None
    labels: None
    output_attentions: None
    output_hidden_states: None
    return_dict: bool | None


class RewardModel(HostedModule):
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

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        handle = ModelHandle.of(backbone)
        if handle.learns_prompt:
            raise ValueError("A reward model would lose PEFT's virtual tokens. Use LoRA, or the plain model.")
        self.backbone = decoder_of(backbone)
        weight = trained_head(backbone, handle.core)
        self.reward_head = ScalarHead(random_head(ModelHandle.of(self.backbone)) if weight is None else weight)
        take_place_of(self, backbone)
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

        Under DDP or FSDP, call the wrapped model with a batch from `pack_pairs` instead: its rewards alternate.

        Args:
            prompts: a list of token ids for each pair, or one batch from `pack_pairs` or `collate_pairs`.
            chosen: the chosen completion of each prompt, unless `prompts` is a batch.
            rejected: the rejected ones.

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

        A model with a PEFT adapter writes only that adapter and the head, in PEFT's format.

        Args:
            folder: made if need be. It must not hold a Transformers model.
        """
        decoder, head = decoder_of(self.backbone), weight_of(self.reward_head)
        if settings := adapter_settings(self):
            saving.save_adapter(settings, decoder, head, getattr(self, "name_or_path", None), folder)
        else:
            saving.save_whole(decoder, head, folder)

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
                that you have loaded, such as a quantized one. The adapter is put into that model.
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
        decoder, weight, name, adapter = loading.load(name_or_folder, config, base, dtype)
        model = cls(decoder)
        assert weight is not None
        if weight.shape != (new := model.reward_head.weight).shape:
            refuse_tensors(name_or_folder, {"misshapen": [misfit(saving.HEAD, weight, new.shape)]})
        model.reward_head.weight = nn.Parameter(weight.detach().to(new.device, dtype))
        model.name_or_path = name
        keep_settings(model, adapter)
        return model.eval()

    def merge_and_unload(self) -> "RewardModel":
        """Fold the PEFT adapters into the weights, in place, and return this model. Without any, nothing changes."""
        if adapters.has_adapters(self):
            self.backbone = decoder_of(self.backbone)
            adapters.merge(self)
            for module in self.modules():
                vars(module).pop("peft_config", None)
            forget_adapters(self)
        return self

    def export(self, folder: str | PathLike[str], *, pad_token_id: int | None = None) -> None:
        """Save as a Transformers sequence classifier. Merge any adapter first.

        Args:
            folder: new or empty.
            pad_token_id: that class pools at the last token which is not this one, so give an id that ends no
                sequence: not EOS. The default is the configuration's.
        """
        saving.export_classifier(decoder_of(self.backbone), weight_of(self.reward_head), folder, pad_token_id)

    def _rewards(self, states: Tensor) -> Tensor:
        states = states.to(self.reward_head.weight.device)
        if type(self.reward_head) is nn.Linear:  # the user's own, or in a pickle of the first release
            return scalar_head(states, self.reward_head.weight)
        rewards: Tensor = self.reward_head(states)[:, 0]
        return rewards
