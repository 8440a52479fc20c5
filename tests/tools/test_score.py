"""`fastpref score` and `fastpref evaluate`."""

import datetime
import gzip
import io
import json
import math
import os
import shutil
import signal
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers

import fastpref
from fastpref import hf
from fastpref._tools.cli import main
from fastpref._tools.score.journal import Journal
from fastpref._tools.score.report import Summary
from fastpref._tools.score.scorer import Scorer
from fastpref._tools.tiny import byte_tokenizer
from tests.support.forks import forked, two_ranks
from tests.support.helpers import ROOT, assert_values, torchrun
from tests.support.models import tiny, tiny_llava, with_lora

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


def summed_logps(model):
    def summed(ids, first):
        logps = model(input_ids=ids).logits[0, -ids.shape[1] : -1].log_softmax(-1).gather(1, ids[0, 1:, None])
        return logps[max(first - 1, 0) :].sum()

    return summed


def assert_logps(scored, model, rows=ROWS):
    assert_values(columns(scored), one_by_one(summed_logps(model), rows))
    assert repr([dict(list(row.items())[:-3]) for row in scored]) == repr(rows)


def test_log_probs_beside_each_row_s_own_columns(model):
    write(ROWS + ODD_ROWS)
    assert_logps(scored := score(), model, ROWS + ODD_ROWS)
    record = {"format_version": 2, "model": "model", "tokenizer": "model", "dtype": "float32"}
    assert all(row["fastpref_logps"].items() >= record.items() for row in scored)
    assert sorted(path.name for path in Path().iterdir()) == ["model", "out.jsonl", "rows.jsonl"]


def base():
    return transformers.AutoModelForCausalLM.from_pretrained("model")


def with_added_tokens():
    (wider := base()).resize_token_embeddings(320)  # more than the tokenizer has
    return with_lora(wider, modules_to_save=["embed_tokens", "lm_head"])


def llava():
    config = tiny_llava()[0].config
    config.text_config.update({"vocab_size": 259, "max_position_embeddings": 100})
    config.image_token_index = 258
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def adapted_llava():
    store(llava(), "llava")
    return with_lora(transformers.AutoModelForImageTextToText.from_pretrained("llava"))


ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 2.0}
OTHERS = {
    "LoRA": lambda: with_lora(base()),
    "DoRA": lambda: with_lora(base(), use_dora=True),
    "activated LoRA": lambda: with_lora(base(), alora_invocation_tokens=byte_tokenizer().encode("name")),
    "added tokens": with_added_tokens,
    "virtual tokens": lambda: peft.get_peft_model(
        base(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ).eval(),
    "vision": llava,
    "vision with LoRA": adapted_llava,
    "recurrent": lambda: tiny("mamba", vocab_size=258, max_position_embeddings=100),
    "long rope": lambda: tiny(
        vocab_size=258, max_position_embeddings=100, rope_scaling=ROPE | {"original_max_position_embeddings": 20}
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*without shared prompts")
@pytest.mark.parametrize("kind", OTHERS)
def test_other_language_models(kind, capsys):
    other, line = store(OTHERS[kind](), "other"), LINE.replace("model", "other")
    assert_logps(score(line=line), other)
    score(line=line)
    assert "already holds" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["own", "classifier", "adapter"])
def test_rewards(kind):
    reward = hf.RewardModel(with_lora(base()) if kind == "adapter" else base())
    (reward.export if kind == "classifier" else reward.save_pretrained)("reward")
    write(ROWS + ODD_ROWS)
    scored = score("" if kind == "adapter" else "--tokenizer model", LINE.replace("model", "reward"))
    assert_values(columns(scored, REWARDS), one_by_one(lambda ids, first: reward(ids), ROWS + ODD_ROWS))


def test_a_prompt_under_another_name(model, capsys):
    asked = [{"question": row["prompt"], "chosen": row["chosen"], "rejected": row["rejected"]} for row in ROWS[1:]]
    write(asked)
    assert "prompt in 'question', which would be ignored. Name it with --prompt-column" in refusal(capsys)
    assert "has no column 'query'" in refusal(capsys, "--prompt-column query")
    assert_logps(score("--prompt-column question"), model, [row | {"prompt": row["question"]} for row in asked])
    assert "prompt" not in score("--prompt-column= --overwrite")[0]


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
    assert "these scores are not in it" in refusal(capsys, f"--out {shutil.copy('rows.jsonl', 'other.jsonl')}")
    write(ROWS)
    edit("model/config.json", rms_norm_eps=0.1)
    assert "config was 'rms_norm_eps=1e-06' and is 'rms_norm_eps=0.1'" in refusal(capsys)
    retrained = store(tiny(vocab_size=258, max_position_embeddings=100))
    assert "weights was" in refusal(capsys)
    assert_logps(score("--overwrite"), retrained)


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_bytes()) | changes))


