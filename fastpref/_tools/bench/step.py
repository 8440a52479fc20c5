"""A whole step of TRL's DPOTrainer, stock and with each of fastpref's savings added in turn.

The contenders take turns on one trainer, so they share the model, the optimiser, the checkpointing and the batches.
"""

import io
import json
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass
from functools import partial
from importlib import resources
from typing import Any

import datasets
import numpy as np
import torch
import transformers
import trl

from fastpref._engine.workspace import MIB
from fastpref._tools.bench import measure
from fastpref._tools.bench.results import Row, failure
from fastpref._tools.tiny import SPECIAL_TOKENS, byte_tokenizer
from fastpref.hf._model.handle import ModelHandle
from fastpref.trl._patch import install
from fastpref.trl._repack import Repacker

_SHAPES = {  # H, MLP width, layers, heads, key heads and V
    "1B": (2048, 8192, 16, 32, 8, 128_256),  # Llama-3.2-1B
    "small": (128, 512, 4, 4, 1, 2048),  # the head has the same fifth of the weights
}
_EQUAL = (16, 512, 512)
_BATCHES = {"1B": 6, "small": 2}  # in one timed sample
_MOST_ERROR = 0.05  # in a loss near ln 2, and relative in the gradient's norm: a backbone in bfloat16 stays within it
_CONTENDERS: dict[str, Callable[[], Repacker | None]] = {
    "fastpref head": lambda: None,
    "fastpref unpadded": partial(Repacker, share=False),
    "fastpref packed": Repacker,
}


@dataclass(frozen=True)
class Step:
    model: str
    training: str
    lengths: str
    pairs: int
    dtype: str

    @property
    def title(self) -> str:
        return f"step: {self.model} Llama, {self.training}, {self.lengths} lengths, {self.pairs} pairs, {self.dtype}"

    @property
    def least_bytes(self) -> int:
        """For the weights and their optimiser, and one layer's activations."""
        depth, width, layers, *_, vocabulary = _SHAPES[self.model]
        weights = depth * (vocabulary + layers * (3 * width + 3 * depth)) * (5 if self.training == "full" else 1)
        return getattr(torch, self.dtype).itemsize * (weights + self.pairs * 2048 * 6 * width)


def compare(work: Step, device: torch.device, rounds: int, announce: Callable[[str], object]) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(work, device, folder)
    cores = [ModelHandle.of(model).core for model in (trainer.model, trainer.ref_model) if model is not None]
    forwards = {"trl": [core.forward for core in cores]}
    batches = [trainer.data_collator(examples) for examples in _examples(work)]

    def use(name: str) -> None:
        for core, forward in zip(cores, forwards[name], strict=True):
            core.forward = forward

    def loss_and_norm(batch: dict[str, Any]) -> torch.Tensor:
        trainer.model.zero_grad()
        loss = trainer.training_step(trainer.model_wrapped, dict(batch))
        return torch.stack([loss, trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), 1.0).float()])

    def steps(name: str) -> None:
        use(name)
        for batch in batches:
            loss_and_norm(batch)
            trainer.optimizer.step()
        trainer.model.zero_grad()

    for name, repacker in _CONTENDERS.items():
        use("trl")
        install(trainer, repacker(), {})
        forwards[name] = [core.forward for core in cores]
    rows = [Row(work.title, {"job": "step", **asdict(work)}, name, items=work.pairs) for name in forwards]
    stock = None
    for row in rows:
        announce(row.contender)
        try:
            steps(row.contender)  # compiles, and makes the optimiser's state
            found = loss_and_norm(batches[0]).double()
            trainer.model.zero_grad()
            row.memory_mib = (_held(trainer) + measure.with_peak_bytes(partial(steps, row.contender), device)[1]) / MIB
        except Exception as error:
            row.status, row.note = failure(error)
            continue
        if row.contender == "trl":
            stock = found
        elif stock is not None:
            row.value_error, row.gradient_error = float((found - stock)[0].abs()), float((found / stock - 1)[1].abs())
            if not (row.value_error < _MOST_ERROR and row.gradient_error < _MOST_ERROR):
                row.status, row.note = "wrong", f"loss and gradient norm {found.tolist()}, not {stock.tolist()}"
                row.value_error = row.gradient_error = None

    announce("timing")
    timed = [row for row in rows if row.status == "ok"]
    for turn in range(rounds):
        for row in timed if turn % 2 else reversed(timed):
            row.seconds.append(measure.seconds(partial(steps, row.contender), device) / len(batches))
    trainer.accelerator.free_memory()
    return rows


def _trainer(work: Step, device: torch.device, folder: str) -> Any:
    """TRL's defaults, gradient checkpointing among them. The learning rate is 0, so every turn is the same work."""
    if work.dtype == "float16" or device.index:
        raise ValueError("the step job runs in bfloat16 or float32, on the first visible GPU or the CPU")
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    sizes = dict(zip(names, _SHAPES[work.model], strict=True))
    config = transformers.LlamaConfig(**sizes, **SPECIAL_TOKENS, tie_word_embeddings=True)

    def model() -> Any:
        torch.manual_seed(0)
        with device:
            return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, work.dtype))

    if work.training == "lora":
        import peft

        own = {"peft_config": peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")}
    else:
        own = {"ref_model": model()}
    settings = {"bf16": work.dtype == "bfloat16", "use_cpu": device.type == "cpu", "learning_rate": 0.0}
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # the progress of this set-up
        trainer = trl.DPOTrainer(
            model(),
            args=trl.DPOConfig(folder, max_steps=1, report_to=[], save_strategy="no", disable_tqdm=True, **settings),
            train_dataset=datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}]),
            processing_class=byte_tokenizer(),
            **own,
        )
        trainer.train()  # wraps the model and builds the optimiser, as a real run does
    return trainer


def _examples(work: Step) -> list[list[dict[str, list[int]]]]:
    """Random tokens, in batches that are drawn at random from the lengths."""
    generator, count = np.random.default_rng(0), _BATCHES[work.model] * work.pairs
    known = json.loads(resources.files(__package__).joinpath("ultrafeedback_lengths.json").read_bytes())
    lengths = (
        [_EQUAL] * count if work.lengths == "equal" else np.resize(generator.permutation(known), (count, 3)).tolist()
    )
    columns, vocabulary = ("prompt_ids", "chosen_ids", "rejected_ids"), _SHAPES[work.model][-1]
    examples = [
        {name: generator.integers(vocabulary, size=n).tolist() for name, n in zip(columns, row, strict=True)}
        for row in lengths
    ]
    return [examples[first : first + work.pairs] for first in range(0, count, work.pairs)]


def _held(trainer: Any) -> int:
    """Bytes of the weights and the optimiser's state."""
    models = [model for model in (trainer.model, trainer.ref_model) if model is not None]
    state = [value for entry in trainer.optimizer.state.values() for value in entry.values()]
    return sum(tensor.nbytes for tensor in [*state, *(weight for model in models for weight in model.parameters())])
