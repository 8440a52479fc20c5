"""ms-swift under `fastpref run`, against itself. `.ci/run swift` makes its environment."""

import pytest

from tests.support import frameworks
from tests.support.frameworks import PAIRS, TRAINER, assert_declined, assert_served, write_model, write_rows

pytest.importorskip("swift")
pytestmark = pytest.mark.slow
LORA = {"tuner_type": "lora", "lora_rank": 4, "lora_dropout": 0.0}
KTO = {"rlhf_type": "kto", "dataset": "rows.jsonl"}
GRPO = {"rlhf_type": "grpo", "dataset": "prompts.jsonl", "reward_funcs": "varied", "external_plugins": "reward.py"}
GRPO |= {"num_generations": 2, "max_completion_length": 6, "temperature": 0.7, "beta": 0.1, "log_entropy": True}
SERVED = {
    "dpo": {"rpo_alpha": 0.1},
    "dpo_lora": LORA | {"ld_alpha": 0.5},
    "dpo_no_pack": LORA,
    "dpo_experts": {"model": "experts", "model_type": "mixtral", "router_aux_loss_coef": 0.1},
    "kto": KTO,
    "kto_lora": KTO | LORA,
    "grpo": GRPO,
    "grpo_lora_no_pack": GRPO | LORA,
    "rm": {"rlhf_type": "rm"},
    "rm_lora": LORA | {"rlhf_type": "rm"},
}
DECLINED = {"cpo": {"rlhf_type": "cpo"}}
REWARD = """
from swift.rewards import ORM, orms

class Varied(ORM):
    def __call__(self, completions, **others):
        return [sum(map(ord, text)) % 97 / 97 for text in completions]

orms["varied"] = Varied
"""


def common(folder):
    chats = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["chosen"]}] for row in PAIRS
    ]
    pairs = [{"messages": chat, "rejected_response": row["rejected"]} for chat, row in zip(chats, PAIRS, strict=True)]
    write_rows(folder / "pairs.jsonl", pairs)
    write_rows(folder / "rows.jsonl", [{"messages": chat, "label": n % 3 > 0} for n, chat in enumerate(chats)])
    write_rows(folder / "prompts.jsonl", [{"messages": chat[:1]} for chat in chats])
    (folder / "reward.py").write_text(REWARD, encoding="utf-8")
    write_model(folder / "experts", "mixtral", num_experts_per_tok=2)
    model = {"model": write_model(folder / "model"), "model_type": "llama", "template": "default"}
    model |= {"torch_dtype": "float32", "tuner_type": "full", "check_model": False}
    data = {"dataset": "pairs.jsonl", "split_dataset_ratio": 0.17, "dataloader_num_workers": 0}
    return TRAINER | model | data | {"rlhf_type": "dpo", "per_device_eval_batch_size": 2}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    base = common(folder := tmp_path_factory.mktemp("swift"))
    configs = {name: base | changes for name, changes in (SERVED | DECLINED).items()}
    imports = "from swift.pipelines import rlhf_main; from swift.rlhf_trainers import DPOTrainer, GRPOTrainer"
    return frameworks.train_all(folder, imports, lambda name: ["swift.cli.rlhf"], configs)


@pytest.mark.parametrize("name", SERVED)
def test_three_steps_log_the_same(runs, name):
    assert_served(*runs[name], packed="no_pack" not in name)


def test_another_trainer_runs_as_stock(runs):
    assert_declined(*runs["cpo"], "dpo, kto, grpo and rm")


@pytest.mark.launcher
def test_its_command_in_two_processes(tmp_path):
    config = common(tmp_path) | LORA | {"ddp_backend": "gloo"}
    assert_served(
        *frameworks.train_by_command(tmp_path, lambda file: ["swift", "rlhf", file], config, NPROC_PER_NODE="2")
    )