@pytest.mark.slow
def test_an_adapter_s_settings_count(capsys):
    with_lora(base()).save_pretrained("other")
    score(line=(line := LINE.replace("model", "other")))
    edit("other/adapter_config.json", lora_alpha=32)
    assert "and is 'lora_alpha=32'" in refusal(capsys, line=line)
    edit("other/adapter_config.json", target_modules=["q_proj", "k_proj"])
    assert "other is not a whole adapter of model" in refusal(capsys, line=line)


def test_no_input_and_no_file_of_the_user_s_is_harmed(capsys):
    os.symlink("rows.jsonl", "soft.jsonl"), os.link("rows.jsonl", "hard.jsonl"), os.mkfifo("pipe.jsonl")
    (own := Path("out.jsonl.partial")).mkdir()
    shutil.copy("rows.jsonl", own / "train.jsonl"), shutil.copy("rows.jsonl", own / "settings.json")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for name in ("rows.jsonl", "soft.jsonl", "hard.jsonl", "model/config.json"):
        assert "is an input" in refusal(capsys, f"--out {name} --overwrite")
    assert "is an input" in refusal(
        capsys, f"--out {own}/train.jsonl --overwrite", LINE.replace("rows.jsonl", own.name)
    )
    assert "is a pipe" in refusal(capsys, "--out pipe.jsonl")
    assert "is a pipe" in refusal(capsys, line=LINE.replace("rows.jsonl", "pipe.jsonl"))
    score("--overwrite")
    assert {path: path.read_bytes() for path in before} == before
    assert sorted(path.name for path in own.iterdir()) == ["settings.json", "train.jsonl"]


def test_a_second_run_on_one_output_stops(capsys):
    with Journal(Path("out.jsonl")).locked():
        assert "Another run is writing out.jsonl" in refusal(capsys, "--overwrite")
        assert "Another run" in refusal(capsys)
    assert not list(Path().glob("out*"))


def test_the_output_has_the_format_of_its_name(capsys):
    for name in ("s.csv", "s.parquet", "s.jsonl.zst"):
        assert "must end in .jsonl" in refusal(capsys, f"--out {name}")
    rows = score()
    for name in ("s.json", "s.jsonl.gz") * 2:
        score(f"--out {name}")
    assert capsys.readouterr().out.count("already holds") == 2
    assert json.loads(Path("s.json").read_bytes()) == rows
    assert gzip.decompress(Path("s.jsonl.gz").read_bytes()) == Path("out.jsonl").read_bytes()


def test_a_huge_text_is_refused_before_it_is_tokenized(capsys, monkeypatch):
    write([ROWS[0] | {"chosen": "many words " * 400_000}])
    monkeypatch.setattr(Scorer, "tokenize", None)
    assert "Row 0 (line 1 of rows.jsonl) has far more tokens than the limit of 100" in refusal(capsys)


def test_rows_of_format_1_are_read_and_can_be_scored_again():
    old = ROOT / "tests" / "stored" / "scored_rows_1"
    rows = hf.load_rows(old / "scored.jsonl")
    pairs = hf.tokenize_pairs(byte_tokenizer(), rows)
    assert torch.equal(torch.stack(hf.stored_logprobs(rows, pairs), 1), columns(rows))
    with pytest.raises(ValueError, match="Row 0 has format 1"):
        hf.stored_logprobs(rows[1:], pairs[1:])
    write(rows)
    again = score("--tokenizer model", LINE.replace("model", str(old)))
    assert_values(columns(again), columns(rows))
    assert again[0]["fastpref_logps"]["format_version"] == 2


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
    assert forked("-c", KILLED_AFTER_ONE_BATCH, *LINE.split(), cwd=tmp_path, check=False).returncode == -signal.SIGKILL
    printed = torchrun("-m", "fastpref", *LINE.split(), cwd=tmp_path).stdout
    assert printed.count("Resuming: 2 of 8") == printed.count("Wrote 8 of 8") == 1
    assert_logps(hf.load_rows("out.jsonl"), model)


def test_dpo_loss_trains_from_the_file(model):
    pairs, losses = hf.tokenize_pairs(byte_tokenizer(), scored := score()[::-2]), []
    reference, optimizer = hf.stored_logprobs(scored, pairs, model), torch.optim.SGD(model.parameters(), 1e-2)
    for _ in range(2):
        losses.append(fastpref.dpo_loss(*hf.pair_logprobs(model, hf.collate_pairs(pairs)), *reference).loss)
        losses[-1].backward()
        optimizer.step()
    assert_values(losses[0], math.log(2))
    assert losses[1] < losses[0] - 0.01
    with pytest.raises(ValueError, match="another model, 'model': it had other weights"):
        hf.stored_logprobs(scored, pairs, model)
    pairs[1]["chosen_ids"][0] += 1
    with pytest.raises(ValueError, match=r"^Row 1 has other tokens now than when it was scored. Run"):
        hf.stored_logprobs(scored, pairs)


def evaluate(flags, name="policy", data="rows.jsonl"):
    assert main(f"evaluate {name} {data} --json found.json --batch-tokens 60 {flags}".split()) == 0
    return json.loads(Path("found.json").read_bytes())


