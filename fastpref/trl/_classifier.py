"""`RewardTrainer` has no vocabulary to fuse. Packed, its classifier's backbone runs on the batch's prefix tree."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.modeling_outputs import SequenceClassifierOutputWithPast

from fastpref.hf._adapter import ModelHandle, last_states
from fastpref.trl._hooks import Call, answer_flag, around
from fastpref.trl._settings import Settings, settings_of

_FLAG = "fastpref_pack"


def pools_last_token(core: Any) -> bool:
    """Transformers' classifiers with a `score` layer apply it to each row's last state. The others pool otherwise."""
    return hasattr(core, "score") and type(core).forward.__module__.startswith("transformers.")


def pack_classifier(trainer: Any, core: Any, settings: Settings) -> None:
    answer_flag(core, _FLAG, partial(_answer, settings), trainer.accelerator)
    around(trainer, "compute_loss", _loss)


def _loss(trainer: Any, compute_loss: Callable[..., Any], model: Any, inputs: Any, *others: Any, **named: Any) -> Any:
    return compute_loss(model, {**inputs, _FLAG: settings_of(trainer).pack}, *others, **named)


def _answer(settings: Settings, call: Call) -> Any:
    core, inputs = call.core, call.inputs
    ids, mask = inputs.pop("input_ids"), inputs.pop("attention_mask")
    if others := [name for name, value in inputs.items() if torch.is_tensor(value) and name != "margin"]:
        raise ValueError(f"pack=True cannot pass {others[0]} to the model. Patch the trainer without it.")
    # The classifier reads the last token that differs from the padding token. Where that is EOS, it stops before EOS.
    columns = torch.arange(ids.shape[1], device=ids.device)
    last = (columns * (ids != core.config.get_text_config().pad_token_id)).argmax(1, keepdim=True)
    backbone = ModelHandle(core.base_model, call.compile(core.base_model), core.base_model)
    states = last_states(backbone, _run, ids, mask * (columns <= last), share=settings.share)
    return SequenceClassifierOutputWithPast(logits=core.score(states))


def _run(handle: ModelHandle, inputs: dict[str, Any]) -> torch.Tensor:
    states: torch.Tensor = handle.forward(**inputs).last_hidden_state
    return states
