"""The size of a head job, and its random inputs."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpref import reference

HEADS = {"small": (256, 16_384), "0.5B": (896, 151_936), "1B": (2048, 128_256), "8B": (4096, 128_256)}
JOBS = {
    "score": "log-probs without a gradient",
    "dpo-frozen": "reference, policy and hidden gradient",
    "dpo": "the same, and the weight gradient",
    "rlpr": "RLPR's loss with its entropy bonus, and both gradients",
    "reward": "the scalar head and the margin loss, and both gradients",
}
IGNORED = -100
_LOGIT_DEVIATION = 3
_CHUNK = 1024


@dataclass(frozen=True)
class Work:
    job: str
    depth: int
    vocabulary: int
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
    def title(self) -> str:
        extras = [
            f"{self.scored:.0%} scored" if self.scored < 1 else "",
            "statistics" if self.statistics else "",
            f"softcap {self.softcap:g}" if self.softcap else "",
            f"workspace {self.workspace_mib:g} MiB" if self.workspace_mib != Work.workspace_mib else "",
        ]
        size = f"H={self.depth}, V={1 if self.job == 'reward' else self.vocabulary}, {self.tokens} tokens"
        return ", ".join([f"{self.job}: {size}", self.dtype, *filter(None, extras)])

    @property
    def least_bytes(self) -> int:
        """For the inputs and the float32 answer that results are checked against."""
        return 20 * self.depth * (self.vocabulary + self.rows * self.length) + 16 * _CHUNK * self.vocabulary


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


def make_batch(work: Work, device: torch.device) -> Batch:
    """Labels are sampled from the model, and the reference is near the policy, as in training."""
    generator = torch.Generator(device).manual_seed(0)
    dtype, shape = getattr(torch, work.dtype), (work.rows, work.length)
    seeded: dict[str, Any] = {"generator": generator, "device": device}
    hidden = torch.randn(*shape, work.depth, dtype=dtype, **seeded)
    weight = torch.randn(1 if work.job == "reward" else work.vocabulary, work.depth, dtype=dtype, **seeded)
    weight *= _LOGIT_DEVIATION / math.sqrt(work.depth)

    counts = (torch.arange(work.rows, device=device) + work.tokens) // work.rows
    scored = torch.arange(work.length, device=device) < counts[:, None]
    labels, old_logprobs = torch.full(shape, IGNORED, device=device), torch.zeros(shape, device=device)
    sampled, logprobs, wide = [], [], weight.float()
    for chunk in hidden[scored].split(_CHUNK):
        log_p = reference.logits(chunk, wide, softcap=work.softcap).log_softmax(-1)
        sampled.append(torch.multinomial(log_p.exp(), 1, generator=generator))
        logprobs.append(log_p.gather(1, sampled[-1]))
    labels[scored], old_logprobs[scored] = torch.cat(sampled)[:, 0], torch.cat(logprobs)[:, 0]

    ref_hidden = hidden + 0.02 * torch.randn(hidden.shape, dtype=dtype, **seeded)
    batch = Batch(hidden, weight, labels, ref_hidden, weight.clone(), old_logprobs, torch.randn(work.rows, **seeded))
    hidden.requires_grad_(work.job != "score")
    weight.requires_grad_(work.job not in ("score", "dpo-frozen"))
    return batch
