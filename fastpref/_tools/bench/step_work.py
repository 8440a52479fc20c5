"""What a whole step is made of: a model and its batches. Each is the user's own, or random at a real size."""

import json
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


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
LENGTHS = ("ultrafeedback", "hh", "equal", "rollouts", "unshared")
SAVINGS = ("head", "unpadded", "packed")
GROUP = 8  # rollouts of a prompt
EQUAL = (16, 512, 512)
ROLLOUT = (2500, 300)  # the prompt, and the mean completion
_BATCHES = {"1B": 6, "small": 2}  # in one timed sample; the other models have one
_MOST_ROWS = 10_000  # the timed batch is drawn from a data set's first
_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
_DESCRIBED = {"ultrafeedback": " of UltraFeedback's lengths", "hh": " of HH's lengths", "equal": " of equal lengths"}
_DESCRIBED |= {"rollouts": " after long prompts", "unshared": " with nothing to share"}

Example = dict[str, list[int]]


@dataclass(frozen=True)
class Step:
    model: str  # one of SHAPES, or a real one's name
    training: str
    lengths: str | None  # None with `data`
    pairs: int  # rollouts, for GRPO
    dtype: str
    trainer: str = "dpo"
    layers: int | None = None
    loop: str = "trl"
    data: str | None = None
    micro_batch: int | None = None
    entropy_coef: float = 0.0

    @property
    def rows(self) -> int:
        """Pairs or rollouts in a micro-batch."""
        return self.micro_batch or (GROUP if self.trainer == "grpo" else self.pairs)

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
        model = Path(self.model).name
        if self.model in SHAPES:
            model = "a random Qwen3.5-style hybrid" if self.model == "hybrid" else f"a random {self.model} Llama"
            model += f" ({self.layers} layers, V={self.shape.vocab_size})" * (self.shape != SHAPES[self.model])
        name = {"dpo": "DPO step", "grpo": "GRPO's update", "reward": "Reward model's step"}[self.trainer]
        batch = f"{self.pairs} {'rollouts' if self.trainer == 'grpo' else 'pairs'}"
        batch += f" from {Path(self.data).name}" if self.data else _DESCRIBED[str(self.lengths)]
        facts = [model, self.dtype, "LoRA" if self.training == "lora" else "all weights trained", batch]
        facts += [f"{self.rows} at a time"] * (self.rows < self.pairs) + ["an entropy bonus"] * bool(self.entropy_coef)
        return f"{name}{' without TRL' * (self.loop == 'plain')}: {', '.join(facts)}"

    @property
    def least_bytes(self) -> int:
        """For the weights and their optimiser, and one layer's activations."""
        with torch.device("meta"):
            model = _auto_class(self).from_config(_config(self))
        weights, activations = (
            model.num_parameters(),
            self.rows * 2048 * 16 * model.get_input_embeddings().embedding_dim,
        )
        return int(
            getattr(torch, self.dtype).itemsize * (weights * (5 if self.training == "full" else 1) + activations)
        )


def _config(work: Step) -> Any:
    import transformers

    from fastpref._tools.tiny import SPECIAL_TOKENS

    settings: dict[str, Any] = {"num_labels": 1} if work.trainer == "reward" else {}
    if work.model not in SHAPES:
        return _loaded(transformers.AutoConfig, work, **settings)
    shape = work.shape
    settings |= shape._asdict() | SPECIAL_TOKENS | {"tie_word_embeddings": True, "max_position_embeddings": 8192}
    if work.model == "hybrid":
        head_size = shape.hidden_size // shape.num_attention_heads
        settings |= dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), head_size)
        settings |= {"linear_num_key_heads": shape.num_key_value_heads}
        settings |= {"linear_num_value_heads": shape.num_attention_heads}
    return transformers.AutoConfig.for_model("qwen3_5_text" if work.model == "hybrid" else "llama", **settings)


def _auto_class(work: Step) -> Any:
    import transformers

    return getattr(transformers, f"AutoModelFor{'SequenceClassification' if work.trainer == 'reward' else 'CausalLM'}")


