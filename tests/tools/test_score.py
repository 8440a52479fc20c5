"""`fastpref score`."""

import copy
import datetime
import json
import math
import signal
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl

import fastpref
from fastpref import hf
from fastpref._tools.cli import main
from fastpref._tools.score.scorer import Scorer
from fastpref._tools.tiny import byte_tokenizer
from tests.support.helpers import assert_values, python, torchrun
from tests.support.models import tiny, with_lora

ROWS = [
    {"id": f"00{i}", "prompt": "Well, " * i + "name one:", "chosen": f" {i}", "rejected": " no" * i} for i in range(8)
]
ODD_ROWS = [
    {"chosen": "yes", "rejected": "no", "when": "2024-01-02", "n": 2**70},  # nothing in common, and no BOS
    {"prompt": "NA", "chosen": "", "rejected": "true", "n": 1.0},
    {"chosen": [{"role": "user", "content": "1?"}, {"role": "assistant", "content": "007"}]}
    | {"rejected": [{"role": "user", "content": "1?"}, {"role": "assistant", "content": "猫"}]},
]
LOGPS, REWARDS = ("ref_chosen_logps", "ref_rejected_logps"), ("chosen_reward", "rejected_reward")
LINE = "score model rows.jsonl --out out.jsonl --batch-tokens 60"


def store(model, folder="model"):
    model.save_pretrained(folder), byte_tokenizer().save_pretrained(folder)
    return model


def write(rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    write(ROWS)
    return store(tiny(vocab_size=258, max_position_embeddings=100))


def score(flags="", line=LINE):
    assert main(f"{line} {flags}".split()) == 0
    return hf.load_rows("out.jsonl")


def refusal(capsys, flags="", line=LINE):
    with pytest.raises(SystemExit, match="2"):
        main(f"{line} {flags}".split())
    return capsys.readouterr().err.splitlines()[-1]


def columns(rows, names=LOGPS):
    return torch.tensor([[row[name] for name in names] for row in rows])


def one_by_one(function, rows):
    def value(pair, side):
        return function(torch.tensor([pair["prompt_ids"] + pair[side]]), len(pair["prompt_ids"])).item()

    pairs = hf.tokenize_pairs(byte_tokenizer(), rows)
    return torch.tensor([[value(pair, side) for side in ("chosen_ids", "rejected_ids")] for pair in pairs])


def assert_logps(scored, model, rows=ROWS):
    def summed(ids, first):
        logps = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        return logps[max(first - 1, 0) :].sum()

    assert_values(columns(scored), one_by_one(summed, rows))
    assert repr([dict(list(row.items())[:-3]) for row in scored]) == repr(rows)


def test_log_probs_beside_each_row_s_own_columns(model):
    write(ROWS + ODD_ROWS)
    assert_logps(scored := score(), model, ROWS + ODD_ROWS)
    record = {"format_version": 1, "model": "model", "tokenizer": "model", "dtype": "float32"}
    assert all(row["fastpref_logps"].items() >= record.items() for row in scored)
    assert sorted(path.name for path in Path().iterdir()) == ["model", "out.jsonl", "rows.jsonl"]


@pytest.mark.filterwarnings("ignore:.*without shared prompts")
@pytest.mark.parametrize("kind", ["adapter", "recurrent", "long rope"])
def test_other_language_models(kind):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 2.0}
    make = {
        "adapter": lambda: with_lora(transformers.AutoModelForCausalLM.from_pretrained("model")),
        "recurrent": lambda: tiny("mamba", vocab_size=258, max_position_embeddings=100),
        "long rope": lambda: tiny(
            vocab_size=258, max_position_embeddings=100, rope_scaling=rope | {"original_max_position_embeddings": 20}
        ),
    }
    other = store(make[kind](), "other")
    assert_logps(score(line=LINE.replace("model", "other")), other)


@pytest.mark.parametrize("kind", ["own", "classifier", "adapter"])
def test_rewards(kind):
    load = transformers.AutoModelForCausalLM.from_pretrained
    reward = hf.RewardModel(with_lora(load("model")) if kind == "adapter" else load("model"))
    (reward.export if kind == "classifier" else reward.save_pretrained)("reward")
    write(ROWS + ODD_ROWS)
    scored = score("--tokenizer model", LINE.replace("model", "reward"))
    assert_values(columns(scored, REWARDS), one_by_one(lambda ids, first: reward(ids), ROWS + ODD_ROWS))


def test_parquet_s_own_types(capsys):
    row, line = ROWS[0] | {"day": datetime.date(2024, 1, 2)}, LINE.replace("rows.jsonl", "rows.parquet")
    datasets.Dataset.from_list([row | {"raw": b"\xff"}]).to_parquet("rows.parquet")
    assert "Row 0 has a value of type bytes in 'raw'" in refusal(capsys, line=line)
    datasets.Dataset.from_list([row]).to_parquet("rows.parquet")
    assert score(line=line)[0]["day"] == "2024-01-02"


def test_all_bad_rows_are_reported_before_any_work(capsys):
    write(
        [
            ROWS[0],
            {"chosen": "a"},
            ROWS[0] | {"rejected": "a" * 100},
            ROWS[0] | {"ref_chosen_logps": 0},
            {"id": "Total", "chosen": "", "rejected": ""},
        ]
    )
    message = refusal(capsys)
    assert "Row 1 (line 2 of rows.jsonl) has no column 'rejected'" in message
    assert "Row 2 (line 3 of rows.jsonl) has 110 tokens, more than the limit of 100" in message
    assert "Row 3 (line 4 of rows.jsonl) already has the column 'ref_chosen_logps'" in message
    assert "Row 4 (line 5 of rows.jsonl) has no text" in message
    assert not list(Path().glob("out*"))


