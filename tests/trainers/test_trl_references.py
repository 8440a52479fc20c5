"""Reference log-probs that are computed ahead of the training."""

import datasets
import pytest
import torch

import fastpref
from tests.support.trainers import ROWS, assert_same_logs, build, logs_of

pytestmark = pytest.mark.slow
COLUMNS = ["ref_chosen_logps", "ref_rejected_logps"]


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(("kind", "lora"), [("DPO", None), ("DPO", {}), ("KTO", None)])
def test_precomputed_values_come_from_the_policy_s_path(tmp_path, kind, lora, pack):
    settings = {"dtype": torch.bfloat16, "bf16": True, "learning_rate": 0.0, "precompute_ref_log_probs": True}
    logs = logs_of(fastpref.trl.patch(build(kind, tmp_path, lora=lora, **settings), pack=pack))
    rewards = [value for entry in logs for name, value in entry.items() if name.endswith("rewards/chosen")]
    assert len(rewards) == 4
    assert max(map(abs, rewards)) < 1e-5


def test_our_values_and_trl_s_are_cached_apart(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "rows")

    def trainer():
        rows = datasets.load_from_disk(tmp_path / "rows")
        return build("DPO", tmp_path, rows=rows, dtype=torch.bfloat16, precompute_ref_log_probs=True)

    def values(built):
        return list(built.train_dataset["ref_chosen_logps"])

    stock, ours = values(trainer()), values(fastpref.trl.patch(trainer()))
    assert ours != stock
    assert ours == pytest.approx(stock, rel=0.01)
    assert (values(trainer()), values(fastpref.trl.patch(trainer()))) == (stock, ours)


def test_patching_after_training_keeps_the_first_reference(tmp_path):
    trainer = fastpref.trl.patch(build("DPO", tmp_path, precompute_ref_log_probs=True))
    before = list(trainer.train_dataset["ref_chosen_logps"])
    trainer.train()
    assert list(fastpref.trl.patch(trainer, pack=True).train_dataset["ref_chosen_logps"]) == before


@pytest.fixture
def scored(tmp_path):
    """The rows, with the reference log-probs that the stock trainer finds."""
    rows = build("DPO", tmp_path, precompute_ref_log_probs=True).train_dataset
    return rows.select_columns([*ROWS[0], *COLUMNS]).to_list()


def test_training_from_the_data_set_s_columns(tmp_path, scored):
    trainer = build("DPO", tmp_path, rows=datasets.Dataset.from_list(scored))
    fastpref.trl.patch(fastpref.trl.patch(trainer), pack=True)
    assert trainer.ref_model is None
    assert_same_logs(logs_of(trainer), logs_of(build("DPO", tmp_path)))


def test_a_stream_of_scored_rows(tmp_path, scored):
    def stream(rows):
        return build("DPO", tmp_path, rows=datasets.Dataset.from_list(rows).to_iterable_dataset())

    patched = fastpref.trl.patch(stream(scored))
    assert patched.ref_model is None
    assert_same_logs(logs_of(patched), logs_of(stream(ROWS)))


def test_columns_that_cannot_be_right_are_refused(tmp_path, scored):
    def patch(rows, held_out=None, **settings):
        trainer = build("DPO", tmp_path, rows=datasets.Dataset.from_list(rows), **settings)
        if held_out:
            trainer.eval_dataset = trainer.eval_dataset.remove_columns(COLUMNS)
        fastpref.trl.patch(trainer)

    with pytest.raises(ValueError, match=r"Row 1 of the train data has 3\d tokens.*max_length=30"):
        patch(scored, max_length=30)
    with pytest.raises(ValueError, match="Row 2 of the train data has ref_chosen_logps=None"):
        patch([*scored[:2], scored[2] | {"ref_chosen_logps": None}, *scored[3:]])
    with pytest.raises(ValueError, match="the eval rows do not"):
        patch(scored, held_out="unscored")
    with pytest.raises(ValueError, match="format_version 2"):
        patch([row | {"fastpref_logps": {"format_version": 2}} for row in scored])
    with pytest.raises(ValueError, match="ld_alpha"):
        patch(scored, ld_alpha=0.5)


def test_a_release_that_tokenizes_a_row_differently_is_refused(tmp_path, scored, monkeypatch):
    monkeypatch.setattr("trl.__version__", "1.14.1")
    rows = datasets.Dataset.from_list([row | {"fastpref_logps": {"format_version": 1}} for row in scored])
    fastpref.trl.patch(build("DPO", tmp_path, rows=rows))
    trainer = build("DPO", tmp_path, rows=rows)
    trainer.train_dataset = trainer.train_dataset.map(lambda row: {"chosen_ids": row["chosen_ids"][1:]})
    with pytest.raises(ValueError, match=r"tokenizes row 0 of the train data differently.*1\.14\.2"):
        fastpref.trl.patch(trainer)