def _loaded(auto: Any, work: Step, **options: Any) -> Any:
    try:
        return auto.from_pretrained(work.model, **options)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"--model {work.model} is none of {', '.join(SHAPES)}, and cannot be loaded: {str(error).splitlines()[0]}"
        ) from error


def model_for(work: Step, device: torch.device) -> Any:
    """The same weights at each call."""
    auto, config, dtype = _auto_class(work), _config(work), getattr(torch, work.dtype)
    torch.manual_seed(0)
    if work.model not in SHAPES:
        return _loaded(auto, work, config=config, dtype=dtype).to(device)
    with device:
        return auto.from_config(config, dtype=dtype)


def tokenizer_for(work: Step) -> Any:
    import transformers

    from fastpref._tools.tiny import byte_tokenizer

    return byte_tokenizer() if work.model in SHAPES else _loaded(transformers.AutoTokenizer, work)


def lora_config(work: Step) -> Any:
    import peft

    task = "SEQ_CLS" if work.trainer == "reward" else "CAUSAL_LM"
    return peft.LoraConfig(r=16, target_modules="all-linear", task_type=task)


def batches_for(work: Step) -> list[list[Example]]:
    """For each step, pairs with `prompt_ids`, `chosen_ids` and `rejected_ids`, or rollouts with `completion_ids`."""
    generator, count = np.random.default_rng(0), _BATCHES.get(work.model, 1)
    if work.data is not None:
        return _from_data(work, work.data, generator)
    vocab_size = _config(work).get_text_config().vocab_size

    def tokens(length: int) -> list[int]:
        return list(generator.integers(2, vocab_size, size=length).tolist())  # neither padding nor EOS

    def group() -> list[Example]:
        if work.lengths == "unshared":
            return [{"prompt_ids": tokens(ROLLOUT[0]), "completion_ids": tokens(ROLLOUT[1])} for _ in range(GROUP)]
        prompt, sizes = tokens(ROLLOUT[0]), np.linspace(0.5, 1.5, GROUP) * ROLLOUT[1]
        return [{"prompt_ids": prompt, "completion_ids": tokens(round(size))} for size in sizes]

    if work.trainer == "grpo":
        return [[rollout for _ in range(work.pairs // GROUP) for rollout in group()] for _ in range(count)]
    lengths = np.tile(EQUAL, (count, work.pairs, 1))
    if work.lengths != "equal":
        known = np.array(json.loads(resources.files(__package__).joinpath(f"{work.lengths}_lengths.json").read_bytes()))
        lengths = known[_typical(known, generator.integers(len(known), size=(1000, work.pairs)))[:count]]
    return [[dict(zip(_COLUMNS, map(tokens, pair), strict=True)) for pair in batch] for batch in lengths]


def _from_data(work: Step, source: str, generator: np.random.Generator) -> list[list[Example]]:
    from fastpref import hf

    rows = hf.load_rows(source)
    if len(rows) < work.pairs:
        raise ValueError(f"{source} has {len(rows)} rows, and a step takes {work.pairs}: give a smaller --pairs")
    pairs = hf.tokenize_pairs(tokenizer_for(work), rows[:_MOST_ROWS])
    lengths = np.array([[len(pair[name]) for name in _COLUMNS] for pair in pairs])
    drawn = np.array([generator.choice(len(pairs), work.pairs, replace=False) for _ in range(1000)])
    return [[{name: pairs[row][name] for name in _COLUMNS} for row in _typical(lengths, drawn)[0]]]


def _typical(lengths: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """The `drawn` batches, first those whose padded, unpadded and packed sizes are nearest the means. A few batches
    drawn blindly would say more about their luck than about the data."""
    batches = lengths[drawn]
    rows = batches[..., :1] + batches[..., 1:]
    sizes = np.stack([rows.max((1, 2)), rows.sum((1, 2)), batches.sum((1, 2))], 1)
    return np.asarray(drawn[np.abs(sizes / sizes.mean(0) - 1).max(1).argsort()])


def padded(rows: list[list[int]], side: Any = "right", value: int = 0) -> tuple[Tensor, Tensor]:
    """Token ids, and their attention mask."""
    ids = [torch.tensor(row) for row in rows]
    return pad_sequence(ids, True, value, side), pad_sequence([torch.ones_like(row) for row in ids], True, 0, side)
