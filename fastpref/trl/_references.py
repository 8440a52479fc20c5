"""Reference log-probs that are computed ahead: by the trainer, or by `fastpref score`.

A scored row fits if its record names the trainer's reference and the tokens that the trainer's collator makes of it.
Other rows are scored again by that reference, which is loaded once more if it has been freed, or they are an error.
"""

import gc
import logging
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple, get_args

import torch
from accelerate.utils import broadcast_object_list, gather_object
from datasets import Dataset, IterableDataset
from datasets.fingerprint import Hasher
from tqdm import tqdm

import fastpref
from fastpref._trainers.seams import around, replaced
from fastpref.hf._adapter import Identity, ModelHandle, identity_of, parameters_sha256, scored
from fastpref.trl._fused_head import fuse_head
from fastpref.trl._settings import kind_of, settings_of

Reference = Literal["auto", "stored", "model"]
Row = Mapping[str, Any]
_COLUMNS = {"DPOTrainer": scored.LOGPROBS[:2], "KTOTrainer": ("ref_logps", "ref_KL_logps")}
_STREAM_ROWS = 1000  # of a stream, these are checked ahead, and every row as it is read
_TRIAL_ROWS = 16
_NOISE = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}  # in nats, over the root of a completion's length
_logger = logging.getLogger(__name__)


def reference_obstacles(trainer: Any, reference: str) -> dict[str, bool]:
    if reference not in get_args(Reference):
        raise ValueError(f"reference must be one of {get_args(Reference)}, got {reference!r}.")
    if not _has_scored_columns(trainer):
        return {"reference='stored' without reference log-probs in a DPOTrainer's rows": reference == "stored"}
    if reference == "model":
        return {"reference='model' once an earlier call has freed that model": not _holds_reference(trainer)}
    args, mend = trainer.args, "Pass reference='model' to ignore them"
    return {
        f"ld_alpha with reference log-probs in the data, which are plain sums. {mend}": args.ld_alpha is not None,
        f"sync_ref_model with reference log-probs in the data, which cannot follow it. {mend}": args.sync_ref_model,
    }


def takes_precomputed(trainer: Any) -> bool:
    return _has_scored_columns(trainer) or getattr(trainer.args, "precompute_ref_log_probs", False)


def use_precomputed(trainer: Any) -> None:
    """Take the reference log-probs from the data set if it has them, or compute the trainer's own again."""
    rows, reference = vars(trainer).get("_fastpref_scored_rows"), settings_of(trainer).reference
    if not _has_scored_columns(trainer):
        if kind_of(trainer) in _COLUMNS and trainer.args.precompute_ref_log_probs:
            _precompute_again(trainer)
    elif reference != "model":
        trainer._fastpref_scored_rows = rows = rows or _ScoredRows(trainer)
        rows.adopt(trusting=reference == "stored")
    elif rows is not None:
        trainer.precompute_ref_logps = rows.in_use = False


def _precompute_again(trainer: Any) -> None:
    """So that the reference's values take the same path as the policy's."""
    args, is_held = trainer.args, _holds_reference(trainer)
    around(trainer, "_precompute_ref_logps", _precompute)
    if not is_held and trainer.state.global_step > 0:  # the policy is no longer the reference, so the old values stay
        return
    if not is_held and trainer.is_fsdp_enabled:  # the policy cannot run before it is sharded
        trainer.ref_model = _sharded_reference(trainer)
    sets = _data_of(trainer)
    for name, rows in sets.items():
        usual = args.per_device_train_batch_size if name == "train" else args.per_device_eval_batch_size
        sets[name] = trainer._precompute_ref_logps(rows, name, args.precompute_ref_batch_size or usual)
    _set_data(trainer, sets)
    if not is_held:
        _free_reference(trainer)


def _precompute(trainer: Any, precompute: Callable[..., Any], dataset: Any, name: str, batch_size: int) -> Any:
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


class _Proof(NamedTuple):
    """What every row must show. A loader's workers get this, and not the trainer."""

    collator: Any
    identity: Identity | None  # of the model that the rows stand for
    trusting: bool  # whether the user has vouched for rows that cannot name their model

    def fault(self, row: Row, record: scored.Record) -> str | None:
        if not scored.has_logprobs(row):
            return scored.NO_LOGPROBS
        fed = _fed(self.collator, row)
        if record.identity is None:
            if _is_cut(row, fed):
                return "is cut to the trainer's max_length, but its log-probs are of the whole"
            return None if self.trusting else "has no digest of its own tokens"
        if found := self.identity and record.identity.differences(self.identity):
            return f"was scored by another model, with {', '.join(found)}"
        if record.tokens_sha256 != scored.tokens_digest(fed):
            return ("is cut to the trainer's max_length, so it " if _is_cut(row, fed) else "") + scored.OTHER_TOKENS
        return None

    def require(self, name: str, row: Row, index: int) -> bool:
        if fault := self.fault(row, scored.Record.of(row, place := _place(name, index, row))):
            raise ValueError(
                f"{place} {fault}, and the reference that would score it again is not at hand. Run `fastpref score` on "
                "these rows, or patch a new trainer with reference='model'."
            )
        return True


