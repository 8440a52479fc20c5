"""Small, awkward problems, each run through one schedule and compared with the reference."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastpref
from fastpref import reference
from fastpref._autograd.inputs import Schedule
from fastpref._autograd.schedule import log
from fastpref._engine.head import padded
from fastpref._engine.two_head_store import as_one_head
from fastpref._engine.workspace import MIB, Workspace
from fastpref._tools.verify import losses
from fastpref._tools.verify.accuracy import GRADIENT_TOLERANCE, Finding, compare_gradients, compare_values

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class Route(NamedTuple):
    """A way to send a problem through a schedule."""

    loss: Callable[[losses.Call], losses.Outcome]
    trained: int  # how many of hidden, weight and bias
    workspace: float  # as a share of what there is to store, so that there are several chunks or groups
    schedule: Schedule | None  # None makes no pass over the vocabulary
    heads: int = 1

    def expected(self, problem: "Problem", dtype: torch.dtype) -> list[str]:
        """The schedules that must run. float16 and an entropy bonus under a softcap have fewer to choose from."""
        if self.schedule is None:
            return []
        if self.heads == 2 and self.trained and dtype == torch.float16:
            return ["cached"]
        capped_bonus = self.loss is losses.rlpr_with_bonus and "softcap" in problem.options
        return ["score" if dtype == torch.float16 or capped_bonus else self.schedule]


SCHEDULES = {
    "score": Route(losses.logged_statistics, 0, 0.3, "score"),
    "frozen": Route(losses.logprobs, 1, 0.5, "frozen_head"),
    "kept": Route(losses.logged_statistics, 3, 2.0, "cached"),
    "recomputed": Route(losses.logprobs, 3, 0.9, "cached"),
    "entropy": Route(losses.entropy, 3, 0.9, "cached"),
    "dpo": Route(losses.dpo, 3, 0.55, "single_pass"),
    "rlpr": Route(losses.rlpr, 3, 0.55, "single_pass"),
    "bonus": Route(losses.rlpr_with_bonus, 3, 0.55, "single_pass"),
    "frozen-bonus": Route(losses.rlpr_with_bonus, 1, 0.55, "single_pass"),
    "coupled": Route(losses.coupled, 3, 0.55, "single_pass"),
    "ids": Route(losses.several_ids, 3, 0.9, "cached"),
    "frozen-ids": Route(losses.several_ids, 1, 0.5, "frozen_head"),
    "support": Route(losses.support, 3, 0.5, None),
    "top": Route(losses.top, 0, 0.3, "score"),
    "kl": Route(losses.divergence("reverse_kl"), 3, 0.8, "cached", heads=2),
    "frozen-kl": Route(losses.divergence("forward_kl", alone=True), 1, 0.6, "frozen_head", heads=2),
    "jsd": Route(losses.divergence("jsd"), 3, 0.8, "cached", heads=2),
    "distil": Route(losses.distillation("jsd"), 3, 0.55, "single_pass", heads=2),
    "frozen-distil": Route(losses.distillation("reverse_kl"), 1, 0.55, "single_pass", heads=2),
}
"""The routes, by the names that `fastpref verify --schedule` takes."""


@dataclass(frozen=True)
class Problem:
    rows: int
    tokens: int
    hidden_size: int
    vocab_size: int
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

        shape, spread = (self.rows, self.tokens), self.deviation / math.sqrt(self.hidden_size)
        if self.strided:
            hidden = normal(self.rows, self.tokens + 1, self.hidden_size)[:, :-1]
            weight = normal(self.vocab_size * self.hidden_size + 1, deviation=spread)[1:].view(self.hidden_size, -1).T
        else:
            hidden, weight = (
                normal(*shape, self.hidden_size),
                normal(self.vocab_size, self.hidden_size, deviation=spread),
            )
        labels = torch.randint(self.vocab_size, shape, generator=generator)
        labels.view(-1)[::7] = self.vocab_size - 1
        labels[torch.rand(shape, generator=generator) < self.ignored] = -100
        return [hidden, weight, *([normal(self.vocab_size)] if self.bias else [])], labels.to(device)

    def reference_for(self, tensors: list[Tensor], seed: int) -> fastpref.ReferenceHead:
        """A wider head that resembles the one in `tensors`, as a teacher does its student, under its own transform."""
        hidden, weight, *bias = tensors
        more, _ = replace(self, hidden_size=8, deviation=self.deviation / 3).tensors(hidden.dtype, hidden.device, seed)
        scale, softcap = self.options.get("logit_scale", 1.0), self.options.get("softcap")
        hidden, weight = torch.cat([hidden, more[0]], -1), torch.cat([weight, more[1]], -1)
        return fastpref.ReferenceHead(
            hidden, weight, bias[0] / 2 if bias else None, scale * 1.1, softcap and softcap + 2
        )


PROBLEMS = {
    "plain": Problem(6, 8, 64, 768, ignored=0),
    "ragged": Problem(6, 11, 40, 601, deviation=1, bias=True, options={"temperature": 0.7}),
    "capped": Problem(6, 9, 20, 515, strided=True, options={"softcap": 6.0, "logit_scale": 1.5}),
    "steep": Problem(6, 9, 32, 530, deviation=14),
}
GPU_PROBLEMS = {"tiled": Problem(6, 301, 328, 9001, bias=True), "aligned": Problem(6, 301, 320, 9216)}


def check(
    problem: Problem,
    name: str,
    backend: str,
    dtype: torch.dtype,
    device: torch.device | str,
    seed: int = 0,
    *,
    check_schedule: bool = False,
) -> list[Finding]:
    """With `check_schedule`, any schedule but the route's is a failure. A problem may be too small for that one."""
    route, (tensors, labels) = SCHEDULES[name], problem.tensors(dtype, device, seed)
    logits_mib = max(int((labels != -100).sum()), 1) * padded(problem.vocab_size) * dtype.itemsize / MIB
    if route.heads == 2:
        logits_mib *= MIB / as_one_head(Workspace(MIB), dtype).size
    ref = problem.reference_for(tensors, seed + 2)
    noise = torch.randn((3, *labels.shape), generator=torch.Generator().manual_seed(seed + 1)).to(device)
    noise[0].view(-1)[2::5] = 0

    def run(library: ModuleType, inputs: list[Tensor], **extra: Any) -> tuple[dict[str, Tensor], list[Tensor | None]]:
        leaves = [tensor.detach().requires_grad_(i < route.trained) for i, tensor in enumerate(inputs)]
        options = problem.options | extra | {"bias": leaves[2] if problem.bias else None}
        loss, values = route.loss(losses.Call(library, (leaves[0], leaves[1], labels), options, noise, ref))
        if route.trained:
            (loss * 3).backward()
        return values, [leaf.grad for leaf in leaves[: route.trained]]

    with _without_tf32(), schedules_run() as ran:
        values, grads = run(fastpref, tensors, backend=backend, workspace_mib=route.workspace * logits_mib)
    true_values, true_grads = run(reference, [tensor.double() for tensor in tensors])
    findings = [compare_values(quantity, values[quantity], true_values[quantity]) for quantity in values]
    for leaf, grad, true_grad in zip(("hidden", "weight", "bias"), grads, true_grads, strict=False):
        assert true_grad is not None
        findings.append(compare_gradients(f"{leaf} gradient", grad, true_grad, GRADIENT_TOLERANCE[dtype]))
    if check_schedule and ran != route.expected(problem, dtype):
        findings.append(Finding.failure(f"ran {'+'.join(ran) or 'no schedule'}"))
    return findings


@contextmanager
def schedules_run() -> Iterator[list[str]]:
    """Collects the name of each schedule that runs."""
    names: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno == logging.DEBUG:
            names.append(record.getMessage())
        return False

    level = log.level
    log.setLevel(logging.DEBUG)
    log.addFilter(collect)
    try:
        yield names
    finally:
        log.removeFilter(collect)
        log.setLevel(level)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """float32 matmuls follow these global flags, and the tolerances are for full precision."""
    flags: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    before = [each.fp32_precision for each in flags]
    try:
        for each in flags:
            each.fp32_precision = "ieee"
        yield
    finally:
        for each, precision in zip(flags, before, strict=True):
            each.fp32_precision = precision
