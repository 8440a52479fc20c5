"""verl's FSDP engine: its fused call is answered through the model's own forward, on the prefix tree."""

import os
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from types import MethodType
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel

from fastpref._trainers.report import Saving, say_stock
from fastpref._trainers.seams import check_seam
from fastpref.hf._adapter import ModelHandle, head_of, score_padded
from fastpref.verl._functions import RELEASE, check_plain

SETTINGS: dict[str, Any] = {}  # those of the last `patch`
_SAVING = Saving("verl", pack=False)  # one for a worker's policy and reference, so that there is one line


def serve_models(monkey_patch: Any) -> None:
    """verl's own fused forward calls the backbone, and so leaves out whatever the model does after it."""
    if _has_seam(monkey_patch, "patch_forward_with_backends", "model, use_fused_kernels, fused_kernels_backend"):
        monkey_patch.patch_forward_with_backends = partial(_attach, monkey_patch.patch_forward_with_backends)


def serve_engine(engines: Any) -> None:
    """The engine makes its fused call wherever that can answer, whatever `use_fused_kernels` says."""
    if not _has_seam(engines.FSDPEngineWithLMHead, "forward_step", "self, micro_batch, loss_function, forward_only"):
        return
    stock = engines.FSDPEngineWithLMHead.forward_step

    @wraps(stock)
    def forward_step(self: Any, micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        if not getattr(self.module, "_fastpref_served", False):
            return stock(self, micro_batch, loss_function, forward_only)
        reason = _needs_logits(self.module, micro_batch, engines.tu)
        engines.tu.assign_non_tensor(micro_batch := micro_batch.copy(), use_fused_kernels=reason is None)
        if reason is not None:
            _decline(reason)
        with _SAVING.counting():
            loss, output = stock(self, micro_batch, loss_function, forward_only)
        output["metrics"] = output["metrics"] | _SAVING.take()
        return loss, output

    engines.FSDPEngineWithLMHead.forward_step = forward_step


@cache  # once for each reason
def _decline(reason: str) -> None:
    say_stock("verl", reason)


def _has_seam(owner: Any, name: str, parameters: str) -> bool:
    try:
        check_seam(owner, name, parameters, RELEASE)
    except ValueError as error:
        if "FASTPREF_RUN" not in os.environ:
            raise
        _decline(str(error))
        return False
    return True


def _attach(
    stock: Callable[..., None], model: Any, use_fused_kernels: bool = False, fused_kernels_backend: str | None = None
) -> None:
    if getattr(model, "get_output_embeddings", lambda: None)() is None:  # a critic
        return stock(model, use_fused_kernels, fused_kernels_backend)
    try:
        if type(model).forward.__module__.startswith("verl."):
            raise ValueError(f"verl has replaced the forward of {type(model).__name__}")
        head_of(ModelHandle.of(model))
    except ValueError as error:
        if not use_fused_kernels:
            return _decline(str(error))
        model.register_forward_pre_hook(_check_head)  # LoRA is added later
        return stock(model, use_fused_kernels, fused_kernels_backend)
    model.forward = MethodType(wraps(type(model).forward)(_forward_of(type(model).forward)), model)
    model._fastpref_served = True
    return None


def _check_head(model: Any, arguments: Any) -> None:
    check_plain(model.get_output_embeddings(), model.config.get_text_config())


def _forward_of(own_forward: Callable[..., Any]) -> Callable[..., Any]:
    how = {"stats": True, "shifted": True, "entropy_grad": False}

    def forward(self: Any, *arguments: Any, temperature: float | None = None, **inputs: Any) -> Any:
        """Only verl's fused call has a temperature. Its results are laid out like its `input_ids`."""
        if temperature is None:
            return own_forward(self, *arguments, **inputs)
        inputs = dict(zip(("input_ids", "attention_mask", "position_ids"), arguments, strict=False)) | inputs
        inputs = {name: x for name, x in inputs.items() if x is not None}
        unshifted = inputs.pop("labels", inputs["input_ids"])
        labels = inputs.pop("shift_labels") if "shift_labels" in inputs else unshifted.roll(-1, -1)
        if "attention_mask" in inputs:
            labels = labels.masked_fill(inputs["attention_mask"] == 0, -100)
        options: dict[str, Any] = SETTINGS | {"temperature": temperature}
        pack = _SAVING.pack = options.pop("pack")
        if pack and import_module("verl.utils.ulysses").get_ulysses_sequence_parallel_world_size() > 1:
            if pack is True:
                raise ValueError("pack=True needs whole rows, and Ulysses splits them. Use pack='auto' or False.")
            pack = _SAVING.pack = False
            _SAVING.unpacked_for = "Ulysses splits the rows"
        handle = ModelHandle(self, own := MethodType(own_forward, self), own)
        logprobs, entropy, *_ = score_padded(handle, inputs | options, labels, pack=pack, **how).values
        if entropy.requires_grad:  # verl does not say whether it has an entropy bonus, so the first backward tells us
            entropy.register_hook(lambda grad: None if grad is None else how.update(entropy_grad=True))
        output = import_module("verl.models.transformers.dense_common").CausalLMOutputForPPO
        return output(log_probs=logprobs, entropy=entropy)

    return forward


def _needs_logits(model: Any, micro_batch: Any, tensordicts: Any) -> str | None:
    if any(isinstance(part, FullyShardedDataParallel) for part in model.get_output_embeddings().modules()):
        return "strategy=fsdp has made the head, or its adapter, a unit of its own"
    for name in ("calculate_sum_pi_squared", "distillation_use_topk"):
        if tensordicts.get_non_tensor_data(micro_batch, name, False):
            return f"{name} reads the full logits"
    temperature = micro_batch["temperature"]
    return (
        "its temperature is 0, or one for each sample" if isinstance(temperature, Tensor) or not temperature else None
    )
