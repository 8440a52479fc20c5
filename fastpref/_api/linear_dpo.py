"""The DPO losses, from hidden states."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpref._api.inputs import Inputs, locate, prepare
from fastpref._api.options import split_head_options
from fastpref._autograd import single_pass
from fastpref._autograd.schedule import logprobs_of, stats_of
from fastpref._losses.common import PreferenceOutput
from fastpref._losses.dpo import dpo_loss, loss_names, reads
from fastpref._losses.dpo_tokens import count_pairs, desensitized_logps, wpo_weights


class LinearDPOOutput(NamedTuple):
    """The loss, each pair's detached rewards, and the policy's summed log-probs, which are differentiable."""

    loss: Tensor
    chosen_rewards: Tensor
    rejected_rewards: Tensor
    chosen_logps: Tensor
    rejected_logps: Tensor


def linear_dpo_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ref_hidden: Tensor | None = None,
    ref_weight: Tensor | None = None,
    ref_logps: Tensor | None = None,
    ref_bias: Tensor | None = None,
    reference_free: bool = False,
    ld_alpha: float | None = None,
    use_weighting: bool = False,
    **options: Any,
) -> LinearDPOOutput:
    """`dpo_loss` of `sequence_logprobs`, with the options of both, in as few matmuls as the loss allows.

    Args:
        hidden: `[2B, T, H]`: B chosen rows, then their B rejected rows.
        labels: `[2B, T]`, not shifted here, and `ignore_index` on prompts and padding.
        ref_hidden: the reference's hidden states. It gets no gradient. Its head is `ref_weight` and `ref_bias`, and by
            default the policy's.
        ref_logps: `[2B]`, the reference's sums, precomputed. Under `ld_alpha` they come from `desensitized_logps`.
        reference_free: take the reference's log-probs to be 0. `simpo`, `orpo` and `cpo` need no reference anyway.
        ld_alpha: see `desensitized_logps`.
        use_weighting: multiply each pair's loss by its `wpo_weights`.

    Example:
        >>> hidden, weight, labels = torch.randn(2, 5, 8), torch.randn(11, 8), torch.randint(11, (2, 5))
        >>> linear_dpo_loss(hidden, weight, labels, ref_hidden=hidden).loss
        tensor(0.6931)
    """
    head_options, loss_options = split_head_options(options)
    policy = prepare(hidden, weight, labels, **head_options)
    if hidden.ndim != 3:
        raise ValueError(
            f"hidden must be [2B, T, H], with B chosen rows and then B rejected, got {list(hidden.shape)}."
        )
    pairs, names = count_pairs(labels), loss_names(loss_options.get("loss_type", "sigmoid"))
    _check_reference(labels, ref_hidden, ref_weight, ref_bias, ref_logps, reference_free, reads(names, "reference"))
    reference = None
    if ref_hidden is not None:
        bias = head_options.get("bias")
        if ref_weight is not None and bias is not None and ref_bias is None:
            raise ValueError(
                "The policy's head has a bias, so give ref_bias with ref_weight. Use zeros if it has none."
            )
        with torch.no_grad():
            ref_options = head_options | {"bias": bias if ref_bias is None else ref_bias}
            reference = prepare(ref_hidden, weight if ref_weight is None else ref_weight, labels, **ref_options)
        if reference.vocabulary != policy.vocabulary:
            raise ValueError(
                f"ref_weight has V={reference.vocabulary} and weight V={policy.vocabulary}. They must agree."
            )

    def sums(logprobs: Tensor) -> Tensor:
        return logprobs.sum(1) if ld_alpha is None else desensitized_logps(logprobs, policy.mask, ld_alpha)

    policy, _ = locate(policy)
    if reference is not None:
        with torch.no_grad():
            ref_logps = sums(logprobs_of(reference._replace(positions=policy.positions)))
    if reads(names, "lengths") or reads(names, "nll"):
        lengths = policy.mask.sum(1)
        loss_options = {"chosen_lengths": lengths[:pairs], "rejected_lengths": lengths[pairs:]} | loss_options
    ref = (None, None) if ref_logps is None else (ref_logps.detach()[:pairs], ref_logps.detach()[pairs:])

    def evaluate(logprobs: Tensor) -> PreferenceOutput:
        own = sums(logprobs)
        if ld_alpha is not None and reads(names, "nll"):
            return dpo_loss(own[:pairs], own[pairs:], ref[0], ref[1], sft_logps=logprobs[:pairs].sum(1), **loss_options)
        return dpo_loss(own[:pairs], own[pairs:], ref[0], ref[1], **loss_options)

    separable = not (use_weighting or reads(names, "batch") or loss_options.get("reduction") == "none")
    plan = _plan(policy, pairs) if separable else None
    if plan is not None:
        logprobs, tap = single_pass.single_pass(policy, plan, lambda logprobs: evaluate(logprobs).loss)
        loss, *rewards = evaluate(logprobs.detach())
        loss = loss + tap
    elif use_weighting:
        logprobs, *_, log_sum_sq_probs = stats_of(policy)
        weights, given = wpo_weights(logprobs, log_sum_sq_probs, policy.mask), loss_options.get("weights")
        if given is not None and given.shape != weights.shape:
            raise ValueError(f"weights must have shape [B] = [{pairs}], got {list(given.shape)}.")
        loss_options["weights"] = weights if given is None else given * weights
        loss, *rewards = evaluate(logprobs)
    else:
        loss, *rewards = evaluate(logprobs := logprobs_of(policy))
    logps = sums(logprobs)
    return LinearDPOOutput(loss, rewards[0], rewards[1], logps[:pairs], logps[pairs:])


def _plan(policy: Inputs, pairs: int) -> single_pass.Plan | None:
    return single_pass.plan(policy, lambda positions: positions // max(policy.shape[1], 1) % max(pairs, 1))


def _check_reference(
    labels: Tensor,
    hidden: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    logps: Tensor | None,
    free: bool,
    needed: bool,
) -> None:
    sources = int(hidden is not None) + int(logps is not None) + int(bool(free))
    if sources > 1 or (sources == 0 and needed):
        raise ValueError("Give the reference in exactly one way: ref_hidden, ref_logps or reference_free=True.")
    if hidden is None and (weight is not None or bias is not None):
        raise ValueError("ref_weight and ref_bias would be ignored without ref_hidden. Pass it, or leave them out.")
    if logps is not None and (not isinstance(logps, Tensor) or logps.shape != labels.shape[:1]):
        raise ValueError(
            f"ref_logps must be a [2B] = [{labels.shape[0]}] tensor of sums, chosen then rejected, got "
            f"{getattr(logps, 'shape', type(logps).__name__)}."
        )
