"""A reward model: any Transformers decoder with a bias-free scalar head."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from fastpref._losses.margin import last_token_rewards, scalar_head
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._packing.batch import PackedBatch, Tokens
from fastpref.hf._packing.logprobs import Prompts, as_pairs
from fastpref.hf._packing.sharing import laid_out
from fastpref.hf._reward import files


class RewardModel(nn.Module):
    """The reward of a sequence is a linear function of its last token's final hidden state.

    `backbone` is a decoder, with or without its language-model head, which is dropped. LoRA layers in it are kept.
    """

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        handle = ModelHandle.of(backbone)
        if handle.learns_prompt:
            raise ValueError("A reward model would lose PEFT's virtual tokens. Use LoRA, or the plain model.")
        self.backbone = handle.core.base_model
        embeddings = self.backbone.get_input_embeddings()
        config = self.backbone.config.get_text_config()
        depth = getattr(config, "word_embed_proj_dim", config.hidden_size)  # OPT projects its last states
        self.reward_head = nn.Linear(
            depth, 1, bias=False, device=embeddings.weight.device, dtype=embeddings.weight.dtype
        )
        nn.init.normal_(self.reward_head.weight, std=1 / (depth + 1))
        self.train(backbone.training)

    def forward(self, input_ids: Tensor | PackedBatch, attention_mask: Tensor | None = None) -> Tensor:
        """`[B]` rewards in float32, wherever the padding is. A `PackedBatch` gives one for each of its completions."""
        if isinstance(input_ids, PackedBatch):
            if attention_mask is not None:
                raise ValueError("A PackedBatch has no padding. Leave attention_mask out.")
            with laid_out(ModelHandle.of(self.backbone), _states_through, input_ids, None) as (handle, inputs, layout):
                hidden = _states_through(handle, inputs).flatten(0, 1)
            return scalar_head(hidden[layout.ends.to(hidden.device)], self.reward_head.weight)
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if input_ids.ndim != 2 or mask.shape != input_ids.shape:
            raise ValueError(
                f"input_ids and attention_mask must both be [B, T], got {list(input_ids.shape)} and {list(mask.shape)}."
            )
        # With all padding moved to the right, no decoder can see it, whatever it makes of positions or masks.
        order = (mask == 0).argsort(dim=1, stable=True)
        mask = mask.gather(1, order)
        hidden = self._states({"input_ids": input_ids.gather(1, order), "attention_mask": mask, "use_cache": False})
        return last_token_rewards(hidden, self.reward_head.weight, mask.to(hidden.device))

    def pair_rewards(
        self, prompts: Prompts, chosen: Sequence[Tokens] | None = None, rejected: Sequence[Tokens] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The chosen and the rejected rewards of packed pairs, given as to `pair_logprobs`."""
        rewards = self(as_pairs(prompts, chosen, rejected))
        return rewards[0::2], rewards[1::2]

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Write `model.safetensors`, which holds the configuration too. An earlier one stays whole until this is."""
        files.save(self.backbone, self.reward_head.weight, folder)

    @classmethod
    def from_pretrained(
        cls, name_or_folder: str | PathLike[str], *, config: Any = None, dtype: torch.dtype | None = None
    ) -> "RewardModel":
        """Load a saved reward model, or a Transformers sequence classifier with one label, in evaluation mode.

        A checkpoint with `backbone.model.*` and `reward_head.weight` but no configuration needs `config`: the name,
        folder or configuration of the model that it was trained from. `dtype` defaults to the stored one.
        """
        backbone, weight = files.load(name_or_folder, config, dtype)
        model = cls(backbone)
        files.check_head(name_or_folder, weight, model.reward_head.weight.shape)
        model.reward_head.weight = nn.Parameter(weight.to(dtype or weight.dtype))
        return model.eval()

    def export(self, folder: str | PathLike[str], *, pad_token_id: int | None = None) -> None:
        """Save as a Transformers sequence classifier, in a folder that is new or empty.

        That class pools at the last token which is not `pad_token_id`, so give an id that ends no sequence: not EOS.
        """
        files.export(self.backbone, self.reward_head.weight, folder, pad_token_id)

    def _states(self, inputs: dict[str, Any]) -> Tensor:
        hidden: Tensor = self.backbone(**inputs, return_dict=True).last_hidden_state
        return hidden


def _states_through(handle: ModelHandle, inputs: dict[str, Any]) -> Tensor:
    hidden: Tensor = handle.forward(**inputs, return_dict=True).last_hidden_state
    return hidden
