"""Each contender's ways to do a job, by the name of their settings. All are tried, and the fastest one is reported."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastpref._engine import backends
from fastpref._tools.bench.jobs import Job, composed, fused
from fastpref._tools.bench.work import Batch, Work

Contender = Callable[[Work, torch.device], dict[str, Job]]
Scores = tuple[Tensor, Tensor | None]


class Unsupported(Exception):
    """A contender does not offer this job, or not on this device."""


def ours(backend: str, work: Work, device: torch.device) -> dict[str, Job]:
    """fastpref's one way, named after the backend that runs. Loading that also builds it, outside the timed calls."""
    if work.job == "reward":
        return {"": fused(work)}
    multiply_adds = work.tokens * work.vocab_size * work.hidden_size
    module: Any = backends.load(backend, device, getattr(torch, work.dtype), multiply_adds)
    return {module.__name__.rpartition(".")[2].replace("_", " "): fused(work, backend)}


def _full_logits(softcap: float | None, hidden: Tensor, weight: Tensor, labels: Tensor, entropy: bool) -> Scores:
    logits = hidden @ weight.T
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    log_p = logits.log_softmax(-1, dtype=torch.float32)
    return log_p.gather(1, labels[:, None])[:, 0], -(log_p.exp() * log_p).sum(1) if entropy else None


def _plain(work: Work, device: torch.device) -> dict[str, Job]:
    return {"": composed(work, partial(_full_logits, work.softcap))}


def _compiled(work: Work, device: torch.device) -> dict[str, Job]:
    torch.compiler.reset()  # past a few shapes it would stop compiling
    if work.job == "reward":
        return {"": torch.compile(_plain(work, device)[""], dynamic=False)}

    @torch.compile(dynamic=False)
    def scorer(hidden: Tensor, weight: Tensor, labels: Tensor, entropy: bool) -> Scores:
        if entropy or work.softcap:
            return _full_logits(work.softcap, hidden, weight, labels, entropy)
        return -torch.nn.functional.cross_entropy((hidden @ weight.T).float(), labels, reduction="none"), None

    return {"": composed(work, scorer)}


def _trl(work: Work, device: torch.device) -> dict[str, Job]:
    from trl.kernels import ChunkedLogProbFunction

    _require(work, device, softcap=True, entropy=True, cpu=True)

    def scorer(chunk: int, hidden: Tensor, weight: Tensor, labels: Tensor, entropy: bool) -> Scores:
        outputs = ("entropy",) if entropy else ()
        return ChunkedLogProbFunction.apply(hidden, weight, None, labels, 1.0, chunk, work.softcap, 1.0, outputs)[:2]

    sizes = (32_768, 65_536) if device.type == "cuda" else (512, 2048, 32_768)  # its trainers use 32,768
    chunks = sorted({min(size, work.vocab_size) for size in sizes})
    return {f"chunks of {chunk}": composed(work, partial(scorer, chunk)) for chunk in chunks}


def _liger(work: Work, device: torch.device) -> dict[str, Job]:
    from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction

    _require(work, device, entropy=True)

    def scorer(hidden: Tensor, weight: Tensor, labels: Tensor, entropy: bool) -> Scores:
        found = LigerFusedLinearScaledCrossEntropyFunction.apply(hidden, weight, labels, return_entropy=entropy)
        return (-found[0], found[1]) if entropy else (-found, None)

    def dpo(batch: Batch) -> Tensor:
        reference = {"ref_input": batch.ref_hidden, "ref_weight": batch.ref_weight}
        return LigerFusedLinearDPOLoss()(batch.weight, batch.hidden, batch.labels, **reference)[0]

    whole_loss = work.job.startswith("dpo") and not work.statistics
    return {"per token": composed(work, scorer)} | ({"DPO loss": dpo} if whole_loss else {})


def _cut_cross_entropy(work: Work, device: torch.device) -> dict[str, Job]:
    from cut_cross_entropy import linear_cross_entropy

    _require(work, device, softcap=True)

    def scorer(hidden: Tensor, weight: Tensor, labels: Tensor, entropy: bool) -> Scores:
        return -linear_cross_entropy(hidden, weight, labels, softcap=work.softcap, reduction="none"), None

    return {"": composed(work, scorer)}


def _verl(work: Work, device: torch.device) -> dict[str, Job]:
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    _require(work, device, entropy=True)
    return {"always with entropy": composed(work, lambda h, w, y, entropy: linear_cross_entropy(h, w, y, 1.0, "none"))}


def _torch_linear_cross_entropy(work: Work, device: torch.device) -> dict[str, Job]:
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        raise Unsupported(f"not in torch {torch.__version__}")
    _require(work, device, cpu=True)

    def scorer(hidden: Tensor, weight: Tensor, labels: Tensor, entropy: bool) -> Scores:
        options = torch.nn.LinearCrossEntropyOptions()
        return -torch.nn.functional.linear_cross_entropy(
            hidden, weight, labels, reduction="none", options=options
        ), None

    return {"chunked": composed(work, scorer)}


def _require(
    work: Work, device: torch.device, *, softcap: bool = False, entropy: bool = False, cpu: bool = False
) -> None:
    """The flags say what the peer offers."""
    if work.job == "reward":
        raise Unsupported("has no reward head")
    if device.type == "cpu" and not cpu:
        raise Unsupported("needs a GPU")
    if work.softcap and not softcap:
        raise Unsupported("has no softcap")
    if (work.statistics or work.job == "rlpr") and not entropy:
        raise Unsupported("has no entropy")


PEERS: dict[str, Contender] = {
    "plain": _plain,
    "compile": _compiled,
    "trl": _trl,
    "liger": _liger,
    "cce": _cut_cross_entropy,
    "verl": _verl,
    "torch-lce": _torch_linear_cross_entropy,
}
FULL_LOGITS = ("plain", "compile")
