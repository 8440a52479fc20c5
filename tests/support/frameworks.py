"""Training from YAML files, as stock and under `fastpref run`.

A framework takes longer to import than to train a tiny model. So, as a script, this imports one once, and then forks
for each file the program that the framework's command would start.
"""

import gc
import importlib
import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from fastpref._tools.tiny import byte_tokenizer
from tests.support.helpers import python
from tests.support.models import COMMON, tiny

QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}
LOCAL_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the second: on loopback
TRAINING = {
    "max_steps": 3,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.01,
    "logging_steps": 1,
    "save_steps": 3,
    "eval_steps": 3,
    "eval_strategy": "steps",
    "bf16": False,
    "fp16": False,
    "seed": 0,
}
# SGD, because Adam would turn rounding in a gradient near 0 into a whole step.
TRAINER = TRAINING | {"per_device_train_batch_size": 2, "optim": "sgd", "use_cpu": True, "report_to": "none"}
PAIRS = [
    {
        "prompt": f"{'Well. ' * (n % 3)}What do {n} and {n} make?",
        "chosen": f"{2 * n}.",
        "rejected": "No. " * (n % 4 + 1),
    }
    for n in range(24)
]
REWARD = "def varied(prompts, completion_ids, **others):\n    return [sum(ids) % 97 / 97 for ids in completion_ids]"
COUNTS = "fastpref/tokens_fed", "fastpref/tokens_padded"
_UNSTEADY = "runtime", "second", "time", "speed", "memory", "tokens/", "fastpref/"


def write_model(folder, family="llama", **changes):
    tiny(family, vocab_size=258, max_position_embeddings=512, **changes).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def write_vision_model(folder, family):
    """A Qwen that takes images, with its processor, and two pictures beside its folder."""
    from PIL import Image

    tokenizer, names = byte_tokenizer(), ("vision_start", "vision_end", "image_pad", "video_pad", "im_start", "im_end")
    tokenizer.add_tokens([f"<|{name}|>" for name in (*names, "endoftext")], special_tokens=True)
    ids = {f"{name.removesuffix('_pad')}_token_id": 258 + n for n, name in enumerate(names[:4])}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    text = COMMON | {"vocab_size": 272, "max_position_embeddings": 512, "head_dim": 8, "rope_parameters": rope}
    if family == "qwen3_5":
        text["layer_types"] = ["linear_attention", "full_attention"]
        text |= {f"linear_{size}": 4 for size in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **ids)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    patches = {"patch_size": config.vision_config.patch_size}
    name = "Qwen3VL" if family == "qwen3_5" else "Qwen2_5_VL"
    videos = getattr(transformers, f"{name.replace('2_5_', '2')}VideoProcessor")(**patches)
    processor = getattr(transformers, f"{name}Processor")
    processor(transformers.Qwen2VLImageProcessor(**patches), tokenizer, videos).save_pretrained(folder)
    for n in range(2):
        Image.fromarray(torch.randint(256, (64, 64, 3)).byte().numpy()).save(folder.parent / f"{n}.png")
    return str(folder)


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return str(path)


class Run:
    """One YAML file's training."""

    def __init__(self, folder, config):
        folder.mkdir(parents=True)
        self.folder, self.file = folder, folder / "run.yaml"
        self.file.write_text(yaml.safe_dump(config | {"output_dir": str(folder / "out")}), encoding="utf-8")

    @property
    def printed(self):
        return (self.folder / "printed.txt").read_text(encoding="utf-8")

    @property
    def lines(self):
        return [line.partition("fastpref: ")[2] for line in self.printed.splitlines() if "fastpref: " in line]

    @property
    def logs(self):
        states = list(self.folder.rglob("checkpoint-3/trainer_state.json"))
        assert states, self.printed[-5000:]
        return json.loads(states[0].read_bytes())["log_history"]

    def counts(self):
        return [sum(entry.get(name, 0) for entry in self.logs) for name in COUNTS]


def _launch(folder, prefix, arguments, **environment):
    bin_first = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    own = {"HF_HOME": str(folder / "cache"), "MODELSCOPE_CACHE": str(folder / "cache"), "PATH": bin_first}
    return python(*prefix, *arguments, cwd=folder, **QUIET | own | {"CUDA_VISIBLE_DEVICES": ""} | environment)


def train_all(folder, imports, program, configs):
    """For each name, a stock run and ours. A name that ends in "no_pack" runs as under that flag.

    `program(name)` gives a module and its arguments, which the file's path follows.
    """
    runs = {name: [Run(folder / name / way, config) for way in ("stock", "ours")] for name, config in configs.items()}
    for index, prefix in enumerate([(), ("-m", "fastpref", "run", sys.executable)]):
        jobs = [[name, *program(name), str(pair[index].file)] for name, pair in runs.items()]
        _launch(folder, prefix, ["-m", __name__, imports, json.dumps(jobs)])
    return runs


def train_by_command(folder, command, config, **environment):
    """A stock run and ours, by the framework's own command. `command(file)` gives its words."""
    runs = [Run(folder / way, config) for way in ("stock", "ours")]
    stock = "-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"
    for run, prefix in zip(runs, [stock, ("-m", "fastpref", "run")], strict=True):
        done = _launch(folder, prefix, command(str(run.file)), **environment)
        (run.folder / "printed.txt").write_text(done.stdout + done.stderr, encoding="utf-8")
    return runs


def assert_same_logs(stock, ours, *, but=()):
    """Three steps and an evaluation."""

    def steady(run):
        ignored = *_UNSTEADY, *but
        logs = [{k: v for k, v in entry.items() if not any(part in k for part in ignored)} for entry in run.logs]
        logs[0].pop("rewards/accuracies", None)  # the policy still equals the reference, so it counts rounding errors
        return logs

    assert stock.lines == []
    assert [entry["grad_norm"] > 0 for entry in stock.logs if "loss" in entry] == [True] * 3
    assert steady(ours) == [pytest.approx(entry, rel=3e-4, abs=3e-5, nan_ok=True) for entry in steady(stock)]


def assert_served(stock, ours, *, packed=True, but=()):
    assert_same_logs(stock, ours, but=but)
    (line,) = ours.lines
    fed, padded = ours.counts()
    assert ("and shares prefixes" if packed else "shares no prefixes, because") in line
    assert 0 < fed < padded if packed else 0 < fed == padded


def assert_declined(stock, ours, reason):
    assert_same_logs(stock, ours)
    (line,) = ours.lines
    assert "runs as stock" in line
    assert reason in line


def _train(name, module, *arguments):
    with Path(arguments[-1]).with_name("printed.txt").open("w", encoding="utf-8") as printed:
        for stream in (1, 2):
            os.dup2(printed.fileno(), stream)
    if name.endswith("no_pack"):
        os.environ["PYTHON_FASTPREF_PACK"] = "0"
    sys.argv[1:] = arguments = list(arguments)
    if module.startswith("swift"):  # its command turns the file into flags
        importlib.import_module("swift.cli.main").parse_yaml_args(arguments)
        sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    gc.disable()
    exec(sys.argv[1])
    tiny(), importlib.import_module("fastpref.hf")  # what each fork would import
    gc.freeze()  # or each fork's collections would copy all that
    gc.enable()
    for job in json.loads(sys.argv[2]):
        (process := multiprocessing.get_context("fork").Process(target=_train, args=job)).start()
        process.join()
    os._exit(0)  # the libraries take seconds to unload
