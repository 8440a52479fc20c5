"""Axolotl under `fastpref run` and with our plug-in, against itself. `.ci/run axolotl` makes its environment."""

import os

import pytest

from tests.support import frameworks
from tests.support.frameworks import PAIRS, TRAINING, assert_declined, assert_served, write_model, write_rows
from tests.support.helpers import ROOT

pytest.importorskip("axolotl")
pytestmark = pytest.mark.slow
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
LORA |= dict.fromkeys(["lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel"], False)


def data(name, kind):
    return {"datasets": [{"path": f"{name}.jsonl", "ds_type": "json", "split": "train", "type": kind}]}


DPO = {"rl": "dpo"} | data("pairs", {"field_prompt": "prompt"})
PLUGIN = {"plugins": ["fastpref.axolotl.Plugin"]}
SAMPLING = {"num_generations": 2, "max_completion_length": 6, "temperature": 0.7, "beta": 0.1, "use_vllm": False}
SERVED = {
    "dpo": DPO,
    "dpo_lora_no_pack": DPO | LORA,
    "kto": {"rl": "kto", "remove_unused_columns": False} | LORA | data("rows", {"field_completion": "chosen"}),
    "grpo": {"rl": "grpo", "trl": SAMPLING | {"reward_funcs": ["reward.varied"]}} | LORA | data("prompts", None),
    "reward": {"reward_model": True, "num_labels": 1, "model_type": "AutoModelForSequenceClassification"}
    | {"chat_template": "tokenizer_default", "remove_unused_columns": False}
    | data("questions", "bradley_terry.chat_template"),
}
DECLINED = {"sft": data("pairs", {"field_instruction": "prompt", "field_output": "chosen", "format": "{instruction}"})}
OPTIONS = {  # what people's files set
    "neftune_no_pack": DPO | LORA | {"neftune_noise_alpha": 5.0, "lora_dropout": 0.1},
    "smoothed": DPO | {"dpo_label_smoothing": 0.1, "gradient_checkpointing": True, "save_steps": 1},
    "resumed": DPO | {"resume_from_checkpoint": "smoothed/stock/out/checkpoint-1"},
    "mixed": DPO
    | LORA
    | {"dpo_loss_type": ["sigmoid", "sft"], "dpo_loss_weights": [1.0, 0.2], "dpo_padding_free": True},
    "precomputed": DPO | {"precompute_ref_log_probs": True, "pad_to_sequence_len": True},
    "ipo": DPO | LORA | {"rl": "ipo", "lora_modules_to_save": ["lm_head", "embed_tokens"], "peft_use_dora": True},
    "simpo_no_pack": DPO | {"rl": "simpo", "simpo_gamma": 0.5, "cpo_alpha": 1.0},
    "liger": DPO | {"plugins": ["axolotl.integrations.liger.LigerPlugin"], "liger_fused_linear_cross_entropy": True},
    "reward_lora": SERVED["reward"] | LORA | {"center_rewards_coefficient": 0.1, "pad_to_sequence_len": True},
    "weighted": DPO | {"dpo_use_weighting": True},
}
NO_PEERS = """
from fastpref._startup.sitecustomize import when_imported

when_imported("torch.cuda", lambda cuda: setattr(cuda, "can_device_access_peer", lambda device, peer: True))
"""


def common(folder):
    write_rows(folder / "pairs.jsonl", PAIRS)
    write_rows(
        folder / "rows.jsonl",
        [{"prompt": row["prompt"], "chosen": row["chosen"], "label": n % 3 > 0} for n, row in enumerate(PAIRS)],
    )
    write_rows(folder / "prompts.jsonl", [{"prompt": row["prompt"]} for row in PAIRS])
    write_rows(folder / "questions.jsonl", [row | {"system": "Add.", "input": row["prompt"]} for row in PAIRS])
    (folder / "reward.py").write_text(frameworks.REWARD, encoding="utf-8")
    own = {"base_model": write_model(folder / "model"), "micro_batch_size": 2, "optimizer": "sgd", "sequence_len": 128}
    return (
        TRAINING | own | {"val_set_size": 0.16, "dataset_num_proc": 1, "dataloader_num_workers": 0, "warmup_steps": 0}
    )


def train_all(folder, changes):
    base = common(folder)
    imports = "import axolotl.train, axolotl.cli.config, axolotl.common.datasets"
    configs = {name: base | own for name, own in changes.items()}
    return frameworks.train_all(folder, imports, lambda name: ["axolotl.cli.train"], configs)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return train_all(tmp_path_factory.mktemp("axolotl"), SERVED | DECLINED | {"plugin": DPO | PLUGIN})


@pytest.fixture(scope="module")
def option_runs(tmp_path_factory):
    return train_all(tmp_path_factory.mktemp("options"), OPTIONS)


@pytest.mark.parametrize("name", SERVED)
def test_three_steps_log_the_same(runs, name):
    assert_served(*runs[name], packed="no_pack" not in name)


def test_the_plug_in_serves_with_or_without_the_command(runs):
    for ours in runs["plugin"]:
        assert_served(runs["dpo"][0], ours)


def test_another_trainer_runs_as_stock(runs):
    assert_declined(*runs["sft"], "serves the preference trainers")


@pytest.mark.launcher
@pytest.mark.parametrize("name", OPTIONS)
def test_other_options_log_the_same(option_runs, name):
    if name == "weighted":
        assert_declined(*option_runs[name], "use_weighting")
    else:
        assert_served(*option_runs[name], packed="no_pack" not in name)


@pytest.mark.launcher
def test_the_plug_in_serves_the_other_stages(tmp_path):
    stages = {name: SERVED[name] for name in ("kto", "grpo", "reward")}
    runs = train_all(tmp_path, stages | {f"plugged_{name}": own | PLUGIN for name, own in stages.items()})
    for name in stages:
        assert_served(runs[name][0], runs[f"plugged_{name}"][0])


@pytest.mark.launcher
def test_its_command_in_two_processes(tmp_path):
    """With two, Axolotl asks CUDA whether their devices are peers, whatever its settings say."""
    (tmp_path / "sitecustomize.py").write_text(NO_PEERS, encoding="utf-8")
    launch = "--launcher torchrun -- --nproc_per_node=2 --standalone --local-addr=127.0.0.1"
    config = common(tmp_path) | DPO | LORA | {"ddp_backend": "gloo", "max_memory": {"cpu": "1GiB"}}  # or it picks a GPU
    own = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)]), "ACCELERATE_USE_CPU": "1"}
    runs = frameworks.train_by_command(
        tmp_path, lambda file: ["axolotl", "train", file, *launch.split()], config, **own
    )
    assert_served(*runs)
    assert runs[0].logs[-1]["epoch"] == 1  # one process would have seen 12 of the 20 rows
