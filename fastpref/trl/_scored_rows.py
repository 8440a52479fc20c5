"""A `DPOTrainer` that trains from the reference log-probs in its rows, each of which must first prove that it fits.

A row fits if its record names the trainer's reference and the tokens that the trainer's own collator makes of it. Other
rows are scored again by that reference, which is loaded once more if it has been freed, or else they are an error.
"""

import gc
import logging
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from accelerate.utils import broadcast_object_list, gather_object
from tqdm import tqdm

from fastpref._trainers.seams import around
from fastpref.hf._adapter import Identity, ModelHandle, identity_of, parameters_sha256, scored
from fastpref.trl._fused_head import fuse_head
from fastpref.trl._settings import settings_of

Row = Mapping[str, Any]
_STREAM_ROWS = 1000  # of a stream, these are checked ahead, and every row as it is read
_TRIAL_ROWS = 16
_NOISE = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}  # in nats, over the root of a completion's length
_logger = logging.getLogger(__name__)


class _Proof(NamedTuple):
    """What every row must show."""

    collator: Any
    identity: Identity | None  # of the reference
    trusting: bool  # whether the user has vouched for rows that cannot name their model

    def fault(self, row: Row) -> str | None:
        record = scored.Record.of(row)
        if not scored.has_logprobs(row):
            return f"has no log-probs in {scored.LOGPROBS.chosen} and {scored.LOGPROBS.rejected}"
        fed = _fed(self.collator, row)
        if record.identity is None:
            if _is_cut(row, fed):
                return "is cut to the trainer's max_length, but its log-probs are of the whole"
            return None if self.trusting else "has no digest of its own tokens"
        if found := self.identity and record.identity.differences(self.identity):
            return f"was scored by another model, with {', '.join(found)}"
        if record.tokens_sha256 != scored.tokens_digest(fed):
            cause = "is cut to the trainer's max_length, so it " if _is_cut(row, fed) else ""
            return f"{cause}has other tokens now than when it was scored"
        return None

    def require(self, name: str, row: Row, index: int) -> bool:
        if fault := _named(self.fault, name, index, row):
            raise ValueError(
                f"{_name(name, index, row)} {fault}, and the reference that would score it again is not at hand. Run "
                "`fastpref score` on these rows, or patch a new trainer with reference='model'."
            )
        return True


