"""The size of a head job, and its random inputs."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpref import reference


class JobKind(NamedTuple):
    summary: str
    matmuls: int  # the fewest products with the whole head that it can be done in
    gradients: int  # none; the hidden states'; or also the weight's


HEADS = {  # H and V
    "small": (256, 16_384),
    "135M": (576, 49_152),  # SmolLM2
    "0.5B": (896, 151_936),  # Qwen2.5
    "1B": (2048, 128_256),  # Llama 3.2
    "8B": (4096, 128_256),  # Llama 3.1
}
JOBS = {
    "score": JobKind("log-probs without a gradient", 1, 0),
    "dpo-frozen": JobKind("reference, policy and hidden gradient", 3, 1),
    "dpo": JobKind("the same, and the weight gradient", 4, 2),
    "rlpr": JobKind("RLPR's loss with its entropy bonus, and both gradients", 3, 2),
    "reward": JobKind("the scalar head and the margin loss, and both gradients", 1, 2),
}
IGNORED = -100
_LOGIT_DEVIATION = 3
_CHUNK = 1024
_STORED_KEYS = {"hidden_size": "depth", "vocab_size": "vocabulary"}


@dataclass(frozen=True)
class Work:
    job: str
    hidden_size: int
    vocab_size: int
    tokens: int  # that are scored
    dtype: str = "bfloat16"
    scored: float = 1.0  # their share of the positions
    statistics: bool = False
    softcap: float | None = None
    workspace_mib: float = 640

    @property
    def rows(self) -> int:
        """Four pairs, or more so that no completion exceeds 1,024 tokens."""
        return 2 * max(4, -(-self.tokens // 2048))

    @property
    def length(self) -> int:
        return round(-(-self.tokens // self.rows) / self.scored)

    @property
    def case(self) -> dict[str, Any]:
        """The fields, under the keys that result files use."""
        return {_STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}

    @property
    def title(self) -> str:
        extras = [
            f"{self.scored:.0%} scored" if self.scored < 1 else "",
            "statistics" if self.statistics else "",
            f"softcap {self.softcap:g}" if self.softcap else "",
            f"workspace {self.workspace_mib:g} MiB" if self.workspace_mib != Work.workspace_mib else "",
        ]
        size = f"H={self.hidden_size}, V={1 if self.job == 'reward' else self.vocab_size}, {self.tokens} tokens"
        return ", ".join([f"{self.job}: {size}", self.dtype, *filter(None, extras)])

    @property
    def least_bytes(self) -> int:
        """For the inputs and the float32 answer that results are checked against."""
        return 20 * self.hidden_size * (self.vocab_size + self.rows * self.length) + 16 * _CHUNK * self.vocab_size


class Batch(NamedTuple):
    hidden: Tensor  # [rows, length, H]
    weight: Tensor
    labels: Tensor
    ref_hidden: Tensor
    ref_weight: Tensor
    old_logprobs: Tensor
    advantages: Tensor

    @property
    def leaves(self) -> list[Tensor]:
        return [tensor for tensor in (self.hidden, self.weight) if tensor.requires_grad]

    def narrowed(self, vocab_size: int) -> "Batch":
        """The same tokens under the first rows of the head."""
        labels = self.labels.where(self.labels == IGNORED, self.labels % vocab_size)
        weight = self.weight[:vocab_size].detach().requires_grad_(self.weight.requires_grad)
        return self._replace(weight=weight, labels=labels, ref_weight=self.ref_weight[:vocab_size])


def make_batch(work: Work, device: torch.device) -> Batch:
    """Labels are sampled from the model, and the reference is near the policy, as in training."""
    generator = torch.Generator(device).manual_seed(0)
    dtype, shape = getattr(torch, work.dtype), (work.rows, work.length)
    seeded: dict[str, Any] = {"generator": generator, "device": device}
    hidden = torch.randn(*shape, work.hidden_size, dtype=dtype, **seeded)
    weight = torch.randn(1 if work.job == "reward" else work.vocab_size, work.hidden_size, dtype=dtype, **seeded)
    weight *= _LOGIT_DEVIATION / math.sqrt(work.hidden_size)

    counts = (torch.arange(work.rows, device=device) + work.tokens) // work.rows
    scored = torch.arange(work.length, device=device) < counts[:, None]
    labels, old_logprobs = torch.full(shape, IGNORED, device=device), torch.zeros(shape, device=device)
    sampled, logprobs, wide = [], [], weight.float()
    for chunk in hidden[scored].split(_CHUNK):
        log_p = reference.logits(chunk, wide, softcap=work.softcap).log_softmax(-1)
        draws = torch.rand(len(chunk), 1, **seeded)  # one a token, where `multinomial` takes one a logit
        sampled.append(torch.searchsorted(log_p.exp().cumsum_(1), draws).clamp_(max=len(weight) - 1))
        logprobs.append(log_p.gather(1, sampled[-1]))
    labels[scored], old_logprobs[scored] = torch.cat(sampled)[:, 0], torch.cat(logprobs)[:, 0]

    ref_hidden = hidden + 0.02 * torch.randn(hidden.shape, dtype=dtype, **seeded)
    batch = Batch(hidden, weight, labels, ref_hidden, weight.clone(), old_logprobs, torch.randn(work.rows, **seeded))
    hidden.requires_grad_(JOBS[work.job].gradients > 0)
    weight.requires_grad_(JOBS[work.job].gradients > 1)
    return batch
