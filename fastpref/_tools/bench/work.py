"""The size of a head job, and its random inputs."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpref import reference
from fastpref._common.types import DivergenceKind


class JobKind(NamedTuple):
    summary: str
    matmuls: int  # the fewest that a method with full logits needs
    gradients: int  # none; the hidden states'; or also the weight's
    ids: int = 0  # for each token, by default
    divergence: DivergenceKind | None = None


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
    "rlpr-frozen": JobKind("the same, and only the hidden gradient", 2, 1),
    "gspo": JobKind("GSPO through linear_loss, and both gradients", 3, 2),
    "sft": JobKind("the mean cross-entropy, and both gradients", 3, 2),
    "label": JobKind("a weighted sum of token_logprobs, and both gradients", 3, 2),
    "gather": JobKind("the same of the top 32 ids a token, as in distillation", 3, 2, ids=32),
    "replay": JobKind("the same of the label, normalised over the top 64 ids", 3, 2, ids=64),
    "top": JobKind("the 32 likeliest ids and their log-probs", 1, 0, ids=32),
    "kl-score": JobKind("each token's exact KL from a reference, without a gradient", 2, 0, divergence="reverse_kl"),
    "kl-frozen": JobKind("its mean, and the hidden gradient", 3, 1, divergence="reverse_kl"),
    "kl": JobKind("the same, and the weight gradient", 4, 2, divergence="reverse_kl"),
    "jsd-frozen": JobKind("the mean JSD, and the hidden gradient", 3, 1, divergence="jsd"),
    "jsd": JobKind("the same, and the weight gradient", 4, 2, divergence="jsd"),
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
    ids: int = 0  # for each token, in the gather, replay and top jobs

    @property
    def is_dpo(self) -> bool:
        return self.job in ("dpo", "dpo-frozen")

    @property
    def is_rlpr(self) -> bool:
        return self.job in ("rlpr", "rlpr-frozen")

    @property
    def divergence(self) -> DivergenceKind | None:
        return JOBS[self.job].divergence

    @property
    def needs(self) -> list[str]:
        """What a contender must offer beyond a label's log-prob."""
        needs = {
            "reward head": self.job == "reward",
            "divergence": self.divergence,
            "top k": self.job == "top",
            "softcap": self.softcap,
            "entropy": self.statistics or self.is_rlpr,
            "ids": self.job == "gather",
            "support": self.job == "replay",
        }
        return [name for name, needed in needs.items() if needed]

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
            f"{self.ids} ids" if self.ids else "",
            "statistics" if self.statistics else "",
            f"softcap {self.softcap:g}" if self.softcap else "",
            f"workspace {self.workspace_mib:g} MiB" if self.workspace_mib != Work.workspace_mib else "",
        ]
        size = f"H={self.hidden_size}, V={1 if self.job == 'reward' else self.vocab_size}, {self.tokens} tokens"
        return ", ".join([f"{self.job}: {size}", self.dtype, *filter(None, extras)])

    @property
    def least_bytes(self) -> int:
        """For the inputs and the float32 answer that results are checked against."""
        positions = self.rows * self.length
        return (
            20 * (self.hidden_size * (self.vocab_size + positions) + self.ids * positions)
            + 16 * _CHUNK * self.vocab_size
        )


class Batch(NamedTuple):
    hidden: Tensor  # [rows, length, H]
    weight: Tensor
    labels: Tensor
    ref_hidden: Tensor
    ref_weight: Tensor
    old_logprobs: Tensor
    advantages: Tensor  # [rows]
    ids: Tensor  # [rows, length, K]: each token's likeliest, or −1 where it is ignored
    teacher: Tensor  # probabilities over them

    @property
    def leaves(self) -> list[Tensor]:
        return [tensor for tensor in (self.hidden, self.weight) if tensor.requires_grad]

    def narrowed(self, vocab_size: int) -> "Batch":
        """The same tokens under the first rows of the head."""
        labels, ids = (x.where(x < 0, x % vocab_size) for x in (self.labels, self.ids))
        weight = self.weight[:vocab_size].detach().requires_grad_(self.weight.requires_grad)
        return self._replace(weight=weight, labels=labels, ids=ids, ref_weight=self.ref_weight[:vocab_size])


def make_batch(work: Work, device: torch.device) -> Batch:
    """Labels are sampled from the model, and the reference is near the policy, as in training.

    In a divergence it is as far as a teacher, at a KL of about 0.3. Much nearer, bfloat16 logits fail the check.
    """
    generator = torch.Generator(device).manual_seed(0)
    dtype, shape = getattr(torch, work.dtype), (work.rows, work.length)
    seeded: dict[str, Any] = {"generator": generator, "device": device}
    hidden = torch.randn(*shape, work.hidden_size, dtype=dtype, **seeded)
    weight = torch.randn(1 if work.job == "reward" else work.vocab_size, work.hidden_size, dtype=dtype, **seeded)
    weight *= _LOGIT_DEVIATION / math.sqrt(work.hidden_size)

    counts = (torch.arange(work.rows, device=device) + work.tokens) // work.rows
    scored = torch.arange(work.length, device=device) < counts[:, None]
    labels, old_logprobs = torch.full(shape, IGNORED, device=device), torch.zeros(shape, device=device)
    ids, teacher = torch.full((*shape, work.ids), -1, device=device), torch.zeros(*shape, work.ids, device=device)
    wide = weight.float()
    samples = [_sample(work, chunk, wide, seeded) for chunk in hidden[scored].split(_CHUNK)]
    for out, parts in zip((labels, old_logprobs, ids, teacher), zip(*samples, strict=True), strict=True):
        out[scored] = torch.cat(parts)

    ref_hidden = hidden + (0.3 if work.divergence else 0.02) * torch.randn(hidden.shape, dtype=dtype, **seeded)
    advantages = torch.randn(work.rows, **seeded)
    batch = Batch(hidden, weight, labels, ref_hidden, weight.clone(), old_logprobs, advantages, ids, teacher)
    hidden.requires_grad_(JOBS[work.job].gradients > 0)
    weight.requires_grad_(JOBS[work.job].gradients > 1)
    return batch


def _sample(work: Work, hidden: Tensor, weight: Tensor, seeded: dict[str, Any]) -> tuple[Tensor, ...]:
    """Labels and their log-probs; the likeliest ids and a teacher's probabilities. A label is among its ids, if any."""
    log_p = reference.logits(hidden, weight, softcap=work.softcap).log_softmax(-1)
    top, ids = log_p.topk(work.ids)
    sums = (top if work.ids else log_p).softmax(1).cumsum_(1)
    draws = torch.rand(len(hidden), 1, **seeded)  # one a token, where `multinomial` takes one a logit
    picks = torch.searchsorted(sums, draws).clamp_(max=sums.shape[1] - 1)
    labels = ids.gather(1, picks) if work.ids else picks
    return labels[:, 0], log_p.gather(1, labels)[:, 0], ids, (top + torch.randn(top.shape, **seeded)).softmax(1)
