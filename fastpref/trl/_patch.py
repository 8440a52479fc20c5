"""`patch`: check what a trainer offers and asks for, and then give it each of the parts that apply."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from fastpref._api.options import Options
from fastpref._common.checks import check_number
from fastpref._engine.backends import BackendName
from fastpref._trainers.report import show_saving
from fastpref._trainers.seams import around
from fastpref.hf._adapter import (
    CARRY_MIB,
    TALLY,
    ModelHandle,
    Pack,
    check_pack,
    findings_for,
    head_layers,
    transform_of,
)
from fastpref.trl._fused_head import fuse_head, handle_of, pack_classifier, pools_last_token
from fastpref.trl._methods import method_obstacles, offers_methods, redirect_methods
from fastpref.trl._own_losses import own_loss_obstacles, replace_loss, teachers_of
from fastpref.trl._references import Reference, reference_obstacles, takes_precomputed, use_precomputed
from fastpref.trl._rewards import adopt_reward_models
from fastpref.trl._settings import (
    OWN_LOSS_KINDS,
    SAMPLING_KINDS,
    Settings,
    keep_settings,
    kind_of,
    settings_of,
    stock_class,
)
from fastpref.trl._steps import share_across_steps

Trainer = TypeVar("Trainer")


def patch(
    trainer: Trainer,
    *,
    pack: Pack = False,
    workspace_mib: float = 640,
    backend: BackendName = "auto",
    reference: Reference = "auto",
    carry_mib: float = CARRY_MIB,
) -> Trainer:
    """Give a TRL trainer fused log-probs, for its policy and its reference.

    Losses, metrics, generation and checkpoints stay TRL's. Patching again replaces the options. Reference log-probs
    that the trainer has precomputed are computed again, and a `DPOTrainer` whose rows come from `fastpref score` trains
    from their columns. Under `torchrun`, every rank must make this call.

    Args:
        trainer: A `DPOTrainer`, `GRPOTrainer`, `KTOTrainer`, `RLOOTrainer`, `SFTTrainer` or `RewardTrainer`. The last
            has no vocabulary to fuse, and changes only with `pack`. Or a `DistillationTrainer`, or the experimental
            `GKDTrainer`, `ORPOTrainer`, `CPOTrainer` or `OnlineDPOTrainer`.
        pack: Feed the model no padding, and each prefix that rows share once, or twice across a step. What
            cannot be packed is an error; "auto" then fuses the head alone, and says why.
        workspace_mib: The memory that the fused head may use beyond its inputs and results, as in `token_logprobs`.
        backend: The kernels to use, as in `token_logprobs`.
        reference: For a `DPOTrainer` whose rows hold reference log-probs. With "auto" they must come from the trainer's
            own reference model. "stored" uses them whichever model made them, and "model" ignores them.
        carry_mib: The most that is carried from one micro-batch to the next for each model. 0 carries nothing.

    Returns:
        The same trainer.

    Raises:
        ValueError: The trainer uses an option that cannot be served, or its release offers no place for the patch.

    Example:
        >>> import tempfile, datasets, trl, fastpref
        >>> from fastpref._tools.tiny import byte_tokenizer, random_llama
        >>> rows = datasets.Dataset.from_list([{"prompt": "2 + 2 =", "chosen": " 4", "rejected": " 22"}])
        >>> config = trl.DPOConfig(tempfile.mkdtemp(), use_cpu=True, bf16=False)
        >>> trainer = trl.DPOTrainer(
        ...     random_llama(), random_llama(), config, train_dataset=rows, processing_class=byte_tokenizer()
        ... )
        >>> fastpref.trl.patch(trainer, pack=True) is trainer
        True
    """
    Options(workspace_mib=workspace_mib, backend=backend)
    check_number("carry_mib", carry_mib, least=0)
    check_pack(pack)
    settings = Settings(bool(pack), workspace_mib, backend, reference=reference, carry_mib=carry_mib)
    install(trainer, settings, must_pack=pack is True)
    saving = show_saving(trainer, settings_of(trainer).pack, settings_of(trainer).unpacked_for)
    if kind_of(trainer) == "RewardTrainer" and not saving.pack:
        saving.decline(f"it has no vocabulary to fuse, and {saving.unpacked_for}")
    return trainer


def is_better_patched_later(trainer: Any) -> bool:
    """A sharded model can be tried only once training begins. By then it is too late to change the data."""
    return _is_sharded(trainer) and not trainer.is_in_train and not takes_precomputed(trainer)


def _is_sharded(trainer: Any) -> bool:
    return bool(trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


def install(trainer: Any, settings: Settings, *, must_pack: bool = True) -> None:
    _attach(trainer, settings, must_pack)
    use_precomputed(trainer)  # it may free the reference, so no frame here holds a model


def _attach(trainer: Any, settings: Settings, must_pack: bool) -> None:
    """Whatever is refused, is refused before anything changes."""
    kind = kind_of(trainer)
    by_methods = kind not in ("RewardTrainer", *OWN_LOSS_KINDS) and not _asks_for_fused_head(trainer)
    if by_methods and not offers_methods(trainer):
        raise ValueError(
            f"The {kind} of TRL {sys.modules['trl'].__version__} offers fastpref no place to give it log-probs: it "
            "neither calls its model with fused_lm_head=True nor has the methods of TRL 1.14. Use TRL 1.14 or later."
        )
    obstacles = _obstacles(trainer) | reference_obstacles(trainer, settings.reference)
    if by_methods:
        obstacles |= {f"{name} before TRL 1.15": applies for name, applies in method_obstacles(trainer).items()}
    if kind in OWN_LOSS_KINDS:
        obstacles |= own_loss_obstacles(trainer)
    for obstacle, applies in obstacles.items():
        if applies:
            raise ValueError(f"fastpref.trl.patch does not support {obstacle}.")
    models: list[Any] = [trainer.model, getattr(trainer, "ref_model", None), *teachers_of(trainer).values()]
    models = [model for model in models if model is not None]
    cores, handles = [ModelHandle.of(x).core for x in models], [handle_of(trainer, x) for x in models]
    with trainer.accelerator.autocast():
        for handle in (each for each in handles if not each.headless):
            head_layers(handle) if _is_sharded(trainer) and not trainer.is_in_train else transform_of(handle)
        reason = _why_not_packed(trainer, [] if _is_sharded(trainer) else handles) if settings.pack else None
    if reason is not None:
        if must_pack:
            raise ValueError(f"fastpref.trl.patch does not support pack=True {reason}.")
        warnings.warn(f"fastpref runs this trainer unpacked. It cannot pack {reason}.", stacklevel=4)
        settings = replace(settings, pack=False, unpacked_for=f"it cannot pack {reason}")
    adopt_reward_models(trainer)
    keep_settings(trainer, settings)
    if kind == "RewardTrainer":
        pack_classifier(trainer, cores[0], settings)
        share_across_steps(trainer)
        return
    around(trainer, "training_step", _checked_step)
    if kind in OWN_LOSS_KINDS:
        replace_loss(trainer)
        return
    for core in cores:
        fuse_head(trainer, core, settings, stats=core is cores[0])
    if by_methods:
        redirect_methods(trainer)
    share_across_steps(trainer)


def _asks_for_fused_head(trainer: Any) -> bool:
    return hasattr(sys.modules[stock_class(trainer).__module__], "add_fused_lm_head")


def _obstacles(trainer: Any) -> dict[str, bool]:
    args, parallelism = trainer.args, getattr(trainer.accelerator, "parallelism_config", None)
    splits = [getattr(parallelism, size, 1) > 1 for size in ("tp_size", "cp_size", "sp_size")]
    return {
        "tensor, context or sequence parallelism": any(splits),
        "several GPUs in one process: start one for each, with torchrun or accelerate": args.n_gpu > 1,
    }


def _why_not_packed(trainer: Any, handles: list[ModelHandle]) -> str | None:
    """A model that packs in buckets, and shares nothing, is warned of."""
    policy, args = ModelHandle.of(trainer.model), trainer.args
    flattens = getattr(args, "packing", False) or getattr(trainer, "padding_free", False)
    flattens = flattens or (getattr(args, "eval_packing", False) and trainer.eval_dataset is not None)
    has_images = {"image", "images"} & set(getattr(trainer.train_dataset, "column_names", None) or ())
    reasons = {
        "with images": getattr(
            trainer, "_is_vision_dataset", has_images and kind_of(trainer) in (*SAMPLING_KINDS, *OWN_LOSS_KINDS)
        ),
        "with PEFT's virtual tokens": policy.learns_prompt,
        "with an activated LoRA, which PEFT places in the padded batch": policy.has_activated_lora,
        "with TRL's own packing or padding_free: choose one": flattens,
        f"for {policy.name}, which does not score the last token with a `score` layer": (
            kind_of(trainer) == "RewardTrainer" and not pools_last_token(policy.core)
        ),
    }
    refusals = (findings_for(handle, warn=True).refusal for handle in handles)
    return next(filter(reasons.get, reasons), None) or next((f"for this model. {x[:-1]}" for x in refusals if x), None)


def _checked_step(trainer: Any, step: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """A subclass may compute its loss without ever asking for log-probs."""
    before, loss = TALLY.padded, step(*arguments, **keywords)
    if TALLY.padded == before and vars(trainer).setdefault("_fastpref_unused", True):
        warnings.warn(
            f"fastpref has no effect on this {type(trainer).__name__}: its loss does not take log-probs as "
            f"{kind_of(trainer)}'s does. Call fastpref.hf.model_logprobs in its compute_loss.",
            stacklevel=2,
        )
    trainer._fastpref_unused = False
    return loss
