"""Scored rows under a sharded reference. `trainings.py` runs this in each of its strategies."""

import datasets
import torch

import fastpref
from fastpref._tools.score.scorer import Scorer, Source
from fastpref._tools.tiny import byte_tokenizer
from fastpref.hf._data.scored import LOGPROBS, row_digest
from tests.support.trainers import ROWS, assert_same_logs, logs_of


def scored_rows(model, scratch):
    """As the command would write them, which cannot run inside a process group."""
    byte_tokenizer().save_pretrained(own := scratch / f"tokenizer {torch.distributed.get_rank()}")
    scorer = Scorer(Source(str(model), str(own), None, None, False))
    pairs, record = [scorer.tokenize(row, find_prompt=True) for row in ROWS], scorer.record()
    return [
        row | dict(zip(LOGPROBS, [*values, record._replace(tokens_sha256=row_digest(*pair))._asdict()], strict=True))
        for row, pair, values in zip(ROWS, pairs, scorer(pairs).tolist(), strict=True)
    ]


def check(make_trainer, rows, stock):
    """Only the row without a score is scored again, by the one rank that has a batch and the other that has none."""
    rows = [rows[0] | {"ref_chosen_logps": None}, *rows[1:]]
    trainer = fastpref.trl.patch(make_trainer(rows=datasets.Dataset.from_list(rows)), pack=True)
    assert trainer.ref_model is None
    assert [bool(record["tokenizer"]) for record in trainer.train_dataset["fastpref_logps"]] == [False] + [True] * 7
    assert_same_logs(logs_of(trainer), stock)
