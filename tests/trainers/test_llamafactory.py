"""LLaMA-Factory under `fastpref run`, against itself. `.ci/run llamafactory` makes its environment."""

import json

import pytest

from tests.support import frameworks
from tests.support.frameworks import PAIRS, TRAINER, assert_declined, assert_served, write_model, write_rows

pytest.importorskip("llamafactory")
pytestmark = pytest.mark.slow
LORA = {"finetuning_type": "lora", "lora_rank": 4}
SERVED = {
    "dpo": {"pref_ftx": 0.1},
    "dpo_lora": LORA | {"ld_alpha": 0.5, "dataset": "chats"},
    "dpo_no_pack": LORA,
    "orpo": {"pref_loss": "orpo"},
    "simpo": LORA | {"pref_loss": "simpo"},
    "kto": LORA | {"stage": "kto", "dataset": "rows", "pref_ftx": 0.1},
    "rm": {"stage": "rm"},
    "rm_lora": LORA | {"stage": "rm"},
    "rm_no_pack": {"stage": "rm"},
}
DECLINED = {"sft": {"stage": "sft", "dataset": "texts"}}
ON_PADDING = ("logits/",)  # the stock trainer takes these over prompts and padding too


def common(folder):
    write_rows(folder / "pairs.jsonl", [row | {"history": [["Hello.", "Good day."]]} for row in PAIRS])
    write_rows(folder / "rows.jsonl", [row | {"good": n % 3 > 0} for n, row in enumerate(PAIRS)])
    asked = {"prompt": "prompt", "query": None}
    pairs = {
        "file_name": "pairs.jsonl",
        "ranking": True,
        "columns": asked | {"chosen": "chosen", "rejected": "rejected"},
    }
    sets = {
        "pairs": pairs,
        "chats": pairs | {"columns": pairs["columns"] | {"history": "history"}},
        "rows": {"file_name": "rows.jsonl", "columns": asked | {"response": "chosen", "kto_tag": "good"}},
        "texts": {"file_name": "rows.jsonl", "columns": asked | {"response": "chosen"}},
    }
    (folder / "dataset_info.json").write_text(json.dumps(sets), encoding="utf-8")
    own = {"stage": "dpo", "do_train": True, "finetuning_type": "full", "template": "default", "val_size": 4}
    paths = {"model_name_or_path": write_model(folder / "model"), "dataset_dir": str(folder), "dataset": "pairs"}
    return TRAINER | own | paths


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    base = common(folder := tmp_path_factory.mktemp("llamafactory"))
    configs = {name: base | changes for name, changes in (SERVED | DECLINED).items()}
    imports = "import llamafactory.train.tuner, llamafactory.train.dpo.trainer, llamafactory.train.kto.trainer"
    return frameworks.train_all(folder, imports, lambda name: ["llamafactory.cli", "train"], configs)


@pytest.mark.parametrize("name", SERVED)
def test_three_steps_log_the_same(runs, name):
    assert_served(*runs[name], packed="no_pack" not in name, but=ON_PADDING)


def test_another_stage_runs_as_stock(runs):
    assert_declined(*runs["sft"], "serves dpo, kto and rm")


@pytest.mark.launcher
@pytest.mark.parametrize("name", ["dpo_lora", "rm"])
def test_its_command_in_two_processes(tmp_path, name):
    config = common(tmp_path) | SERVED[name] | {"ddp_backend": "gloo"}
    two = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"}
    runs = frameworks.train_by_command(tmp_path, lambda file: ["llamafactory-cli", "train", file], config, **two)
    assert_served(*runs, but=ON_PADDING)
