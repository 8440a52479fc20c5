"""LLaMA-Factory under `fastpref run`, against itself. `.ci/run llamafactory` makes its environment."""

import json

import pytest

from tests.support import frameworks
from tests.support.frameworks import PAIRS, TRAINER, assert_declined, assert_served, write_model, write_rows

pytest.importorskip("llamafactory")
pytestmark = pytest.mark.slow
LORA = {"finetuning_type": "lora", "lora_rank": 4}
KTO = {"stage": "kto", "dataset": "rows"}
SERVED = {
    "dpo": {"pref_ftx": 0.1},
    "dpo_lora": LORA | {"ld_alpha": 0.5, "dataset": "chats"},
    "dpo_no_pack": LORA,
    "orpo": {"pref_loss": "orpo"},
    "simpo_unpadded": LORA | {"pref_loss": "simpo", "dataset": "long", "cutoff_len": 24},
    "kto": KTO | LORA | {"pref_ftx": 0.1},
    "rm": {"stage": "rm"},
    "rm_lora": LORA | {"stage": "rm"},
    "rm_no_pack": {"stage": "rm"},
}
DECLINED = {"sft": {"stage": "sft", "dataset": "texts"}}
VISION = LORA | {"model_name_or_path": "qwen2_5_vl", "template": "qwen2_vl"}
OPTIONS = {  # what people's files set
    "kto_no_pack": KTO | {"kto_chosen_weight": 2.0},
    "softcap_no_pack": {"model_name_or_path": "gemma2", "flash_attn": "disabled"},
    "bias_no_pack": LORA | {"model_name_or_path": "phi", "lora_target": "q_proj,lm_head"},
    "neftune_no_pack": LORA | {"neftune_noise_alpha": 5.0, "lora_dropout": 0.1},
    "smoothed": {"dpo_label_smoothing": 0.1, "pref_bco_weight": 0.2, "label_smoothing_factor": 0.1, "save_steps": 1},
    "resumed": {"dpo_label_smoothing": 0.1, "resume_from_checkpoint": "smoothed/stock/out/checkpoint-1"},
    "ipo": {"pref_loss": "ipo", "finetuning_type": "freeze", "freeze_trainable_layers": 1, "packing": True},
    "dora": LORA | {"use_dora": True, "additional_target": "lm_head", "upcast_lmhead_output": True},
    "other_reference": LORA | {"ref_model": "gemma2", "disable_gradient_checkpointing": True, "flash_attn": "disabled"},
    "experts": {"model_name_or_path": "mixtral", "moe_aux_loss_coef": 0.1},
    "rm_experts": {"model_name_or_path": "mixtral", "moe_aux_loss_coef": 0.1, "stage": "rm"},
    "images": VISION | {"dataset": "pictures"},
    "images_trained": VISION | {"finetuning_type": "full", "freeze_multi_modal_projector": False},
    "vision_on_text": VISION,
    "vision_kto": VISION | KTO,
    "images_rm": VISION | {"dataset": "pictures", "stage": "rm"},
    "hybrid_on_text": VISION | {"model_name_or_path": "qwen3_5", "template": "qwen3_5_nothink"},
}


def common(folder):
    write_rows(folder / "pairs.jsonl", [row | {"history": [["Hello.", "Good day."]]} for row in PAIRS])
    write_rows(folder / "rows.jsonl", [row | {"good": n % 3 > 0} for n, row in enumerate(PAIRS)])
    write_rows(folder / "long.jsonl", [{name: text * 9 for name, text in row.items()} for row in PAIRS])
    shown = [row | {"prompt": f"<image>{row['prompt']}", "images": [f"{n % 2}.png"]} for n, row in enumerate(PAIRS)]
    write_rows(folder / "pictures.jsonl", shown)
    asked = {"prompt": "prompt", "query": None}
    pairs = {
        "file_name": "pairs.jsonl",
        "ranking": True,
        "columns": asked | {"chosen": "chosen", "rejected": "rejected"},
    }
    sets = {
        "pairs": pairs,
        "chats": pairs | {"columns": pairs["columns"] | {"history": "history"}},
        "long": pairs | {"file_name": "long.jsonl"},
        "pictures": pairs | {"file_name": "pictures.jsonl", "columns": pairs["columns"] | {"images": "images"}},
        "rows": {"file_name": "rows.jsonl", "columns": asked | {"response": "chosen", "kto_tag": "good"}},
        "texts": {"file_name": "rows.jsonl", "columns": asked | {"response": "chosen"}},
    }
    (folder / "dataset_info.json").write_text(json.dumps(sets), encoding="utf-8")
    own = {"stage": "dpo", "do_train": True, "finetuning_type": "full", "template": "default", "val_size": 4}
    paths = {"model_name_or_path": write_model(folder / "model"), "dataset_dir": str(folder), "dataset": "pairs"}
    return TRAINER | own | paths


def train_all(folder, changes):
    base = common(folder)
    imports = "import llamafactory.train.tuner, llamafactory.train.dpo.trainer, llamafactory.train.kto.trainer"
    configs = {name: base | own for name, own in changes.items()}
    return frameworks.train_all(folder, imports, lambda name: ["llamafactory.cli", "train"], configs)


def assert_logs_the_same(name, stock, ours):
    """The stock trainer's mean logits cover the padding, which a packed batch does not have."""
    packed = not ("no_pack" in name or "images" in name or name == "rm_experts")
    assert_served(stock, ours, packed=packed, but=("logits/",) if packed and "unpadded" not in name else ())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return train_all(tmp_path_factory.mktemp("llamafactory"), SERVED | DECLINED)


@pytest.fixture(scope="module")
def option_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    for family in ("gemma2", "phi", "mixtral"):
        write_model(folder / family, family)
    for family in ("qwen2_5_vl", "qwen3_5"):
        frameworks.write_vision_model(folder / family, family)
    return train_all(folder, OPTIONS)


@pytest.mark.parametrize("name", SERVED)
def test_three_steps_log_the_same(runs, name):
    assert_logs_the_same(name, *runs[name])


@pytest.mark.launcher
@pytest.mark.parametrize("name", OPTIONS)
def test_other_options_log_the_same(option_runs, name):
    assert_logs_the_same(name, *option_runs[name])


def test_another_stage_runs_as_stock(runs):
    assert_declined(*runs["sft"], "serves dpo, kto and rm")


@pytest.mark.launcher
@pytest.mark.parametrize("name", ["dpo_lora", "rm_lora"])
def test_its_command_in_two_processes(tmp_path, name):
    config = common(tmp_path) | SERVED[name] | {"ddp_backend": "gloo"}
    two = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"}
    runs = frameworks.train_by_command(tmp_path, lambda file: ["llamafactory-cli", "train", file], config, **two)
    assert_logs_the_same(name, *runs)