class ScoredRows:
    """Kept on its trainer, since it remembers the reference that the trainer lets go of."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._checked = trainer, set[object]()
        model, adapter = self._model, None
        if trainer.ref_model is None and "ref" in getattr(model, "peft_config", ()):
            adapter = "ref"  # TRL's copy of the adapter that the policy began with
        (identity,) = broadcast_object_list([identity_of(model, adapter)])  # only rank 0 may have loaded the weights
        core, args = ModelHandle.of(model).core, trainer.args
        dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else str(core.dtype).removeprefix("torch.")
        self._own = scored.Record(scored.FORMAT_VERSION, core.name_or_path, "", dtype, *identity)
        options = {"dtype": core.dtype, "attn_implementation": core.config._attn_implementation}
        self._load = partial(type(core).from_pretrained, core.name_or_path, **options)
        self._wanted: Identity | None = identity
        self._identity: Identity = identity
        self._trusting = self.in_use = False

    def adopt(self, *, trusting: bool) -> bool:
        """Make the trainer's rows fit. False if that cannot be done ahead, so that its reference must stay."""
        trainer, held_out = self._trainer, self._trainer.eval_dataset
        first = _named(scored.Record.of, "train", 0, next(iter(trainer.train_dataset)))
        self._wanted, self._trusting = first.identity if trusting else self._identity, trusting
        self._checked.clear()
        sets = {"train": trainer.train_dataset}
        sets |= {f"eval {key}": rows for key, rows in held_out.items()} if isinstance(held_out, dict) else {}
        sets |= {} if held_out is None or isinstance(held_out, dict) else {"eval": held_out}
        faults = {name: self._faults(name, rows) for name, rows in sets.items()}
        blocked = [name for name, rows in sets.items() if faults[name] and (_is_stream(rows) or not self._can_score)]
        stays = bool(blocked) and self._has_reference
        if stays:
            index, fault = next(iter(faults[blocked[0]].items()))
            self._say(f"Row {index} of the {blocked[0]} data {fault}, so the reference model scores every batch.")
            sets = {name: _without_scores(rows) for name, rows in sets.items()}
        else:
            sets = {name: self._mended(name, rows, faults[name]) for name, rows in sets.items()}
        trainer.train_dataset = sets.pop("train")
        is_dict = isinstance(held_out, dict)
        trainer.eval_dataset = dict(zip(held_out, sets.values(), strict=True)) if is_dict else sets.get("eval")
        trainer.precompute_ref_logps = self.in_use = not stays
        around(trainer, "_get_dataloader", _checked_loader)
        around(trainer, "evaluate", _evaluate)
        around(trainer, "evaluation_loop", _evaluation_loop)
        return self.in_use

    def checked(self, name: str, rows: Any) -> Any:
        """For rows that are about to be used, whenever they reached the trainer."""
        if _is_stream(rows):
            return rows.filter(partial(self._proof.require, name), with_indices=True)
        return rows if self._key(rows) in self._checked else self._mended(name, rows, self._faults(name, rows))

    @property
    def _model(self) -> Any:
        return self._trainer.model if self._trainer.ref_model is None else self._trainer.ref_model

    @property
    def _proof(self) -> _Proof:
        return _Proof(self._trainer.data_collator, self._wanted, self._trusting)

    @property
    def _made_the_rows(self) -> bool:
        """Whether the trainer's reference is the model that the rows stand for."""
        return self._wanted is not None and not self._wanted.differences(self._identity)

    @property
    def _has_reference(self) -> bool:
        return self._made_the_rows and (self._trainer.ref_model is not None or hasattr(self._model, "peft_config"))

    @property
    def _can_score(self) -> bool:
        """A sharded policy cannot run before its training starts, with or without its adapter."""
        trainer = self._trainer
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        return self._has_reference and (trainer.ref_model is not None or not is_sharded)

    def _faults(self, name: str, rows: Any) -> dict[int, str]:
        """What is wrong with each row that does not fit. Rows of another model are an error."""
        proof, faults, trials = self._proof, {}, defaultdict[scored.Record, dict[int, Row]](dict)
        for index, row in enumerate(islice(rows, _STREAM_ROWS) if _is_stream(rows) else rows):
            fault, maker = _named(proof.fault, name, index, row), scored.Record.of(row).maker
            is_coarser = _NOISE.get(maker.dtype, 0) > _NOISE.get(self._own.dtype, 1)
            if not fault and is_coarser and self._has_reference and not self._trusting:
                fault = f"was scored in {maker.dtype}, and the trainer computes in {self._own.dtype}"
            if fault:
                faults[index] = fault
            is_unknown = maker.identity is None or self._wanted is None or maker.identity.differences(self._wanted)
            if is_unknown and scored.has_logprobs(row) and len(trials[maker]) < _TRIAL_ROWS:
                trials[maker][index] = row
        for maker, sample in trials.items():
            if self._trusting and maker.format_version == 1:
                _require_whole_file(name, rows, maker, sample)
            elif self._has_reference and not self._trusting and not self._gives_these_scores(maker, sample.values()):
                index, row = next(iter(sample.items()))
                found = maker.identity and maker.identity.differences(self._identity)
                raise ValueError(
                    f"{_name(name, index, row)} was scored by {maker.model or 'a model'!r}, which is not the trainer's "
                    f"reference: it had {', '.join(found or ['other log-probs'])}. If that is meant, patch with "
                    "reference='stored'. To ignore the stored scores, patch with reference='model'."
                )
        return faults

    def _gives_these_scores(self, maker: scored.Record, sample: Iterable[Row]) -> bool:
        """A record that does not name the reference may still be of it: with its adapter merged, for example."""
        if self._can_score:
            rows = [row for row in sample if not _is_cut(row, _fed(self._trainer.data_collator, row))]
            errors = [
                abs(value - row[column]) / max(len(row[f"{side}_ids"]), 1) ** 0.5
                for row, values in zip(rows, self._score(rows), strict=True)
                for side, column, value in zip(("chosen", "rejected"), scored.LOGPROBS, values, strict=False)
            ]
            noise = max(_NOISE.get(dtype, _NOISE["bfloat16"]) for dtype in (maker.dtype, self._own.dtype))
            if statistics.median(errors) <= noise if errors else maker.format_version == 0:
                return True
        if maker.format_version != 1 or maker.dtype not in _NOISE:
            return maker.format_version == 0 and not self._can_score  # nothing is known, and the columns go unused
        (digest,) = broadcast_object_list([parameters_sha256(self._model, getattr(torch, maker.dtype))])
        return bool(digest == maker.weights)

    def _mended(self, name: str, rows: Any, faults: dict[int, str]) -> Any:
        if faults and not self._has_reference and self._reload():
            try:
                return self._mended(name, rows, self._faults(name, rows))
            finally:
                self._trainer.ref_model = None
                gc.collect()
        if faults and (not self._can_score or not hasattr(rows, "add_column") or _is_stream(rows)):
            for index, row in enumerate(islice(rows, max(faults) + 1)):
                self._proof.require(name, row, index)
        elif faults:
            index, fault = next(iter(faults.items()))
            self._say(f"The reference scores {len(faults)} of the {len(rows)} {name} rows again: row {index} {fault}.")
            new, columns = dict(zip(faults, self._score(rows.select(faults)), strict=True)), list[list[Any]]()
            for index, row in enumerate(rows):
                own = self._own._replace(tokens_sha256=scored.tokens_digest(_fed(self._trainer.data_collator, row)))
                values = new.get(index) or [float(row[column]) for column in scored.LOGPROBS[:2]]
                columns.append([*values, (own if index in new else scored.Record.of(row))._asdict()])
            rows = _without_scores(rows)
            for column, cells in zip(scored.LOGPROBS, zip(*columns, strict=True), strict=True):
                rows = rows.add_column(column, list(cells))
        self._checked.add(self._key(rows))
        return rows

    def _reload(self) -> bool:
        """Give the trainer its freed reference back, if the checkpoint that it came from is still that model."""
        trainer = self._trainer
        if not self._made_the_rows or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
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
            batch = trainer.data_collator([_unscored(rows[i]) for i in range(start, min(start + size, len(rows)))])
            values = trainer.compute_ref_log_probs(self._model, trainer._prepare_inputs(batch))
            found[start] = torch.stack(list(values), 1).tolist()
        merged = {start: values for part in gather_object([found]) for start, values in part.items()}
        return [values for start in starts for values in merged[start]]

    def _key(self, rows: Any) -> object:
        return getattr(rows, "_fingerprint", object()), repr(self._trainer.data_collator)

    def _say(self, text: str) -> None:
        if self._trainer.accelerator.is_main_process:
            _logger.warning(f"fastpref: {text}")


