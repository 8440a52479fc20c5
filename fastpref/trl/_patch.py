"""TRL's trainers ask a model for log-probs with `model(..., labels=, fused_lm_head=True)`. We answer that call."""

import functools
from types import MethodType
from typing import Any, TypeVar

import trl
from torch import Tensor
from trl.trainer.utils import FusedCausalLMOutput

from fastpref._api.options import Options
from fastpref.hf._adapter import HeadOutputs, ModelHandle, head_of, score_padded, transform_of
from fastpref.trl._repack import Repacker

Trainer = TypeVar("Trainer")
_RELEASE = "1.20"
_TRAINERS = ("DPOTrainer", "GRPOTrainer", "KTOTrainer", "RLOOTrainer")
_FIELDS = ("log_probs", "entropy", "is_top1", "mean_logits", "log_sum_sq_probs")  # TRL's names for `TokenStats`
_TRL_ONLY = ("shift_labels", "num_items_in_batch", "support_ids", "score_ids", "router_aux_loss_coef")


def patch(trainer: Trainer, *, pack: bool = False, workspace_mib: float = 640, backend: str = "auto") -> Trainer:
    """Give a DPO, GRPO, KTO or RLOO trainer fused log-probs, for its policy and its reference. Returns the trainer.

    Losses, metrics, generation and checkpoints stay TRL's. With `pack`, `DPOTrainer` also runs without padding and with
    each prompt once. Patching again replaces the options.
    """
    install(trainer, Repacker() if pack else None, {"workspace_mib": workspace_mib, "backend": backend})
    return trainer


def install(trainer: Any, repacker: Repacker | None, options: dict[str, Any]) -> None:
    Options(**options)
    kind = kind_of(trainer)
    _check_options(trainer, kind, repacker is not None)
    if kind in ("GRPOTrainer", "RLOOTrainer"):
        options = options | {"temperature": trainer.temperature}
    cores = [ModelHandle.of(model).core for model in (trainer.model, trainer.ref_model) if model is not None]
    for core in cores:
        handle = ModelHandle(core, core.forward, core.forward)
        head_of(handle)
        if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):  # those can run only once training starts
            transform_of(handle)
    for core in cores:
        _wrap(core, repacker, options, stats=core is cores[0])


def kind_of(trainer: Any) -> str:
    if not f"{trl.__version__}.".startswith(f"{_RELEASE}."):
        raise ValueError(
            f"fastpref.trl supports TRL {_RELEASE}, and {trl.__version__} is installed. Install 'trl=={_RELEASE}.*'."
        )
    for kind in type(trainer).__mro__:
        if kind.__name__ in _TRAINERS and kind.__module__.startswith("trl.trainer."):
            return kind.__name__
    raise TypeError(f"fastpref.trl takes an instance of TRL's {', '.join(_TRAINERS)}, got {type(trainer).__name__}.")


def _check_options(trainer: Any, kind: str, pack: bool) -> None:
    parallelism = trainer.accelerator.parallelism_config
    splits = [getattr(parallelism, size, 1) > 1 for size in ("tp_size", "cp_size", "sp_size")]
    replays = getattr(getattr(trainer, "vllm_generation", None), "return_sampling_mask", False)
    casts = getattr(trainer.args, "cast_lm_head_to_fp32", False)
    obstacles = {
        "cast_lm_head_to_fp32: the fused logits are float32 anyway": casts,
        "vLLM's sampling mask: the fused softmax is over the whole vocabulary": replays,
        "tensor, context or sequence parallelism": any(splits),
        "several GPUs in one process: start one for each, with torchrun or accelerate": trainer.args.n_gpu > 1,
    }
    if pack:
        obstacles |= {
            f"pack=True for {kind}: only DPOTrainer's batches are pairs": kind != "DPOTrainer",
            "pack=True with images": getattr(trainer, "_is_vision_dataset", False),
            "pack=True with PEFT's virtual tokens": ModelHandle.of(trainer.model).learns_prompt,
            "pack=True with a router's auxiliary loss, which would count each prompt once and so change: set "
            "router_aux_loss_coef=0": getattr(trainer, "aux_loss_enabled", False),
        }
    for obstacle, applies in obstacles.items():
        if applies:
            raise ValueError(f"fastpref.trl.patch does not support {obstacle}.")


def _wrap(core: Any, repacker: Repacker | None, options: dict[str, Any], *, stats: bool) -> None:
    """Without TRL's flag, the forward that is there now runs the model as it is, under any autocast."""
    previous = core.forward
    handle = ModelHandle(core, previous, previous)

    @functools.wraps(type(core).forward)  # generation checks its keywords against the signature
    def forward(self: Any, *arguments: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
        if not fused_lm_head:
            return previous(*arguments, **inputs)
        if asked := [name for name in _TRL_ONLY if inputs.pop(name, None) is not None]:
            raise ValueError(f"A trainer patched by fastpref cannot take {asked[0]}.")
        if arguments:
            (inputs["input_ids"],) = arguments
        labels = inputs.pop("labels")
        if repacker is None:
            return _output(score_padded(handle, inputs | options, labels, stats=stats), labels)
        return _output(repacker.score(handle, inputs, labels, options, stats=stats), labels)

    core.forward = MethodType(forward, core)


def _output(scored: HeadOutputs, labels: Tensor) -> Any:
    logprobs, mask = scored.values[0], labels[:, 1:] != -100
    fields = dict(zip(_FIELDS, scored.values, strict=False))
    aux_loss = logprobs.new_zeros(()) if scored.aux_loss is None else scored.aux_loss
    return FusedCausalLMOutput(
        loss=-logprobs.sum() / mask.sum().clamp(min=1), label_mask=mask, aux_loss=aux_loss, **fields
    )
