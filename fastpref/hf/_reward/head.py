"""The scalar head, and how to find one that has been trained already."""

import copy
from typing import Any

from torch import Tensor, nn

from fastpref._losses.margin import scalar_head
from fastpref.hf._model.handle import ModelHandle

HEAD_NAMES = ("reward_head", "score")  # ours, and that of Transformers' classifiers


class ScalarHead(nn.Linear):
    """A bias-free layer with one output, computed in float32 or wider whatever the dtype of its weight."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__(weight.shape[1], 1, bias=False, device="meta")
        self.weight = weight

    def forward(self, states: Tensor) -> Tensor:
        return scalar_head(states, self.weight[0])[..., None]


def random_head(decoder: ModelHandle) -> nn.Parameter:
    config, dtype = decoder.core.config.get_text_config(), decoder.embeddings.weight.dtype
    hidden_size = getattr(config, "word_embed_proj_dim", config.hidden_size)  # OPT projects its last states
    if config.model_type == "reformer":  # it joins its two residual streams
        hidden_size *= 2
    layer: Any = nn.Linear(hidden_size, 1, bias=False, device=decoder.device, dtype=dtype)
    nn.init.normal_(layer.weight, std=1 / (hidden_size + 1))
    return layer.weight


def trained_head(model: nn.Module, core: Any) -> nn.Parameter | None:
    """The head's weight if `model` is a classifier or a reward model, or wraps one. `core` is its Transformers part."""
    owners = [*(module for module in model.modules() if "reward_head" in dict(module.named_children())), core]
    head = next((getattr(owner, name) for owner in owners for name in HEAD_NAMES if hasattr(owner, name)), None)
    if head is None and not type(core).__name__.endswith("Classification"):
        return None
    weight = None if head is None else weight_of(head)
    if weight is not None and weight.shape[0] == 1 and getattr(head, "bias", None) is None:
        return weight
    stored_as = core.config.architectures or [""]
    if stored_as[0].endswith(("ForCausalLM", "LMHeadModel")):  # loading it as a classifier gave it a random head
        return None
    raise ValueError(
        f"{type(core).__name__} has a head that may be trained, but only a bias-free `score` with one label can be "
        f"kept{'' if head is None else f', and this one is {head}'}. For a new head, pass its `base_model`."
    )


def weight_of(head: Any) -> nn.Parameter:
    """The weight that `head` applies, through PEFT's wrappers and Accelerate's offloading. It takes gradients."""
    if hasattr(head, "base_layer"):
        (head := copy.deepcopy(head)).merge()
    weight = head.weight
    if weight.is_meta and hasattr(head, "_hf_hook"):
        return nn.Parameter(head._hf_hook.weights_map["weight"].clone())
    return weight if weight.requires_grad else nn.Parameter(weight.clone())