def _checked_loader(
    trainer: Any, loader: Callable[..., Any], dataset: Any, description: str, *rest: Any, **named: Any
) -> Any:
    if (own := trainer._fastpref_scored_rows).in_use:
        dataset = own.checked("train" if description == "Training" else "eval", dataset)
    return loader(dataset, description, *rest, **named)


def _evaluate(trainer: Any, evaluate: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """TRL's one switch means both "read the columns" and "compute them for new rows", so it is on only in the loop."""
    trainer.precompute_ref_logps = False
    try:
        return evaluate(*arguments, **named)
    finally:
        trainer.precompute_ref_logps = trainer._fastpref_scored_rows.in_use


def _evaluation_loop(trainer: Any, loop: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    before, trainer.precompute_ref_logps = trainer.precompute_ref_logps, trainer._fastpref_scored_rows.in_use
    try:
        return loop(*arguments, **named)
    finally:
        trainer.precompute_ref_logps = before


def _require_whole_file(name: str, rows: Any, maker: scored.Record, sample: dict[int, Row]) -> None:
    """Without its reference, a row of format 1 has only the digest of its file's tokens to show."""
    index, row = next(iter(sample.items()))
    ids = (each[f"{part}_ids"] for each in rows for part in ("prompt", "chosen", "rejected"))
    if _is_stream(rows) or scored.tokens_digest(ids) != scored.Record.of(row).tokens_sha256:
        raise ValueError(
            f"{_name(name, index, row)} is of format 1, which can prove its tokens only as a whole, unchanged file. "
            f"Run `fastpref score {maker.model}` on that file."
        )


def _fed(collator: Any, row: Row) -> list[Any]:
    """The prompt and the completion of each side, as the model gets them."""
    batch = collator([_unscored(row)])
    ids, real, scores = (batch[key].numpy() for key in ("input_ids", "attention_mask", "completion_mask"))
    return [ids[side][(real[side] == 1) & (scores[side] == part)] for side in (0, 1) for part in (0, 1)]


def _is_cut(row: Row, fed: list[Any]) -> bool:
    return list(map(len, fed)) != [len(row[f"{part}_ids"]) for part in ("prompt", "chosen", "prompt", "rejected")]


def _is_stream(rows: Any) -> bool:
    import datasets

    return isinstance(rows, datasets.IterableDataset)


def _unscored(row: Row) -> Row:
    return {name: value for name, value in row.items() if name not in scored.LOGPROBS}


def _without_scores(rows: Any) -> Any:
    return rows.remove_columns([column for column in scored.LOGPROBS if column in next(iter(rows))])


def _named(function: Callable[[Row], Any], name: str, index: int, row: Row) -> Any:
    try:
        return function(row)
    except ValueError as error:
        raise ValueError(f"{_name(name, index, row)} {error}") from error


def _name(name: str, index: int, row: Row) -> str:
    """With a piece of its text, since the data may have been shuffled."""
    return f"Row {index} of the {name} data ({row.get('chosen', row.get('chosen_ids'))!r:.50})"
