"""Each example for a step or two: on its own model and data, and on a user's."""

import json
import runpy
import shutil
import sys

import pytest
import torch

from fastpref._tools.tiny import byte_tokenizer, random_llama
from tests.support.helpers import ROOT

PAIRS = [
    {
        "chosen": f"Human: {i}?\nAssistant: yes",
        "rejected": f"Human: {i}?\nAssistant: no" + "!" * 40 * i,
        "a": 4,
        "b": 1.5,
    }
    for i in range(8)
]


@pytest.fixture
def example(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    def run(name, flags):
        monkeypatch.setattr(sys, "argv", [name, *flags.split()])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    yield run
    shutil.rmtree(tmp_path / "outputs", ignore_errors=True)  # gigabytes, with the real models


def own(folder, rows):
    random_llama().save_pretrained(folder / "model")
    byte_tokenizer().save_pretrained(folder / "model")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "--model model --data json --data-files rows.jsonl"


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "flags", "plot"),
    [
        ("dpo_sentiment", "--beta 0.1 --pairs 2 --held-out 1 --new-tokens 4", "dpo/reward_against_kl.png"),
        ("reward_model", "--pairs 2 --held-out 4", "reward_model/margins.png"),
        ("rlpr", "--questions 2 --prompts 1 --rollouts 2 --new-tokens 16", "rlpr/reward.png"),
    ],
)
def test_the_default_model_and_data(example, tmp_path, name, flags, plot):
    assert "nan" not in example(name, f"--steps 1 {flags}")
    assert (tmp_path / "outputs" / plot).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_dpo_learns_a_user_s_whole_dialogues(example, tmp_path):
    out = example("dpo_sentiment", f"{own(tmp_path, PAIRS)} --steps 3 --lr 1e-3 --max-length 250")
    assert "Left out 2 of 8 pairs" in out
    assert "Before training: reward 0.50" in out
    assert all(f"beta {beta}: reward 1.00" in out for beta in (0.1, 0.5, 2.5))


@pytest.mark.slow
def test_the_reward_model_learns_a_user_s_rated_pairs(example, tmp_path):
    out = example("reward_model", f"{own(tmp_path, PAIRS)} --steps 4 --lr 1e-3 --ratings a b")
    assert "reloaded model, on 1 pairs: 1.00" in out


@pytest.mark.slow
def test_ratings_may_be_text_in_a_csv_file(example, tmp_path):
    own(tmp_path, [])
    lines = ["chosen,rejected,a,b", *(f"00{i} yes,00{i} no,4,1.5" for i in range(8))]
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    flags = "--model model --data rows.csv --steps 4 --lr 1e-3 --ratings a b"
    assert "reloaded model, on 1 pairs: 1.00" in example("reward_model", flags)
    (tmp_path / "rows.csv").write_text("\n".join([*lines, "x,y,NaN,1"]))
    with pytest.raises(SystemExit, match="Row 8 needs a number in 'a'"):
        example("reward_model", flags)


@pytest.mark.slow
def test_a_resumed_rlpr_run_equals_an_unbroken_one(example, tmp_path):
    flags = own(tmp_path, [{"question": f"{i}+1?", "answer": f"00{i + 1}"} for i in range(3)]) + " --new-tokens 4"
    example("rlpr", f"{flags} --steps 4 --out whole")
    example("rlpr", f"{flags} --steps 2 --out parts")
    with pytest.raises(SystemExit, match="exists: add --resume"):
        example("rlpr", f"{flags} --steps 4 --out parts")
    example("rlpr", f"{flags} --steps 4 --out parts --resume")
    whole, parts = (torch.load(tmp_path / name / "checkpoint.pt") for name in ("whole", "parts"))
    for name in ("filter", "scorer", "history"):
        assert whole[name] == parts[name]
    torch.testing.assert_close(whole["optimizer"]["state"], parts["optimizer"]["state"], rtol=1e-4, atol=1e-12)
    torch.testing.assert_close(whole["model"], parts["model"])


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"good": "a", "rejected": "b"}], "no column 'chosen'"),
        ([*PAIRS, {"chosen": None, "rejected": "b"}], "Row 8 has None in 'chosen'"),
        ([row | {"prompt": [{"role": "user", "content": "Hi"}]} for row in PAIRS], "Row 0 .* prompt"),
        (PAIRS[:3], "at least 5 usable rows, got 3"),
        ([], "has no rows"),
    ],
)
def test_bad_data_is_named(example, tmp_path, rows, cause):
    with pytest.raises(SystemExit, match=cause):
        example("reward_model", own(tmp_path, rows))
