"""Each head job, through fastpref and through any other source of log-probs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import fastpref
from fastpref._tools.bench.work import IGNORED, JOBS, Batch, Work


class Tokens(NamedTuple):
    """What a scorer is asked. No label is ignored."""

    hidden: Tensor  # [N, H]
    weight: Tensor
    labels: Tensor  # [N]
    entropy: bool = False
    ids: Tensor | None = None  # [N, K], to score in place of the labels
    support: Tensor | None = None  # [N, K], to normalise over
    top: int = 0  # how many of the largest log-probs to give in place of the label's
    ref_hidden: Tensor | None = None  # [N, H], for a divergence in place of the log-probs
    ref_weight: Tensor | None = None
    kind: str | None = None  # "reverse_kl", or "jsd" with β = 1/2


class Answer(NamedTuple):
    value: Tensor
    gradients: tuple[Tensor, ...]


class Unsupported(Exception):
    """A contender does not offer this job, or not on this device."""


Job = Callable[[Batch], Tensor]
"""Gives the loss, or each token's values if there is no gradient."""

Scores = tuple[Tensor, Tensor | None]
"""Log-probs, and the entropy if it was asked for."""


def run(job: Job, batch: Batch) -> Answer:
    value = job(batch)
    return Answer(value.detach(), torch.autograd.grad(value, batch.leaves) if batch.leaves else ())


def fused(work: Work, backend: str = "auto") -> Job:
    options: dict[str, Any] = {"softcap": work.softcap, "workspace_mib": work.workspace_mib, "backend": backend}

    def job(batch: Batch) -> Tensor:
        inputs, loss = batch[:3], partial(_loss, work, batch)
        if work.job == "reward":
            rewards = fastpref.last_token_rewards(batch.hidden, batch.weight, batch.labels != IGNORED)
            return fastpref.margin_ranking_loss(*rewards.chunk(2)).loss
        if work.job == "top":
            return fastpref.topk_logprobs(*batch[:2], work.ids, mask=batch.labels != IGNORED, **options).logprobs
        if kind := work.divergence:
            ref = fastpref.ReferenceHead(batch.ref_hidden, batch.ref_weight, softcap=work.softcap)
            if not batch.leaves:
                return fastpref.token_divergence(*inputs, ref, kind=kind, **options).divergence
            return fastpref.linear_divergence_loss(
                *inputs, ref, lambda t: loss(t.divergence), kind=kind, **options
            ).loss
        if work.is_rlpr:
            return fastpref.linear_rlpr_loss(*inputs, batch.old_logprobs, batch.advantages, **options).loss
        if work.job in ("gspo", "sft"):
            return fastpref.linear_loss(*inputs, loss, entropy=work.statistics, **options).loss
        if work.job == "gather":
            return loss(fastpref.gather_logprobs(batch.hidden, batch.weight, batch.ids, **options))
        if work.is_dpo and not work.statistics:
            ref_hidden, ref_weight = batch.ref_hidden, batch.ref_weight
            return fastpref.linear_dpo_loss(*inputs, ref_hidden=ref_hidden, ref_weight=ref_weight, **options).loss
        own: dict[str, Any] = options | ({"support": batch.ids} if work.job == "replay" else {})
        logprobs = (
            fastpref.token_stats(*inputs, **own)[0] if work.statistics else fastpref.token_logprobs(*inputs, **own)
        )
        if work.is_dpo:
            ref_logps = fastpref.sequence_logprobs(batch.ref_hidden, batch.ref_weight, batch.labels, **options)
            return dpo(logprobs.sum(1), ref_logps)
        return loss(logprobs)

    return job


def composed(work: Work, scorer: Callable[[Tokens], Scores]) -> Job:
    """The job on another library's log-probs. It too is spared the ignored rows."""

    def job(batch: Batch) -> Tensor:
        if work.job == "reward":
            return _reward_loss(batch)
        size, index = batch.labels.numel(), None
        if size > work.tokens:
            index = (batch.labels.flatten() != IGNORED).nonzero()[:, 0]

        def scored(values: Tensor) -> Tensor:
            return values.flatten(0, 1) if index is None else values.flatten(0, 1)[index]

        def score(hidden: Tensor, weight: Tensor, entropy: bool) -> list[Tensor]:
            tokens = Tokens(scored(hidden), weight, scored(batch.labels), entropy, kind=work.divergence)
            if work.divergence:
                tokens = tokens._replace(ref_hidden=scored(batch.ref_hidden), ref_weight=batch.ref_weight)
            elif work.job == "top":
                tokens = tokens._replace(top=work.ids)
            elif work.ids:
                ids = scored(batch.ids)
                tokens = tokens._replace(ids=ids) if work.job == "gather" else tokens._replace(support=ids)
            found = [values for values in scorer(tokens) if values is not None]
            if index is not None:
                found = [values.new_zeros(size, *values.shape[1:]).index_copy(0, index, values) for values in found]
            return [values.unflatten(0, batch.labels.shape) for values in found]

        if work.is_dpo:
            ref = score(batch.ref_hidden, batch.ref_weight, False)[0].sum(1)
            return dpo(score(batch.hidden, batch.weight, work.statistics)[0].sum(1), ref)
        return _loss(work, batch, *score(batch.hidden, batch.weight, "entropy" in work.needs))

    return job