class _ScoredRows:
    """Kept on its `DPOTrainer`, since it remembers the reference that the trainer lets go of."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._checked, self.in_use = trainer, set[object](), False
        # "ref" is TRL's copy of the adapter that the policy began with.
        adapter = "ref" if trainer.ref_model is None and "ref" in getattr(trainer.model, "peft_config", ()) else None
        (self._identity,) = broadcast_object_list([identity_of(self._model, adapter)])  # only rank 0 may have weights
        core, args = ModelHandle.of(self._model).core, trainer.args
        dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else str(core.dtype).removeprefix("torch.")
        self._own = scored.Record(scored.FORMAT_VERSION, core.name_or_path, "", dtype, *self._identity)
        options = {"dtype": core.dtype, "attn_implementation": core.config._attn_implementation}
        self._load = partial(type(core).from_pretrained, core.name_or_path, **options)

    def adopt(self, *, trusting: bool) -> None:
        """Make the trainer's rows fit, and free its reference. That stays if they cannot be mended ahead."""
        trainer, sets = self._trainer, _data_of(self._trainer)
        first = scored.Record.of(row := next(iter(sets["train"])), _place("train", 0, row))
        self._wanted, self._trusting = first.identity if trusting else self._identity, trusting
        self._is_maker = self._wanted is not None and not self._wanted.differences(self._identity)
        self._checked.clear()
        faults = {name: self._faults(name, rows) for name, rows in sets.items()}
        blocked = [name for name, rows in sets.items() if faults[name] and (_is_stream(rows) or not self._can_score)]
        if stays := bool(blocked) and self._has_reference:
            index, fault = next(iter(faults[blocked[0]].items()))
            self._say(f"Row {index} of the {blocked[0]} data {fault}, so the reference model scores every batch.")
            _set_data(trainer, {name: _without_scores(rows) for name, rows in sets.items()})
        else:
            _set_data(trainer, {name: self._mended(name, rows, faults[name]) for name, rows in sets.items()})
            _free_reference(trainer)
        trainer.precompute_ref_logps = self.in_use = not stays
        around(trainer, "_get_dataloader", self._checked_loader)
        # TRL's one switch means "read the columns" in the loop, and "compute them for new rows" around it.
        around(trainer, "evaluate", partial(self._switched, False))
        around(trainer, "evaluation_loop", partial(self._switched, True))

    def _switched(self, on: bool, trainer: Any, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        with replaced(trainer, precompute_ref_logps=on and self.in_use):
            return method(*arguments, **named)

    def _checked_loader(self, trainer: Any, loader: Any, dataset: Any, description: str, *rest: Any, **how: Any) -> Any:
        """Rows are checked when they are about to be used, whenever they reached the trainer."""
        name = "train" if description == "Training" else "eval"
        if self.in_use and _is_stream(dataset):
            dataset = dataset.filter(partial(self._proof.require, name), with_indices=True)
        elif self.in_use and self._key(dataset) not in self._checked:
            dataset = self._mended(name, dataset, self._faults(name, dataset))
        return loader(dataset, description, *rest, **how)

    @property
    def _model(self) -> Any:
        return self._trainer.model if self._trainer.ref_model is None else self._trainer.ref_model

    @property
    def _proof(self) -> _Proof:
        return _Proof(self._trainer.data_collator, self._wanted, self._trusting)

    @property
    def _has_reference(self) -> bool:
        """Whether the trainer holds the model that the rows stand for."""
        return self._is_maker and _holds_reference(self._trainer)

    @property
    def _can_score(self) -> bool:
        """A sharded policy cannot run before its training starts, with or without its adapter."""
        return self._has_reference and (self._trainer.ref_model is not None or not _is_sharded(self._trainer))

    def _faults(self, name: str, rows: Any) -> dict[int, str]:
        """What is wrong with each row that does not fit. Rows of another model are an error."""
        proof, faults, unproved = self._proof, {}, defaultdict[scored.Record, dict[str, Row]](dict)
        is_strict = self._has_reference and not self._trusting
        for index, row in enumerate(islice(rows, _STREAM_ROWS) if _is_stream(rows) else rows):
            record = scored.Record.of(row, place := _place(name, index, row))
            if fault := proof.fault(row, record):
                faults[index] = fault
            elif is_strict and _NOISE.get(record.dtype, 0) > _NOISE.get(self._own.dtype, 1):
                faults[index] = f"was scored in {record.dtype}, and the trainer computes in {self._own.dtype}"
            is_proved = record.identity and self._wanted and not record.identity.differences(self._wanted)
            if not is_proved and scored.has_logprobs(row) and len(unproved[record.maker]) < _TRIAL_ROWS:
                unproved[record.maker][place] = row
        for maker, sample in unproved.items():
            place, row = next(iter(sample.items()))
            if self._trusting and maker.format_version == 1 and not _is_whole_file(rows, scored.Record.of(row, place)):
                raise ValueError(
                    f"{place} is of format 1, which can prove its tokens only as a whole, unchanged file. Run "
                    f"`fastpref score {maker.model}` on that file."
                )
            if is_strict and not self._gives_these_scores(maker, list(sample.values())):
                found = maker.identity and maker.identity.differences(self._identity)
                raise ValueError(
                    f"{place} was scored by {maker.model or 'a model'!r}, which is not the trainer's reference: it had "
                    f"{', '.join(found or ['other log-probs'])}. If that is meant, patch with reference='stored'. To "
                    "ignore the stored scores, patch with reference='model'."
                )
        return faults

    def _gives_these_scores(self, maker: scored.Record, sample: list[Row]) -> bool:
        """A record that does not name the reference may still be of it: with its adapter merged, for example."""
        rows = [row for row in sample if self._can_score and not _is_cut(row, _fed(self._trainer.data_collator, row))]
        if rows:
            errors = [
                abs(value - row[column]) / max(len(row[f"{side}_ids"]), 1) ** 0.5
                for row, values in zip(rows, self._score(rows), strict=True)
                for side, column, value in zip(("chosen", "rejected"), scored.LOGPROBS, values, strict=False)
            ]
            noise = max(_NOISE.get(dtype, _NOISE["bfloat16"]) for dtype in (maker.dtype, self._own.dtype))
            if statistics.median(errors) <= noise:
                return True
        if maker.format_version == 1 and maker.dtype in _NOISE:
            (digest,) = broadcast_object_list([parameters_sha256(self._model, getattr(torch, maker.dtype))])
            return bool(digest == maker.weights)
        return maker.format_version == 0 and not rows  # nothing is known, and the columns go unused

    def _mended(self, name: str, rows: Any, faults: dict[int, str]) -> Any:
        if faults and not self._has_reference and self._reload():
            try:
                return self._mended(name, rows, self._faults(name, rows))
            finally:
                _free_reference(self._trainer)
        if faults and self._can_score and isinstance(rows, Dataset):
            index, fault = next(iter(faults.items()))
            self._say(f"The reference scores {len(faults)} of the {len(rows)} {name} rows again: row {index} {fault}.")
            new = dict(zip(faults, self._score(rows.select(faults)), strict=True))
            cells, rows = [self._cells(row, new.get(index)) for index, row in enumerate(rows)], _without_scores(rows)
            for column, values in zip(scored.LOGPROBS, zip(*cells, strict=True), strict=True):
                rows = rows.add_column(column, list(values))
        elif faults:
            for index, row in enumerate(islice(rows, max(faults) + 1)):
                self._proof.require(name, row, index)
        self._checked.add(self._key(rows))
        return rows

    def _cells(self, row: Row, new: list[float] | None) -> list[Any]:
        """A row's two log-probs and its record, as they are or with new scores."""
        if new is None:
            return [*(float(row[column]) for column in scored.LOGPROBS[:2]), scored.Record.of(row)._asdict()]
        digest = scored.tokens_digest(_fed(self._trainer.data_collator, row))
        return [*new, self._own._replace(tokens_sha256=digest)._asdict()]

    def _reload(self) -> bool:
        """Give the trainer its freed reference back, if the checkpoint that it came from is still that model."""
        if not self._is_maker or _is_sharded(trainer := self._trainer):
            return False
        try:
            model = self._load()
        except (OSError, ValueError):  # it was never saved, or has been removed
            return False
        if self._identity.differences(identity_of(model)):
            return False
        fuse_head(trainer, model, settings_of(trainer), stats=False)
        trainer.ref_model = model.to(trainer.accelerator.device).eval()
        return True

    def _score(self, rows: Any) -> list[list[float]]:
        """By the trainer's own method. The ranks share the batches, and all make as many passes."""
        trainer, found = self._trainer, {}
        size = trainer.args.precompute_ref_batch_size or trainer.args.per_device_train_batch_size
        starts, ranks = range(0, len(rows), size), trainer.accelerator.num_processes
        quiet = trainer.args.disable_tqdm or not trainer.accelerator.is_main_process
        for turn in tqdm(range(0, len(starts), ranks), "scoring", unit="batch", delay=1, disable=quiet):
            start = starts[(turn + trainer.accelerator.process_index) % len(starts)]
            batch = _collated(trainer.data_collator, [rows[i] for i in range(len(rows))[start : start + size]])
            values = trainer.compute_ref_log_probs(self._model, trainer._prepare_inputs(batch))
            found[start] = torch.stack(list(values), 1).tolist()
        merged = {start: values for part in gather_object([found]) for start, values in part.items()}
        return [values for start in starts for values in merged[start]]

    def _key(self, rows: Any) -> object:
        return getattr(rows, "_fingerprint", object()), repr(self._trainer.data_collator)

    def _say(self, text: str) -> None:
        if self._trainer.accelerator.is_main_process:
            _logger.warning(f"fastpref: {text}")


def _has_scored_columns(trainer: Any) -> bool:
    """Whether the user's own training rows hold reference log-probs, which the stock trainer would ignore."""
    return (
        kind_of(trainer) == "DPOTrainer"
        and not (trainer.args.precompute_ref_log_probs or trainer._is_vision_dataset)
        and set(_COLUMNS["DPOTrainer"]) <= next(iter(trainer.train_dataset), {}).keys()
    )


def _holds_reference(trainer: Any) -> bool:
    return trainer.ref_model is not None or hasattr(trainer.model, "peft_config")


def _free_reference(trainer: Any) -> None:
    if trainer.ref_model is not None:
        parts, held = set(map(id, trainer.ref_model.modules())), trainer.accelerator._models
        held[:] = [model for model in held if id(model) not in parts]
        trainer.ref_model = None
        gc.collect()  # a model refers to itself through its patched forward
        torch.cuda.empty_cache()


def _is_sharded(trainer: Any) -> bool:
    return bool(trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


def _data_of(trainer: Any) -> dict[str, Any]:
    """Its data sets, under the names that errors give them."""
    if isinstance(held_out := trainer.eval_dataset, dict):
        return {"train": trainer.train_dataset} | {f"eval {key}": rows for key, rows in held_out.items()}
    return {"train": trainer.train_dataset} | ({} if held_out is None else {"eval": held_out})


def _set_data(trainer: Any, sets: dict[str, Any]) -> None:
    trainer.train_dataset, held_out = sets["train"], trainer.eval_dataset
    is_dict = isinstance(held_out, dict)
    trainer.eval_dataset = {key: sets[f"eval {key}"] for key in held_out} if is_dict else sets.get("eval")


def _is_stream(rows: Any) -> bool:
    return isinstance(rows, IterableDataset)


def _is_whole_file(rows: Any, record: scored.Record) -> bool:
    """Without its reference, a row of format 1 has only the digest of its file's tokens to show."""
    ids = (row[f"{part}_ids"] for row in rows for part in ("prompt", "chosen", "rejected"))
    return not _is_stream(rows) and scored.tokens_digest(ids) == record.tokens_sha256


def _without_scores(rows: Any) -> Any:
    return rows.remove_columns([column for column in scored.LOGPROBS if column in next(iter(rows))])


def _collated(collator: Any, rows: list[Row]) -> Any:
    return collator([{name: value for name, value in row.items() if name not in scored.LOGPROBS} for row in rows])


def _fed(collator: Any, row: Row) -> list[Any]:
    """The prompt and the completion of each side, as the model gets them."""
    batch = _collated(collator, [row])
    ids, real, scores = (batch[key].numpy() for key in ("input_ids", "attention_mask", "completion_mask"))
    return [ids[side][(real[side] == 1) & (scores[side] == part)] for side in (0, 1) for part in (0, 1)]


def _is_cut(row: Row, fed: list[Any]) -> bool:
    return list(map(len, fed)) != [len(row[f"{part}_ids"]) for part in ("prompt", "chosen", "prompt", "rejected")]


def _place(name: str, index: int, row: Row) -> str:
    """With a piece of its text, since the data may have been shuffled."""
    return f"Row {index} of the {name} data ({row.get('chosen', row.get('chosen_ids'))!r:.50})"
