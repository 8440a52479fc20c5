"""What differs between the supported versions of Transformers, which are 4.57 and later."""

import sys
from typing import Any

import transformers

# Version 5 changed this name's capitals, and keeps the old spelling only as an alias.
PreTrainedConfig: Any = getattr(transformers, "PreTrainedConfig", None) or transformers.PretrainedConfig

IS_VERSION_4 = transformers.__version__.startswith("4.")

# Families for which padding changes the results in some versions, 4.57 and 5.15 among them, and what to do about it.
PADDING_REMEDIES = {
    "doge": "In this version of Transformers, Doge's SDPA attention sees later tokens unless the batch has padding. "
    'Upgrade Transformers, or load the model with attn_implementation="eager".'
}

# In 4.57 and 5.10, their scan in plain PyTorch sums over the wrong axis. 5.15 has another scan, and no such switch.
_FAULTY_SCANS = {f"transformers.models.{name}.modeling_{name}" for name in ("zamba2", "nemotron_h")}


def check_family(model: Any) -> None:
    """Refuse a model that this version of Transformers runs wrongly."""
    if IS_VERSION_4 and model.config.model_type == "recurrent_gemma":
        raise ValueError(
            f"In Transformers 4, {type(model).__name__} carries its recurrent state from one batch into the next. "
            "Upgrade to Transformers 5."
        )
    source = type(model).__module__
    if source in _FAULTY_SCANS and not getattr(sys.modules[source], "is_fast_path_available", True):
        raise ValueError(
            f"Without Mamba's CUDA kernels, this version of Transformers gives {type(model).__name__} results that "
            "change with the length of the batch. Upgrade to Transformers 5.15 or later."
        )


def accepted(config: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """`inputs` for a decoder. The first GPT has no cache, and in Transformers 4 it takes no keyword for one."""
    return {name: x for name, x in inputs.items() if name != "use_cache" or config.model_type != "openai-gpt"}
