"""`patch`: check what a trainer offers and asks for, and then give it each of the parts that apply."""

import sys
from typing import Any, TypeVar

from fastpref._api.options import Options
from fastpref._engine.backends import BackendName
from fastpref.hf._adapter import ModelHandle, head_of, transform_of
from fastpref.trl._classifier import pack_classifier, pools_last_token
from fastpref.trl._fused_head import fuse_head
from fastpref.trl._groups import keep_groups_together
from fastpref.trl._methods import method_obstacles, offers_methods, redirect_methods
from fastpref.trl._references import Reference, reference_obstacles, use_precomputed
from fastpref.trl._settings import SAMPLING_KINDS, Settings, keep_settings, kind_of, stock_class

Trainer = TypeVar("Trainer")


def patch(
    trainer: Trainer,
    *,
    pack: bool = False,
    workspace_mib: float = 640,
    backend: BackendName = "auto",
    reference: Reference = "auto",
) -> Trainer:
    """Give a TRL trainer fused log-probs, for its policy and its reference.

    Losses, metrics, generation and checkpoints stay TRL's. Patching again replaces the options. Reference log-probs
    that the trainer has precomputed are computed again, and a `DPOTrainer` whose rows come from `fastpref score` trains
    from their columns. Under `torchrun`, every rank must make this call.

    Args:
        trainer: A `DPOTrainer`, `GRPOTrainer`, `KTOTrainer`, `RLOOTrainer`, `SFTTrainer` or `RewardTrainer`. The last
            has no vocabulary to fuse, and changes only with `pack`.
        pack: Feed the model no padding, and each prefix that rows of a micro-batch share only once.
        workspace_mib: The memory that the fused head may use beyond its inputs and results, as in `token_logprobs`.
        backend: The kernels to use, as in `token_logprobs`.
        reference: For a `DPOTrainer` whose rows hold reference log-probs. With "auto" they must come from the trainer's
            own reference model. "stored" uses them whichever model made them, and "model" ignores them.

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
    if not isinstance(pack, bool):
        raise TypeError(f"pack must be True or False, got {pack!r}.")
    install(trainer, Settings(pack, workspace_mib, backend, reference=reference))
    return trainer


def install(trainer: Any, settings: Settings) -> None:
    _attach(trainer, settings)
    use_precomputed(trainer)  # it may free the reference, so no frame here holds a model


def _attach(trainer: Any, settings: Settings) -> None:
    kind = kind_of(trainer)
    by_methods = kind != "RewardTrainer" and not _asks_for_fused_head(trainer)
    if by_methods and not offers_methods(trainer):
        raise ValueError(
            f"The {kind} of TRL {sys.modules['trl'].__version__} offers fastpref no place to give it log-probs: it "
            "neither calls its model with fused_lm_head=True nor has the methods of TRL 1.14. Use TRL 1.14 or later."
        )
    obstacles = _obstacles(trainer) | (_packing_obstacles(trainer) if settings.pack else {})
    obstacles |= reference_obstacles(trainer, settings.reference)
    if by_methods:
        obstacles |= {f"{name} before TRL 1.15": applies for name, applies in method_obstacles(trainer).items()}
    for obstacle, applies in obstacles.items():
        if applies:
            raise ValueError(f"fastpref.trl.patch does not support {obstacle}.")
    models = (trainer.model, getattr(trainer, "ref_model", None))
    cores = [ModelHandle.of(model).core for model in models if model is not None]
    if kind == "RewardTrainer":
        keep_settings(trainer, settings)
        pack_classifier(trainer, cores[0], settings)
        return

    for core in cores:  # a head that cannot be reproduced is refused before anything changes
        handle = ModelHandle.of(core)
        head_of(handle)
        if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):  # those can run only once training starts
            transform_of(handle)
    keep_settings(trainer, settings)
    for core in cores:
        fuse_head(trainer, core, settings, stats=core is cores[0])
    if by_methods:
        redirect_methods(trainer)
    if kind in SAMPLING_KINDS:
        keep_groups_together(trainer)


def _asks_for_fused_head(trainer: Any) -> bool:
    return hasattr(sys.modules[stock_class(trainer).__module__], "add_fused_lm_head")


def _obstacles(trainer: Any) -> dict[str, bool]:
    args, parallelism = trainer.args, getattr(trainer.accelerator, "parallelism_config", None)
    splits = [getattr(parallelism, size, 1) > 1 for size in ("tp_size", "cp_size", "sp_size")]
    return {
        "cast_lm_head_to_fp32: the fused logits are float32 anyway": getattr(args, "cast_lm_head_to_fp32", False),
        "tensor, context or sequence parallelism": any(splits),
        "several GPUs in one process: start one for each, with torchrun or accelerate": args.n_gpu > 1,
    }


def _packing_obstacles(trainer: Any) -> dict[str, bool]:
    handle = ModelHandle.of(trainer.model)
    flattening = [getattr(trainer.args, name, False) for name in ("packing", "eval_packing")]
    flattening.append(getattr(trainer, "padding_free", False))
    return {
        "pack=True with images": getattr(trainer, "_is_vision_dataset", False),
        "pack=True with PEFT's virtual tokens": handle.learns_prompt,
        "pack=True with TRL's own packing or padding_free: choose one": any(flattening),
        f"pack=True for {handle.name}, which does not score the last token with a `score` layer": (
            kind_of(trainer) == "RewardTrainer" and not pools_last_token(handle.core)
        ),
    }
