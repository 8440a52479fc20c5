"""Small, awkward problems, each run through one schedule and compared with the reference."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import fastpref
from fastpref import reference
from fastpref._engine.head import padded
from fastpref._engine.workspace import MIB
from fastpref._tools.verify.accuracy import GRADIENT_TOLERANCE, Finding, compare_gradients, compare_values

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

SCHEDULES = {"score": 0.3, "frozen": 0.5, "kept": 2.0, "recomputed": 0.9, "entropy": 0.5, "dpo": 0.55, "rlpr": 0.55}
"""The workspace, as a share of the scored logits, that sends a problem down each path in several chunks or groups."""


@dataclass(frozen=True)
class Problem:
    rows: int
    tokens: int
    depth: int
    vocabulary: int
    ignored: float = 0.25
    deviation: float = 3.0
    bias: bool = False
    strided: bool = False  # sliced hidden states, and a column-major weight that starts off any alignment
    options: dict[str, Any] = field(default_factory=dict)

    def tensors(self, dtype: torch.dtype, device: torch.device | str, seed: int) -> tuple[list[Tensor], Tensor]:
        """Hidden, weight and any bias; then labels."""
        generator = torch.Generator().manual_seed(seed)

        def normal(*shape: int, deviation: float = 1.0) -> Tensor:
            return (torch.randn(shape, generator=generator) * deviation).to(device, dtype)

        shape, spread = (self.rows, self.tokens), self.deviation / math.sqrt(self.depth)
        if self.strided:
            hidden = normal(self.rows, self.tokens + 1, self.depth)[:, :-1]
            weight = normal(self.vocabulary * self.depth + 1, deviation=spread)[1:].view(self.depth, -1).T
        else:
            hidden, weight = normal(*shape, self.depth), normal(self.vocabulary, self.depth, deviation=spread)
        labels = torch.randint(self.vocabulary, shape, generator=generator)
        labels.view(-1)[::7] = self.vocabulary - 1
        labels[torch.rand(shape, generator=generator) < self.ignored] = -100
        return [hidden, weight, *([normal(self.vocabulary)] if self.bias else [])], labels.to(device)


PROBLEMS = {
    "plain": Problem(6, 8, 64, 768, ignored=0),
    "ragged": Problem(6, 11, 40, 601, deviation=1, bias=True, options={"temperature": 0.7}),
    "capped": Problem(6, 9, 20, 515, strided=True, options={"softcap": 6.0, "logit_scale": 1.5}),
    "steep": Problem(6, 9, 32, 530, deviation=14),
}
GPU_PROBLEMS = {"tiled": Problem(6, 301, 328, 9001, bias=True)}


def check(
    problem: Problem, schedule: str, backend: str, dtype: torch.dtype, device: torch.device | str, seed: int = 0
) -> list[Finding]:
    tensors, labels = problem.tensors(dtype, device, seed)
    trained = {"score": 0, "frozen": 1}.get(schedule, 3)
    logits_mib = max(int((labels != -100).sum()), 1) * padded(problem.vocabulary) * dtype.itemsize / MIB
    fused = {"backend": backend, "workspace_mib": SCHEDULES[schedule] * logits_mib}
    noise = torch.randn((3, *labels.shape), generator=torch.Generator().manual_seed(seed + 1)).to(device)
    noise[0].view(-1)[2::5] = 0
    job = {"dpo": _dpo, "rlpr": _rlpr}.get(schedule, _statistics)

    def run(library: Any, inputs: list[Tensor], **extra: Any) -> tuple[dict[str, Tensor], list[Tensor | None]]:
        leaves = [tensor.detach().requires_grad_(i < trained) for i, tensor in enumerate(inputs)]
        options = problem.options | extra | {"bias": leaves[2] if problem.bias else None}
        loss, values = job(library, schedule, (leaves[0], leaves[1], labels), options, noise)
        if trained:
            (loss * 3).backward()
        return values, [leaf.grad for leaf in leaves[:trained]]

    values, grads = run(fastpref, tensors, **fused)
    true_values, true_grads = run(reference, [tensor.double() for tensor in tensors])
    findings = [compare_values(name, values[name], true_values[name]) for name in values]
    for name, grad, true_grad in zip(("hidden", "weight", "bias"), grads, true_grads, strict=False):
        assert true_grad is not None
        findings.append(compare_gradients(f"{name} gradient", grad, true_grad, GRADIENT_TOLERANCE[dtype]))
    return findings


Inputs = tuple[Tensor, Tensor, Tensor]
Outcome = tuple[Tensor, dict[str, Tensor]]


def _statistics(library: Any, schedule: str, inputs: Inputs, options: dict[str, Any], noise: Tensor) -> Outcome:
    if schedule in ("frozen", "recomputed"):
        values = {"logprobs": library.token_logprobs(*inputs, **options)}
    else:
        values = library.token_stats(*inputs, **options)._asdict()
    loss = (values["logprobs"] * noise[0]).sum()
    return loss + (values["entropy"] * noise[1]).sum() if schedule == "entropy" else loss, values


def _near_truth(of: Callable[..., Tensor], inputs: Inputs, options: dict[str, Any]) -> Tensor:
    """Log-probs to stand for a reference or an old policy, the same on both sides of a comparison."""
    head = {name: value for name, value in options.items() if name not in ("backend", "workspace_mib")}
    with torch.no_grad():
        return of(inputs[0].double(), inputs[1].double(), inputs[2], **head).float()


def _dpo(library: Any, schedule: str, inputs: Inputs, options: dict[str, Any], noise: Tensor) -> Outcome:
    ref = _near_truth(reference.sequence_logprobs, inputs, options) + 5 * noise[1, :, 0]
    if library is reference:
        logps = reference.sequence_logprobs(*inputs, **options)
        loss = fastpref.dpo_loss(*logps.chunk(2), *ref.chunk(2)).loss
    else:
        loss = fastpref.linear_dpo_loss(*inputs, ref_logps=ref, **options).loss
    return loss, {"loss": loss}


def _rlpr(library: Any, schedule: str, inputs: Inputs, options: dict[str, Any], noise: Tensor) -> Outcome:
    old = _near_truth(reference.token_logprobs, inputs, options) + 0.4 * noise[1].round()  # far from the clip's edges
    hidden, weight, labels = inputs
    common: dict[str, Any] = {"entropy_coef": 0, "num_tokens": 10}
    if library is reference:
        logprobs = reference.token_logprobs(hidden, weight, labels, **options)
        loss = fastpref.rlpr_loss(logprobs, old, noise[0], labels != -100, **common).loss
    else:
        loss = fastpref.linear_rlpr_loss(hidden, weight, labels, old, noise[0], **common, **options).loss
    return loss, {"loss": loss}
