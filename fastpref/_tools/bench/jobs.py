"""Each head job, through fastpref and through any other source of log-probs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import fastpref
from fastpref._tools.bench.work import IGNORED, Batch, Work

Job = Callable[[Batch], Tensor]
"""Gives the token log-probs for `score`, and the loss otherwise."""

Scorer = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor | None]]
"""From `[N, H]` hidden states, the weight and `[N]` labels to log-probs and, if the flag is set, the entropy."""


class Answer(NamedTuple):
    value: Tensor
    gradients: tuple[Tensor, ...]


def run(job: Job, batch: Batch) -> Answer:
    value = job(batch)
    return Answer(value.detach(), torch.autograd.grad(value, batch.leaves) if batch.leaves else ())


def fused(work: Work, backend: str = "auto") -> Job:
    options: dict[str, Any] = {"softcap": work.softcap, "workspace_mib": work.workspace_mib, "backend": backend}

    def job(batch: Batch) -> Tensor:
        inputs = batch[:3]
        if work.job == "reward":
            rewards = fastpref.last_token_rewards(batch.hidden, batch.weight, batch.labels != IGNORED)
            return fastpref.margin_ranking_loss(*rewards.chunk(2)).loss
        if work.job == "rlpr":
            return fastpref.linear_rlpr_loss(*inputs, batch.old_logprobs, batch.advantages, **options).loss
        if work.job == "score":
            if work.statistics:
                return fastpref.token_stats(*inputs, **options).logprobs
            return fastpref.token_logprobs(*inputs, **options)
        if work.statistics:
            ref = fastpref.sequence_logprobs(batch.ref_hidden, batch.ref_weight, batch.labels, **options)
            return _dpo(fastpref.token_stats(*inputs, **options).logprobs.sum(1), ref)
        return fastpref.linear_dpo_loss(
            *inputs, ref_hidden=batch.ref_hidden, ref_weight=batch.ref_weight, **options
        ).loss

    return job


def composed(work: Work, scorer: Scorer) -> Job:
    """The job on another library's log-probs. It too is spared the ignored rows."""

    def job(batch: Batch) -> Tensor:
        if work.job == "reward":
            return _reward_loss(batch)
        labels, index = batch.labels.flatten(), None
        if work.rows * work.length > work.tokens:
            index = (labels != IGNORED).nonzero()[:, 0]

        def score(hidden: Tensor, weight: Tensor, entropy: bool) -> list[Tensor]:
            hidden = hidden.flatten(0, 1)
            rows = (hidden, weight, labels) if index is None else (hidden[index], weight, labels[index])
            found = [values for values in scorer(*rows, entropy) if values is not None]
            if index is not None:
                found = [values.new_zeros(labels.shape).index_copy(0, index, values) for values in found]
            return [values.view(batch.labels.shape) for values in found]

        if work.job == "rlpr":
            logprobs, entropy = score(batch.hidden, batch.weight, True)
            mask = batch.labels != IGNORED
            return fastpref.rlpr_loss(logprobs, batch.old_logprobs, batch.advantages, mask, entropy=entropy).loss
        if work.job == "score":
            return score(batch.hidden, batch.weight, work.statistics)[0]
        ref = score(batch.ref_hidden, batch.ref_weight, False)[0].sum(1)
        return _dpo(score(batch.hidden, batch.weight, work.statistics)[0].sum(1), ref)

    return job


def truth(work: Work, batch: Batch) -> Answer:
    """The answer from full float32 logits, a block of tokens at a time."""

    def block(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        if work.job == "rlpr":
            return torch.stack(fastpref.reference.token_stats(hidden, weight, labels, softcap=work.softcap)[:2])
        return fastpref.reference.token_logprobs(hidden, weight, labels, softcap=work.softcap)[None]

    def scorer(hidden: Tensor, weight: Tensor, labels: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
        blocks = zip(hidden.split(512), labels.split(512), strict=True)
        found = torch.cat([checkpoint(block, h, weight, y, use_reentrant=False) for h, y in blocks], 1)
        return found[0], found[-1]

    wide = [x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in batch]
    return run(composed(work, scorer), Batch(*wide))


def _dpo(policy: Tensor, ref: Tensor) -> Tensor:
    return fastpref.dpo_loss(*policy.chunk(2), *ref.chunk(2)).loss


def _reward_loss(batch: Batch) -> Tensor:
    """As a sequence classifier does it: score every position, and pick the last of a right-padded row."""
    last = (batch.labels != IGNORED).sum(1, keepdim=True) - 1
    chosen, rejected = (batch.hidden @ batch.weight.T)[..., 0].gather(1, last).float().chunk(2)
    return -torch.nn.functional.logsigmoid(chosen - rejected).mean()