def full_logits(softcap: float | None, tokens: Tokens) -> Scores:
    """The scorer of plain PyTorch."""

    def log_softmax(hidden: Tensor, weight: Tensor) -> Tensor:
        logits = hidden @ weight.T
        return (softcap * (logits / softcap).tanh() if softcap else logits).log_softmax(-1, dtype=torch.float32)

    log_p = log_softmax(tokens.hidden, tokens.weight)
    if tokens.top:
        return log_p.topk(tokens.top).values, None
    if tokens.ref_hidden is not None and tokens.ref_weight is not None:
        log_q = log_softmax(tokens.ref_hidden, tokens.ref_weight)
        if tokens.kind == "reverse_kl":
            return (log_p.exp() * (log_p - log_q)).sum(1), None
        log_m = torch.logaddexp(log_p, log_q) - math.log(2)
        return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(1) / 2, None
    logprobs = log_p.gather(1, tokens.labels[:, None])[:, 0] if tokens.ids is None else log_p.gather(1, tokens.ids)
    if tokens.support is not None:
        logprobs = logprobs - log_p.gather(1, tokens.support).logsumexp(1)
    return logprobs, -(log_p.exp() * log_p).sum(1) if tokens.entropy else None


def truth(work: Work, batch: Batch) -> Answer:
    """The answer from full float32 logits, a block of tokens at a time."""

    def block(tokens: Tokens, rows: slice) -> Scores:
        own = Tokens._make(x[rows] if isinstance(x, Tensor) else x for x in tokens)
        return full_logits(work.softcap, own._replace(weight=tokens.weight, ref_weight=tokens.ref_weight))

    def scorer(tokens: Tokens) -> Scores:
        blocks = [slice(first, first + 512) for first in range(0, len(tokens.labels), 512)]
        logprobs, entropy = zip(*(checkpoint(block, tokens, rows, use_reentrant=False) for rows in blocks), strict=True)
        return torch.cat(logprobs), torch.cat(entropy) if tokens.entropy else None

    wide = [x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in batch]
    return run(composed(work, scorer), Batch(*wide))


def dpo(policy: Tensor, ref: Tensor) -> Tensor:
    return fastpref.dpo_loss(*policy.chunk(2), *ref.chunk(2)).loss


def _loss(work: Work, batch: Batch, logprobs: Tensor, entropy: Tensor | None = None) -> Tensor:
    """The job's value from the policy's scores, which are 0 at ignored positions."""
    if not JOBS[work.job].gradients:
        return logprobs
    if work.divergence:
        return logprobs.sum() / work.tokens
    if work.is_rlpr:
        mask = batch.labels != IGNORED
        return fastpref.rlpr_loss(logprobs, batch.old_logprobs, batch.advantages, mask, entropy=entropy).loss
    if work.job == "gspo":  # the clip is wide, so that no contender's rounding drops a sequence
        ratio = ((logprobs - batch.old_logprobs).sum(1) / (batch.labels != IGNORED).sum(1)).exp()
        return -torch.minimum(ratio * batch.advantages, ratio.clamp(0.8, 1.2) * batch.advantages).mean()
    if work.job == "sft":
        return -logprobs.sum() / work.tokens
    return -(logprobs * (batch.teacher if work.job == "gather" else batch.advantages[:, None])).sum() / work.tokens


def _reward_loss(batch: Batch) -> Tensor:
    """As a sequence classifier does it: score every position, and pick the last of a right-padded row."""
    last = (batch.labels != IGNORED).sum(1, keepdim=True) - 1
    chosen, rejected = (batch.hidden @ batch.weight.T)[..., 0].gather(1, last).float().chunk(2)
    return -torch.nn.functional.logsigmoid(chosen - rejected).mean()
