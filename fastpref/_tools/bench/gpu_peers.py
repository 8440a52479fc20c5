"""The ways of the peers that need a GPU. Each library is imported only when its turn comes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastpref._tools.bench.jobs import Job, Scores, Tokens, Unsupported, composed, dpo
from fastpref._tools.bench.work import JOBS, Batch, Work


def liger(work: Work, device: torch.device) -> dict[str, Job]:
    """Its per-token operator chooses a kernel itself. On an H100 that raises without `liger-kernel[cutedsl]`."""
    if work.divergence:
        return _liger_divergences(work)
    from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    def dpo_loss(batch: Batch) -> Tensor:
        reference = {"ref_input": batch.ref_hidden, "ref_weight": batch.ref_weight}
        return LigerFusedLinearDPOLoss()(batch.weight, batch.hidden, batch.labels, **reference)[0]

    def mean_loss(batch: Batch) -> Tensor:
        return LigerFusedLinearCrossEntropyLoss()(batch.weight, batch.hidden.flatten(0, 1), batch.labels.flatten())

    ways = {"per token": composed(work, partial(_liger_scores, LigerFusedLinearScaledCrossEntropyFunction))}
    if work.is_dpo and not work.statistics:
        ways["DPO loss"] = dpo_loss
    if work.job == "sft" and not work.statistics:
        ways["mean loss"] = mean_loss
    return ways


def _liger_divergences(work: Work) -> dict[str, Job]:
    """Both return only the mean over the scored tokens. At a `beta` of 1 they give the reverse KL."""
    if not JOBS[work.job].gradients:
        raise Unsupported("has no divergence for each token")
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss
    from liger_kernel.transformers import LigerFusedLinearJSD

    def job(loss: Any, batch: Batch) -> Tensor:
        hidden, ref_hidden = batch.hidden.flatten(0, 1), batch.ref_hidden.flatten(0, 1)
        return loss(hidden, batch.weight, ref_hidden, batch.ref_weight, batch.labels.flatten())

    beta = 0.5 if work.divergence == "jsd" else 1.0
    chunked = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=beta)
    return {"Triton": partial(job, LigerFusedLinearJSD(jsd_beta=beta)), "compiled chunks": partial(job, chunked)}


def liger_cute(work: Work, device: torch.device) -> dict[str, Job]:
    """Its CuTe kernels for Hopper, called by name so that nothing can stand in for them."""
    if torch.cuda.get_device_capability(device) != (9, 0) or work.dtype != "bfloat16":
        raise Unsupported("needs bfloat16 on a Hopper GPU")
    from liger_kernel.ops.cutedsl.ops import fused_linear_cross_entropy_sm90 as reduced
    from liger_kernel.ops.cutedsl.ops import fused_scaled_cross_entropy_sm90 as per_token

    def mean_loss(batch: Batch) -> Tensor:
        hidden, labels = batch.hidden.flatten(0, 1), batch.labels.flatten()
        return reduced.liger_fused_linear_cross_entropy_sm90(hidden, batch.weight, labels)

    ways = {"per token": composed(work, partial(_liger_scores, per_token.LigerFusedScaledCrossEntropySM90Function))}
    return ways | ({"mean loss": mean_loss} if work.job == "sft" and not work.statistics else {})


def _liger_scores(function: Any, tokens: Tokens) -> Scores:
    # Temperature, ignore_index and m_tiles_per_cluster. An autograd function takes no keywords.
    arguments = (*tokens[:3], 1.0, -100, 1, tokens.entropy)
    if tokens.ids is not None:
        return function.apply(*arguments, tokens.ids)[-1], None
    found = function.apply(*arguments)
    return (-found[0], found[1]) if tokens.entropy else (-found, None)


def quack(work: Work, device: torch.device) -> dict[str, Job]:
    """Its kernel that stores exponentials returns one sum, so DPO calls it once a sequence. `sft` suits it best."""
    from quack.linear_cross_entropy import chunked_linear_cross_entropy, linear_cross_entropy_func

    def scorer(tokens: Tokens) -> Scores:
        hidden, weight, labels = tokens[:3]
        return -linear_cross_entropy_func(hidden, weight, None, labels, reduction="none", inplace_backward=True), None

    def sums(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        rows = zip(hidden, labels, strict=True)
        return -torch.stack([chunked_linear_cross_entropy(h, weight, y, reduction="sum") for h, y in rows])

    def dpo_loss(batch: Batch) -> Tensor:
        return dpo(sums(*batch[:3]), sums(batch.ref_hidden, batch.ref_weight, batch.labels))

    ways = {"full logits": composed(work, scorer)}
    if work.is_dpo:
        ways["a call a sequence"] = dpo_loss
    if work.job == "sft":
        ways["mean loss"] = lambda batch: chunked_linear_cross_entropy(*batch[:3])
    return ways


def cut_cross_entropy(work: Work, device: torch.device) -> dict[str, Job]:
    from cut_cross_entropy import linear_cross_entropy

    def scorer(tokens: Tokens) -> Scores:
        return -linear_cross_entropy(*tokens[:3], softcap=work.softcap, reduction="none"), None

    return {"": composed(work, scorer)}


def verl(work: Work, device: torch.device) -> dict[str, Job]:
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    return {"always with entropy": composed(work, lambda tokens: linear_cross_entropy(*tokens[:3], 1.0, "none"))}
