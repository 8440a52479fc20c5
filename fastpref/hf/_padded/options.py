"""The keywords of `model_logprobs` and its siblings."""

import difflib
import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any, TypedDict

from torch import Tensor
from transformers.utils import TransformersKwargs

from fastpref._engine.backends import BackendName
from fastpref.hf._model.handle import ModelHandle


class ModelOptions(TypedDict, total=False):
    """The head's options, and the usual inputs of models. Any other input that a model names is accepted too."""

    temperature: float
    ignore_index: int
    workspace_mib: float
    backend: BackendName
    position_ids: Tensor | None
    token_type_ids: Tensor | None
    mm_token_type_ids: Tensor | None
    pixel_values: Tensor | None
    pixel_values_videos: Tensor | None
    pixel_attention_mask: Tensor | None
    image_sizes: Tensor | None
    image_grid_thw: Tensor | None
    video_grid_thw: Tensor | None
    output_router_logits: bool | None
    use_cache: bool | None


# Models, PEFT and the attention functions take these through `**kwargs`, where no signature shows them.
_UNDECLARED = "adapter_names", "alora_offsets", "cache_position", "past_key_values", "return_dict", "seq_idx"
_USUAL = frozenset({*ModelOptions.__annotations__, *TransformersKwargs.__annotations__, *_UNDECLARED})


def check_keywords(handle: ModelHandle, keywords: Mapping[str, Any]) -> None:
    """A model would swallow a misspelt option in its `**kwargs`."""
    if unusual := keywords.keys() - _USUAL - {"bias", "logit_scale", "softcap"}:  # those have an error of their own
        known = _USUAL.union(["pack"], *(_parameters(type(module).forward) for module in handle.modules()))
        for name in sorted(unusual - known):
            hint = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, sorted(known), 1))
            raise TypeError(f"{name} is neither an option of fastpref nor an input of {handle.name}.{hint}")


@cache
def _parameters(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
