"""Axolotl under `fastpref run` and with our plug-in, against itself. `.ci/run axolotl` makes its environment."""

import pytest

from tests.support import frameworks
from tests.support.frameworks import PAIRS, TRAINING, assert_declined, assert_served, write_model, write_rows

pytest.importorskip("axolotl")
pytestmark = pytest.mark.slow
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
LORA |= dict.fromkeys(["lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel"], False)


def data(name, kind):
    return {"datasets": [{"path": f"{name}.jsonl", "ds_type": "json", "split": "train", "type": kind}]}


DPO = {"rl": "dpo"} | data("pairs", {"field_prompt": "prompt"})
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


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    base = common(folder := tmp_path_factory.mktemp("axolotl"))
    configs = {name: base | changes for name, changes in (SERVED | DECLINED).items()}
    configs["plugin"] = base | DPO | {"plugins": ["fastpref.axolotl.Plugin"]}
    imports = "import axolotl.train, axolotl.cli.config, axolotl.common.datasets"
    return frameworks.train_all(folder, imports, lambda name: ["axolotl.cli.train"], configs)


@pytest.mark.parametrize("name", SERVED)
def test_three_steps_log_the_same(runs, name):
    assert_served(*runs[name], packed="no_pack" not in name)


def test_the_plug_in_serves_with_or_without_the_command(runs):
    for ours in runs["plugin"]:
        assert_served(runs["dpo"][0], ours)


def test_another_trainer_runs_as_stock(runs):
    assert_declined(*runs["sft"], "serves the preference trainers")


@pytest.mark.launcher
def test_its_command(tmp_path):
    """In one process: with two, Axolotl itself asks CUDA about peer access."""
    launch, config = ("--launcher", "python"), common(tmp_path) | DPO | LORA
    assert_served(*frameworks.train_by_command(tmp_path, lambda file: ["axolotl", "train", file, *launch], config))
