"""Reference log-probs that are computed ahead: by the trainer, or by `fastpref score`."""

import gc
from collections.abc import Callable
from typing import Any, Literal, get_args

import torch

import fastpref
from fastpref._trainers.seams import around
from fastpref.hf._adapter import ModelHandle
from fastpref.trl._fused_head import fuse_head
from fastpref.trl._scored_rows import ScoredRows
from fastpref.trl._settings import kind_of, settings_of

Reference = Literal["auto", "stored", "model"]
_COLUMNS = {"DPOTrainer": ("ref_chosen_logps", "ref_rejected_logps"), "KTOTrainer": ("ref_logps", "ref_KL_logps")}


def reference_obstacles(trainer: Any, reference: str) -> dict[str, bool]:
    if reference not in get_args(Reference):
        raise ValueError(f"reference must be one of {get_args(Reference)}, got {reference!r}.")
    if not _has_scored_columns(trainer):
        return {"reference='stored' without reference log-probs in a DPOTrainer's rows": reference == "stored"}
    if reference == "model":
        is_gone = trainer.ref_model is None and not hasattr(trainer.model, "peft_config")
        return {"reference='model' once an earlier call has freed that model": is_gone}
    args, mend = trainer.args, "Pass reference='model' to ignore them"
    return {
        f"ld_alpha with reference log-probs in the data, which are plain sums. {mend}": args.ld_alpha is not None,
        f"sync_ref_model with reference log-probs in the data, which cannot follow it. {mend}": args.sync_ref_model,
    }


def use_precomputed(trainer: Any) -> None:
    """Take the reference log-probs from the data set if it has them, or compute the trainer's own again."""
    if _has_scored_columns(trainer):
        _use_scored_rows(trainer, settings_of(trainer).reference)
    elif kind_of(trainer) in _COLUMNS and trainer.args.precompute_ref_log_probs:
        _precompute_again(trainer)


def _has_scored_columns(trainer: Any) -> bool:
    """Whether the user's own training rows hold reference log-probs, which the stock trainer would ignore."""
    return (
        kind_of(trainer) == "DPOTrainer"
        and not (trainer.args.precompute_ref_log_probs or trainer._is_vision_dataset)
        and set(_COLUMNS["DPOTrainer"]) <= next(iter(trainer.train_dataset), {}).keys()
    )


def _use_scored_rows(trainer: Any, reference: str) -> None:
    rows = vars(trainer).get("_fastpref_scored_rows")
    if reference == "model":
        if rows is not None:
            trainer.precompute_ref_logps = rows.in_use = False
        return
    trainer._fastpref_scored_rows = rows = rows or ScoredRows(trainer)
    if rows.adopt(trusting=reference == "stored"):
        _free_reference(trainer)


def _free_reference(trainer: Any) -> None:
    if trainer.ref_model is not None:
        parts, held = set(map(id, trainer.ref_model.modules())), trainer.accelerator._models
        held[:] = [model for model in held if id(model) not in parts]
        trainer.ref_model = None
        gc.collect()  # a model refers to itself through its patched forward
        torch.cuda.empty_cache()


def _precompute_again(trainer: Any) -> None:
    around(trainer, "_precompute_ref_logps", _precompute)
    if trainer.ref_model is not None or hasattr(trainer.model, "peft_config"):
        _precompute_all(trainer)
    elif trainer.state.global_step == 0:  # afterwards the policy is no longer the reference, and the old values stay
        if trainer.is_fsdp_enabled:  # the policy cannot run before it is sharded
            trainer.ref_model = _sharded_reference(trainer)
        _precompute_all(trainer)
        _free_reference(trainer)


def _precompute_all(trainer: Any) -> None:
    args, held_out = trainer.args, trainer.eval_dataset
    train_size = args.precompute_ref_batch_size or args.per_device_train_batch_size
    eval_size = args.precompute_ref_batch_size or args.per_device_eval_batch_size
    trainer.train_dataset = trainer._precompute_ref_logps(trainer.train_dataset, "train", train_size)
    if isinstance(held_out, dict):
        trainer.eval_dataset = {
            name: trainer._precompute_ref_logps(rows, name, eval_size) for name, rows in held_out.items()
        }
    elif held_out is not None:
        trainer.eval_dataset = trainer._precompute_ref_logps(held_out, "eval", eval_size)


def _precompute(trainer: Any, precompute: Callable[..., Any], dataset: Any, name: str, batch_size: int) -> Any:
    from datasets import Dataset
    from datasets.fingerprint import Hasher

    if not isinstance(dataset, Dataset):
        return precompute(dataset, name, batch_size)  # which says why it cannot
    # TRL caches its results under the data set's fingerprint, which must therefore tell ours from its own.
    fingerprint = Hasher.hash((dataset._fingerprint, fastpref.__version__, settings_of(trainer)))
    stale = [column for column in _COLUMNS[kind_of(trainer)] if column in dataset.column_names]
    return precompute(dataset.remove_columns(stale, new_fingerprint=fingerprint), name, batch_size)


def _sharded_reference(trainer: Any) -> Any:
    """The reference that TRL loaded for its own pass under FSDP, and then freed."""
    from trl.models import prepare_fsdp
    from trl.trainer.utils import create_model_from_path

    config = trainer.model.config
    options = {"dtype": trainer.model.dtype, "attn_implementation": config._attn_implementation}
    options |= {"trust_remote_code": trainer.args.trust_remote_code} | (trainer.args.model_init_kwargs or {})
    model = create_model_from_path(config.name_or_path, **options)
    fuse_head(trainer, ModelHandle.of(model).core, settings_of(trainer), stats=False)
    return prepare_fsdp(model, trainer.accelerator)
