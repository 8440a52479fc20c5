"""Reference log-probs that are computed ahead: by the trainer, or by `fastpref score`."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import trl

import fastpref
from fastpref.hf._adapter import ModelHandle, tokenize_pairs
from fastpref.trl._fused_head import fuse_head
from fastpref.trl._hooks import around
from fastpref.trl._settings import kind_of, settings_of

Reference = Literal["auto", "stored", "model"]
_COLUMNS = {"DPOTrainer": ("ref_chosen_logps", "ref_rejected_logps"), "KTOTrainer": ("ref_logps", "ref_KL_logps")}
_LOSES_TOKENS = ("1.14.0", "1.14.1")  # where a prompt's tokens are not a prefix of the whole sequence's


def reference_obstacles(trainer: Any, reference: str) -> dict[str, bool]:
    if reference not in get_args(Reference):
        raise ValueError(f"reference must be one of {get_args(Reference)}, got {reference!r}.")
    if reference == "model" or not has_scored_columns(trainer):
        return {}
    return {
        "ld_alpha with reference log-probs in the data, which are plain sums": trainer.args.ld_alpha is not None,
        "sync_ref_model with reference log-probs in the data, which cannot follow it": trainer.args.sync_ref_model,
    }


def has_scored_columns(trainer: Any) -> bool:
    """Whether the user's own training rows hold reference log-probs, which the stock trainer would ignore."""
    return (
        kind_of(trainer) == "DPOTrainer"
        and not trainer.args.precompute_ref_log_probs
        and _is_scored(trainer.train_dataset)
    )


def use_precomputed(trainer: Any) -> None:
    """Take the reference log-probs from the data set if it has them, or compute the trainer's own again."""
    if kind_of(trainer) not in _COLUMNS or not (trainer.precompute_ref_logps or has_scored_columns(trainer)):
        return
    if settings_of(trainer).reference == "model" and has_scored_columns(trainer):
        return
    around(trainer, "_precompute_ref_logps", _precompute)
    if has_scored_columns(trainer):
        _precompute_all(trainer)
        trainer.precompute_ref_logps, trainer.ref_model = True, None
    elif trainer.ref_model is not None or hasattr(trainer.model, "peft_config"):
        _precompute_all(trainer)
    elif trainer.state.global_step == 0:  # afterwards the policy is no longer the reference, and the old values stay
        if trainer.is_fsdp_enabled:  # the policy cannot run before it is sharded
            trainer.ref_model = _sharded_reference(trainer)
        _precompute_all(trainer)
        trainer.ref_model = None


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
    if not trainer.args.precompute_ref_log_probs:
        if _is_scored(dataset):
            if trl.__version__ in _LOSES_TOKENS:
                dataset = dataset.filter(partial(_check_tokens, name, trainer.processing_class), with_indices=True)
            return dataset.filter(partial(_check_row, name, trainer.args.max_length), with_indices=True)
        raise ValueError(
            f"The training rows hold reference log-probs, and the {name} rows do not. Run `fastpref score` on them too."
        )
    # TRL caches its results under the data set's fingerprint, which must therefore tell ours from its own.
    from datasets.fingerprint import Hasher

    fingerprint = Hasher.hash((dataset._fingerprint, fastpref.__version__, settings_of(trainer)))
    stale = [column for column in _COLUMNS[kind_of(trainer)] if column in dataset.column_names]
    return precompute(dataset.remove_columns(stale, new_fingerprint=fingerprint), name, batch_size)


def _is_scored(dataset: Any) -> bool:
    return dataset is not None and set(_COLUMNS["DPOTrainer"]) <= next(iter(dataset)).keys()


def _check_row(name: str, max_length: int | None, row: dict[str, Any], index: int) -> bool:
    if (version := (row.get("fastpref_logps") or {}).get("format_version", 1)) != 1:
        raise ValueError(f"Row {index} of the {name} data has format_version {version}, and this release reads 1.")
    for column in _COLUMNS["DPOTrainer"]:
        if not (isinstance(row[column], int | float) and -float("inf") < row[column] <= 0):
            raise ValueError(f"Row {index} of the {name} data has {column}={row[column]!r}, which is no log-prob.")
    if max_length is not None and "prompt_ids" in row:
        length = len(row["prompt_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"]))
        if length > max_length:
            raise ValueError(
                f"Row {index} of the {name} data has {length} tokens. The trainer would cut it to max_length="
                f"{max_length}, but its reference log-probs are of the whole. Raise max_length, or drop the row."
            )
    return True


def _check_tokens(name: str, tokenizer: Any, row: dict[str, Any], index: int) -> bool:
    if "fastpref_logps" in row and "chosen" in row and "prompt_ids" in row:
        (scored,) = tokenize_pairs(tokenizer, [{key: value for key, value in row.items() if not key.endswith("_ids")}])
        if any(row[column] != ids for column, ids in scored.items()):
            raise ValueError(
                f"TRL {trl.__version__} tokenizes row {index} of the {name} data differently from `fastpref score`, so "
                "its reference log-probs are of other tokens. Upgrade to TRL 1.14.2 or later."
            )
    return True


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