GROUPED = [row | {"kind": "$a_$" if i < 3 else "007"} for i, row in enumerate(ROWS)]
GROUPED.append(GROUPED[-1] | {"chosen": GROUPED[-1]["rejected"]})  # a tie


def test_evaluating_a_policy(model, capsys):
    write(GROUPED)
    policy = store(tiny(vocab_size=258, max_position_embeddings=100), "policy")
    rewards = 0.5 * (one_by_one(summed_logps(policy), GROUPED) - one_by_one(summed_logps(model), GROUPED))
    margins = rewards[:, 0] - rewards[:, 1]
    score()
    for found in (
        evaluate("--beta 0.5 --by kind", data="out.jsonl"),
        evaluate("--beta 0.5 --by kind --reference model"),
    ):
        assert list(found["margins"].values()) == pytest.approx(margins.tolist(), abs=1e-4)
        for part, own in (
            (found, margins),
            (found["groups"]["$a_$"], margins[:3]),
            (found["groups"]["007"], margins[3:]),
        ):
            assert (part["pairs"], part["ties"]) == (len(own), (own == 0).sum())
            expected = (own > 0).float().mean().item(), own.mean().item()
            assert (part["accuracy"], part["mean_margin"]) == pytest.approx(expected, abs=1e-4)
    assert f"{found['accuracy']:.1%}" in capsys.readouterr().out.splitlines()[-1]

    def summed_kl(ids, first):
        p, q = (each(ids).logits[0, first - 1 : -1].double().log_softmax(-1) for each in (policy, model))
        return (p.exp() * (p - q)).sum()

    kl, tokens = (
        one_by_one(each, GROUPED) for each in (summed_kl, lambda ids, first: torch.tensor(ids.numel() - first))
    )
    assert found["kl_per_token"] == pytest.approx((kl.sum() / tokens.sum()).item(), rel=1e-4)
    assert found["groups"]["007"]["kl_per_token"] == pytest.approx((kl[3:].sum() / tokens[3:].sum()).item(), rel=1e-4)
    itself = evaluate("--reference model", "model")
    assert (itself["ties"], itself["kl_per_token"]) == (len(GROUPED), 0)


@pytest.mark.slow
def test_evaluating_a_reward_model():
    pytest.importorskip("matplotlib")
    write(GROUPED)
    (reward := hf.RewardModel(base())).save_pretrained("reward")
    found, rewards = (
        evaluate("--tokenizer model --by kind --plot a.png", "reward"),
        one_by_one(lambda ids, _: reward(ids), GROUPED),
    )
    assert list(found["margins"].values()) == pytest.approx((rewards[:, 0] - rewards[:, 1]).tolist(), abs=1e-5)
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_labels_that_look_alike_are_one_group_on_any_terminal(monkeypatch):
    write([row | {"kind": ("\u00e9", "e\u0301")[i % 2]} for i, row in enumerate(ROWS)])
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert list(evaluate("--reference model --by kind", "model")["groups"]) == ["\u00e9"]


@pytest.mark.slow
@pytest.mark.launcher
def test_two_processes_evaluate_as_one_does(tmp_path):
    write(GROUPED)
    store(tiny(vocab_size=258, max_position_embeddings=100), "policy")
    alone = evaluate("--reference model --by kind")
    line = "evaluate policy rows.jsonl --reference model --by kind --batch-tokens 60 --json both.json"
    assert two_ranks("-m", "fastpref", *line.split(), cwd=tmp_path).count("(all)") == 1
    both = json.loads(Path("both.json").read_bytes())
    assert both["margins"] == pytest.approx(alone["margins"], abs=1e-5)
    assert both["kl_per_token"] == pytest.approx(alone["kl_per_token"])


@pytest.mark.parametrize(("wins", "pairs", "interval"), [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611))])
def test_wilson_s_interval(wins, pairs, interval):
    margins = torch.tensor([1.0] * wins + [-1.0] * (pairs - wins))
    assert Summary.of(margins, None).accuracy_interval == pytest.approx(interval, abs=1e-4)


def test_what_cannot_be_evaluated(capsys):
    def refused(flags):
        return refusal(capsys, flags, "evaluate model")

    assert "Name one with --reference" in refused("rows.jsonl")
    assert "Name the model first" in refusal(capsys, "model", "evaluate rows.jsonl")
    assert "./missing does not exist" in refused("rows.jsonl --reference ./missing")
    assert "expected a number above 0" in refused("rows.jsonl --beta high")
    assert "has no column 'kind'" in refused("rows.jsonl --by kind")
    assert "is an input" in refused("rows.jsonl --reference model --json model/config.json")
    store(tiny(vocab_size=300), "wider")
    assert "different vocabularies" in refused("rows.jsonl --reference wider")
    write([row | {"chosen": " 9"} if row["id"] == "002" else row for row in score()])
    assert "error: Row 2 (line 3 of rows.jsonl) has other tokens now" in refused("rows.jsonl")
