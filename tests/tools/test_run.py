"""`fastpref run`: what the command gets, and TRL under it. The other frameworks are in tests/trainers."""

import json
import os
import re
import signal
import subprocess
import sys

import datasets
import pytest
import transformers

import fastpref
from fastpref._serve import serve_trainer
from fastpref._tools.cli import main
from fastpref._trainers.report import Saving
from fastpref._trainers.seams import check_seam
from fastpref._trainers.stand_ins import Scorer
from tests.support import frameworks
from tests.support.frameworks import COUNTS, PAIRS, TRAINER, assert_declined, assert_served, write_model, write_rows
from tests.support.helpers import ROOT, python
from tests.support.models import tiny
from tests.support.trainers import build

NOTHING = "fastpref: nothing was patched"
RUN = "-m", "fastpref", "run"
ECHO = """
import json, subprocess, sys, sitecustomize
child = subprocess.run([sys.executable, "-c", "import sitecustomize; print(sitecustomize.OWN)"], capture_output=True)
print(json.dumps([sys.argv[1:], sitecustomize.OWN, child.stdout.decode().strip(), list(sys.modules)]))
sys.exit(7)
"""


def test_the_command_keeps_its_arguments_its_status_and_its_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWN = 'mine'", encoding="utf-8")
    words = ["--no-pack", "--", "-h", "", "a b", "$HOME; *", "--trace"]
    places = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)]), "TMPDIR": str(tmp_path)}
    done = python("-X", "importtime", *RUN, sys.executable, "-c", ECHO, *words, check=False, **places)
    arguments, own, in_a_child, modules = json.loads(done.stdout)
    assert (done.returncode, arguments, own, in_a_child) == (7, words, "mine", "mine")
    assert not {"fastpref", "torch", "transformers", "numpy"} & set(modules)
    assert {"fastpref", "torch", "numpy"} & set(done.stderr.split()) == {"fastpref"}  # the launcher's own imports
    assert done.stderr.count(NOTHING) == 1
    assert not list(tmp_path.glob("fastpref*"))


def test_signals_reach_a_command_that_is_not_python():
    script = "trap 'echo caught' USR1; echo $$; read line; read line; yes | head -1; exec sleep 60"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, *RUN, "sh", "-c", script], text=True, cwd=ROOT, **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(signal.SIGUSR1)
        process.stdin.close()
        assert [process.stdout.readline(), process.stdout.readline()] == ["caught\n", "y\n"]
        process.kill()
        (line,) = process.stderr.readlines()  # `yes` complains here if SIGPIPE is still ignored
    assert process.returncode == -signal.SIGKILL
    assert line.startswith(NOTHING)


@pytest.mark.parametrize(("command", "status"), [("no-such-trainer", 127), (str(ROOT / "LICENSE"), 126)])
def test_a_command_that_cannot_start_gets_a_shell_s_status(capsys, command, status):
    assert main(["run", command]) == status
    assert command in capsys.readouterr().err


LORA = {"use_peft": True, "lora_r": 4, "lora_dropout": 0.0}
SAMPLING = {"num_generations": 2, "max_completion_length": 6, "temperature": 0.7, "beta": 0.1}
SAMPLING |= {"dataset_name": "prompts", "reward_funcs": ["reward.varied"]}
SERVED = {
    "dpo": LORA,
    "dpo_no_pack": {},
    "kto": {"dataset_name": "rows"},
    "sft": {"dataset_name": "rows"},
    "grpo": SAMPLING | LORA,
    "rloo": SAMPLING,
    "reward": {},
}
DECLINED = {"reward_no_pack": {}}


