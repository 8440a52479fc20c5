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
VISION = LORA | {"model": "qwen2_5_vl", "model_type": "qwen2_5_vl", "template": "qwen2_5_vl"}
HYBRID = LORA | {"model": "qwen3_5", "model_type": "qwen3_5", "template": "qwen3_5"}
OPTIONS = {  # what people's files set
    "neftune_no_pack": LORA | {"neftune_noise_alpha": 5.0, "lora_dropout": 0.1},
    "mixed": {"loss_type": ["sigmoid", "ipo", "sft"], "loss_weights": [1.0, 0.1, 0.5], "label_smoothing": 0.1},
    "saved": LORA | {"add_version": False, "save_steps": 1, "modules_to_save": "lm_head", "padding_side": "left"},
    "resumed": LORA | {"modules_to_save": "lm_head", "resume_from_checkpoint": "saved/stock/out/checkpoint-1"},
    "dora": LORA | {"use_dora": True, "use_logits_to_keep": True, "loss_scale": "ignore_empty_think"},
    "grpo_twice": GRPO | {"num_iterations": 2, "importance_sampling_level": "sequence", "top_entropy_quantile": 0.5},
    "rm_left": {"rlhf_type": "rm", "padding_side": "left", "center_rewards_coefficient": 0.1},
    "flat_dpo": {"padding_free": True, "ld_alpha": 0.5, "rpo_alpha": 0.1},
    "flat_packing": LORA | {"packing": True, "max_length": 400, "per_device_train_batch_size": 1},
    "flat_kto": KTO | {"padding_free": True},
    "flat_grpo": GRPO | {"padding_free": True},
    "images": VISION | {"dataset": "pictures.jsonl"},
    "images_rm": VISION | {"dataset": "pictures.jsonl", "rlhf_type": "rm"},
    "vision_on_text": VISION | {"freeze_aligner": False},
    "vision_kto": VISION | KTO,
    "vision_grpo": VISION | GRPO,
    "hybrid_on_text": HYBRID,
}
# ms-swift allows `padding_free` only with FlashAttention, but Transformers keeps the sequences apart for SDPA too.
ALLOW_FLAT = """
from swift.arguments import RLHFArguments

RLHFArguments._check_padding_free = lambda self: setattr(self, "padding_free", self.padding_free or self.packing)
"""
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
    write_rows(folder / "pictures.jsonl", [row | {"images": [f"{n % 2}.png"]} for n, row in enumerate(pairs)])
    (folder / "reward.py").write_text(REWARD, encoding="utf-8")
    write_model(folder / "experts", "mixtral", num_experts_per_tok=2)
    model = {"model": write_model(folder / "model"), "model_type": "llama", "template": "default"}
    model |= {"torch_dtype": "float32", "tuner_type": "full", "check_model": False}
    data = {"dataset": "pairs.jsonl", "split_dataset_ratio": 0.17, "dataloader_num_workers": 0}
    return TRAINER | model | data | {"rlhf_type": "dpo", "per_device_eval_batch_size": 2}


def train_all(folder, changes, setup=""):
    base = common(folder)
    imports = "from swift.pipelines import rlhf_main; from swift.rlhf_trainers import DPOTrainer, GRPOTrainer"
    configs = {name: base | own for name, own in changes.items()}
    return frameworks.train_all(folder, imports + setup, lambda name: ["swift.cli.rlhf"], configs)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return train_all(tmp_path_factory.mktemp("swift"), SERVED | DECLINED)


@pytest.fixture(scope="module")
def option_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    for family in ("qwen2_5_vl", "qwen3_5"):
        frameworks.write_vision_model(folder / family, family)
    return train_all(folder, OPTIONS, ALLOW_FLAT)


@pytest.mark.launcher
@pytest.mark.parametrize("name", OPTIONS)
def test_other_options_log_the_same(option_runs, name):
    assert_served(*option_runs[name], packed=not any(part in name for part in ("no_pack", "rm_left", "images")))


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