def test_overlong_pairs_are_left_out_only_on_request(model, capsys):
    assert "Row 6 (line 7 of rows.jsonl) has 64 tokens" in refusal(capsys, "--max-length 55")
    assert_logps(score("--max-length 55 --skip-overlong"), model, ROWS[:6])
    assert capsys.readouterr().err.count("Left out: Row") == 2


def test_a_model_that_would_give_wrong_numbers_is_refused(model, capsys):
    model.save_pretrained("bare")
    assert "--tokenizer" in refusal(capsys, line=LINE.replace("model", "bare"))
    store(model.model)
    assert "lm_head.weight would be random" in refusal(capsys)
    store(tiny())
    assert "outside the model's 200" in refusal(capsys)
    model.lm_head.weight.data[0] = math.nan
    store(model)
    assert "Row 0 (line 1 of rows.jsonl) has a score that is not finite" in refusal(capsys)
    model.model.norm.weight.data[0] = math.nan
    store(model)
    assert "LlamaForCausalLM gives hidden states that are not finite" in refusal(capsys, "--overwrite")


def test_a_file_is_replaced_only_on_request(capsys):
    first = score()
    assert score() == first
    assert "already holds" in capsys.readouterr().out
    write([row | {"id": "other"} for row in ROWS])
    assert "it has other rows" in refusal(capsys)
    assert "these scores are not in it" in refusal(capsys, "--out rows.jsonl")
    retrained = store(tiny(vocab_size=258, max_position_embeddings=100))
    assert "weights_sha256 was" in refusal(capsys)
    write(ROWS)
    assert_logps(score("--overwrite"), retrained)


@pytest.fixture
def interrupted(monkeypatch):
    """Stops a run in its third batch, and returns the list that counts the pairs of each batch."""
    counts, real = [], Scorer.__call__

    def counting(self, pairs):
        counts.append(len(pairs))
        if len(counts) == 3:
            raise KeyboardInterrupt
        return real(self, pairs)

    monkeypatch.setattr(Scorer, "__call__", counting)
    assert main(LINE.split()) == 130
    assert not Path("out.jsonl").exists()
    return counts


def test_a_resumed_run_scores_only_the_rest(model, interrupted):
    with next(Path("out.jsonl.partial").glob("*.jsonl")).open("a") as journal:
        journal.write('{"7": [-1.0, -2')
    assert_logps(score("--batch-tokens 1000"), model)
    assert interrupted[3:] == [len(ROWS) - sum(interrupted[:2])]


def test_other_settings_do_not_resume(model, interrupted, capsys):
    assert "dtype was 'float32' and is 'bfloat16'" in refusal(capsys, "--dtype bfloat16")
    write(ROWS[::-1])
    assert "tokens_sha256 was" in refusal(capsys)
    assert_logps(score("--overwrite"), model, ROWS[::-1])


KILLED_AFTER_ONE_BATCH = """
import os, signal, sys
from fastpref._tools.cli import main
from fastpref._tools.score.journal import Journal
add = Journal.add
Journal.add = lambda self, scores: (add(self, scores), os.kill(os.getpid(), signal.SIGKILL))
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_two_processes_finish_what_a_killed_one_began(model, tmp_path):
    assert python("-c", KILLED_AFTER_ONE_BATCH, *LINE.split(), cwd=tmp_path, check=False).returncode == -signal.SIGKILL
    printed = torchrun("-m", "fastpref", *LINE.split(), cwd=tmp_path).stdout
    assert printed.count("Resuming: 2 of 8") == printed.count("Wrote 8 of 8") == 1
    assert_logps(hf.load_rows("out.jsonl"), model)


def test_dpo_loss_trains_from_the_file(model):
    batch, losses = hf.collate_pairs(hf.tokenize_pairs(byte_tokenizer(), scored := score())), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    for _ in range(2):
        losses.append(fastpref.dpo_loss(*hf.pair_logprobs(model, batch), *columns(scored).T).loss)
        losses[-1].backward()
        optimizer.step()
    assert_values(losses[0], math.log(2))
    assert losses[1] < losses[0] - 0.01


@pytest.mark.slow
@pytest.mark.parametrize("pack", [False, True])
def test_a_patched_dpo_trainer_trains_from_the_file(model, pack):
    def losses(file, reference, prepare):
        settings = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "optim": "sgd"}
        quiet = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "report_to": []}
        data = datasets.load_dataset("json", data_files=file, split="train")
        arguments = trl.DPOConfig("run", **settings, **quiet)
        trainer = trl.DPOTrainer(
            copy.deepcopy(model), reference, args=arguments, train_dataset=data, processing_class=byte_tokenizer()
        )
        prepare(trainer)
        trainer.train()
        return torch.tensor([entry["loss"] for entry in trainer.state.log_history[:3]])

    write([*ROWS[:7], {"id": "8", "prompt": "", "chosen": "yes", "rejected": "no"}])
    score()
    unrelated = tiny(vocab_size=258)  # the losses agree only if the file is used in its place
    ours = losses("out.jsonl", unrelated, lambda trainer: fastpref.trl.patch(trainer, pack=pack))
    assert_values(ours, losses("rows.jsonl", copy.deepcopy(model), lambda trainer: None), 1e-3)