def common(folder):
    rows = [{"prompt": row["prompt"], "completion": row["chosen"], "label": n % 3 > 0} for n, row in enumerate(PAIRS)]
    for name, own in {"pairs": PAIRS, "rows": rows, "prompts": [{"prompt": row["prompt"]} for row in PAIRS]}.items():
        write_rows(folder / name / "train.jsonl", own), write_rows(folder / name / "test.jsonl", own[:4])
    (folder / "reward.py").write_text(frameworks.REWARD, encoding="utf-8")
    return TRAINER | {"model_name_or_path": write_model(folder / "model"), "dataset_name": "pairs", "dtype": "float32"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    base = common(folder := tmp_path_factory.mktemp("trl"))
    configs = {name: base | changes for name, changes in (SERVED | DECLINED).items()}
    imports = "from trl import DPOTrainer, GRPOTrainer"
    return frameworks.train_all(
        folder, imports, lambda name: [f"trl.scripts.{name.split('_')[0]}", "--config"], configs
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVED)
def test_trl_s_scripts_log_the_same(runs, name):
    assert_served(*runs[name], packed="no_pack" not in name)


@pytest.mark.slow
def test_a_trainer_that_gains_nothing_runs_as_stock(runs):
    assert_declined(*runs["reward_no_pack"], "no vocabulary to fuse, and packing is off")


@pytest.mark.parametrize("pack", [True, False])
def test_a_trainer_that_the_user_patches_logs_its_counts_and_keeps_its_options(tmp_path, capsys, pack):
    rows = datasets.Dataset.from_list([{"prompt": "abcd", "chosen": "e", "rejected": "fgh"}] * 4)
    trainer = fastpref.trl.patch(build("DPO", tmp_path, rows=rows, max_steps=2, eval_strategy="steps"), pack=pack)
    serve_trainer(trainer)
    trainer.train()
    (line,) = re.findall("fastpref: (.*)", capsys.readouterr().err)
    sharing = "shares prefixes" if pack else "shares no prefixes, because packing is off"
    assert re.fullmatch(f"DPOTrainer runs its head on the (torch|triton) backend, and {sharing}.", line)
    # A step has two micro-batches for two models. Each has 4 rows of 8 tokens, or a tree of 4 + 2 + 4.
    counts = [[entry[name] for name in COUNTS] for entry in trainer.state.log_history if COUNTS[0] in entry]
    assert counts == [[40 if pack else 128, 128]] * 2


def test_what_cannot_be_served_says_why_once(tmp_path, capsys):
    trainer = build("DPO", tmp_path)
    trainer.model.lm_head.register_forward_hook(lambda head, states, logits: logits.roll(1, -1))
    plain = transformers.Trainer(trainer.model, trainer.args)
    for each in (trainer, trainer, plain):
        serve_trainer(each)
    first, second = re.findall("fastpref: (.*)", capsys.readouterr().err)
    assert first.startswith("DPOTrainer runs as stock: fastpref cannot reproduce the head")
    assert second.startswith("Trainer runs as stock: fastpref serves")


def test_unsloth_s_models_run_as_stock(tmp_path, capsys, monkeypatch):
    trainer = build("DPO", tmp_path)
    monkeypatch.setitem(sys.modules, "unsloth", None)
    serve_trainer(trainer)
    assert "DPOTrainer runs as stock: Unsloth" in capsys.readouterr().err


def test_a_model_that_takes_no_plain_ids_runs_as_stock(capsys):
    model = tiny()
    model.forward = lambda data, **others: None
    assert not Scorer(Saving("Trainer", "auto"), "auto").serves(model)
    assert "Trainer runs as stock: its model cannot be called with token ids alone" in capsys.readouterr().err


def test_a_changed_seam_is_refused():
    class Trainer:
        def forward(self, model, batch):
            return model(batch).sum()

    check_seam(Trainer, "forward", "self, model, batch", "Lib 1.0", calls="sum")
    for name, parameters, calls, message in [
        ("forward", "self, model", None, "as in Lib 1.0. This one takes self, model, batch"),
        ("forward", "self, model, batch", "mean", "does not call mean"),
        ("score", "self", None, "has none"),
    ]:
        with pytest.raises(ValueError, match=message):
            check_seam(Trainer, name, parameters, "Lib 1.0", calls=calls)


@pytest.mark.slow
@pytest.mark.launcher
@pytest.mark.parametrize(
    "launch",
    ["--nproc_per_node 2 --standalone --local-addr 127.0.0.1", "--num_processes 1"],
    ids=["torchrun", "accelerate"],
)
def test_trl_s_own_command(tmp_path, launch):
    config = common(tmp_path) | LORA
    words = launch.split()
    assert_served(*frameworks.train_by_command(tmp_path, lambda file: ["trl", "dpo", "--config", file, *words], config))
