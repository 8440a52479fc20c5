"""What a whole step is made of: a random model of a real one's shape, and random tokens of real lengths."""

import json
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
import torch


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


SHAPES = {
    "1B": Shape(2048, 8192, 16, 32, 8, 128_256),  # Llama-3.2-1B
    "135M": Shape(576, 1536, 30, 9, 3, 49_152),  # SmolLM2-135M
    "hybrid": Shape(576, 1536, 32, 9, 3, 49_152),  # the same width as a Qwen3.5: three layers in four are recurrent
    "small": Shape(128, 512, 4, 4, 1, 2048),  # as in the others, the head has about a fifth of the weights
}
LENGTHS = ("ultrafeedback", "hh", "equal", "rollouts")
GROUP = 8  # rollouts of a prompt, and rows of a micro-batch
EQUAL = (16, 512, 512)
ROLLOUT = (2500, 300)  # the prompt, and the mean completion
_BATCHES = {"1B": 6, "small": 2}  # in one timed sample; the other models have one

Example = dict[str, list[int]]


@dataclass(frozen=True)
class Step:
    model: str
    training: str
    lengths: str
    pairs: int  # rollouts, for GRPO
    dtype: str
    trainer: str = "dpo"
    layers: int | None = None
    loop: str = "trl"

    @property
    def shape(self) -> Shape:
        """With fewer layers the vocabulary shrinks too, so that the head keeps its share of the work."""
        whole = SHAPES[self.model]
        if self.layers in (None, whole.num_hidden_layers):
            return whole
        vocab_size = max(round(whole.vocab_size * self.layers / whole.num_hidden_layers / 128), 3) * 128
        return whole._replace(num_hidden_layers=self.layers, vocab_size=vocab_size)

    @property
    def title(self) -> str:
        model = "Qwen3.5-style hybrid" if self.model == "hybrid" else f"{self.model} Llama"
        if self.shape != SHAPES[self.model]:
            model += f" ({self.layers} layers, V={self.shape.vocab_size})"
        name = {"dpo": "step", "grpo": "GRPO's update", "reward": "reward step"}[self.trainer]
        size = f"{self.pairs} {'rollouts' if self.trainer == 'grpo' else 'pairs'}"
        loop = " without TRL" if self.loop == "plain" else ""
        return f"{name}{loop}: {model}, {self.training}, {self.lengths} lengths, {size}, {self.dtype}"

    @property
    def least_bytes(self) -> int:
        """For the weights and their optimiser, and one layer's activations."""
        hidden_size, intermediate_size, layers, *_, vocab_size = self.shape
        weights = hidden_size * (vocab_size + layers * 3 * (intermediate_size + hidden_size))
        activations = self.pairs * 2048 * 6 * intermediate_size
        return getattr(torch, self.dtype).itemsize * (weights * (5 if self.training == "full" else 1) + activations)


def random_model(work: Step, device: torch.device) -> Any:
    """The same weights at each call."""
    import transformers

    from fastpref._tools.tiny import SPECIAL_TOKENS

    shape = work.shape
    settings = shape._asdict() | SPECIAL_TOKENS | {"tie_word_embeddings": True, "max_position_embeddings": 8192}
    if work.model == "hybrid":
        head_size = shape.hidden_size // shape.num_attention_heads
        settings |= dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), head_size)
        settings |= {"linear_num_key_heads": shape.num_key_value_heads}
        settings |= {"linear_num_value_heads": shape.num_attention_heads}
    auto = transformers.AutoModelForCausalLM
    if work.trainer == "reward":
        auto, settings = transformers.AutoModelForSequenceClassification, settings | {"num_labels": 1}
    config = transformers.AutoConfig.for_model("qwen3_5_text" if work.model == "hybrid" else "llama", **settings)
    torch.manual_seed(0)
    with device:
        return auto.from_config(config, dtype=getattr(torch, work.dtype))


def lora_config(work: Step) -> Any:
    import peft

    task = "SEQ_CLS" if work.trainer == "reward" else "CAUSAL_LM"
    return peft.LoraConfig(r=16, target_modules="all-linear", task_type=task)


def random_batches(work: Step) -> list[list[Example]]:
    """For each step, pairs with `prompt_ids`, `chosen_ids` and `rejected_ids`, or rollouts with `completion_ids`."""
    generator, count = np.random.default_rng(0), _BATCHES.get(work.model, 1)

    def tokens(length: int) -> list[int]:
        return list(generator.integers(2, work.shape.vocab_size, size=length).tolist())  # neither padding nor EOS

    if work.lengths == "rollouts":
        sizes = np.linspace(0.5, 1.5, GROUP) * ROLLOUT[1]
        prompts = [[tokens(ROLLOUT[0]) for _ in range(work.pairs // GROUP)] for _ in range(count)]
        return [
            [{"prompt_ids": prompt, "completion_ids": tokens(round(size))} for prompt in own for size in sizes]
            for own in prompts
        ]
    lengths = np.tile(EQUAL, (count, work.pairs, 1)) if work.lengths == "equal" else _typical(work, generator, count)
    columns = ("prompt_ids", "chosen_ids", "rejected_ids")
    return [[dict(zip(columns, map(tokens, pair), strict=True)) for pair in batch] for batch in lengths]


def _typical(work: Step, generator: np.random.Generator, count: int) -> np.ndarray:
    """`[count, pairs, 3]` lengths. Of 1,000 random batches, those whose padded, unpadded and packed sizes are nearest
    the means: a few batches drawn blindly would say more about their luck than about the data."""
    known = np.array(json.loads(resources.files(__package__).joinpath(f"{work.lengths}_lengths.json").read_bytes()))
    batches = known[generator.integers(len(known), size=(1000, work.pairs))]
    rows = batches[..., :1] + batches[..., 1:]
    sizes = np.stack([rows.max((1, 2)), rows.sum((1, 2)), batches.sum((1, 2))], 1)
    return batches[np.abs(sizes / sizes.mean(0) - 1).max(1).argsort()[:count]]
