"""The DPO losses, from hidden states."""

import dataclasses
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from fastpref._api.inputs import prepare
from fastpref._api.options import HeadOptions, split_head_options
from fastpref._api.scores import LossArguments, arguments_for, locate, logprobs_of, stats_of
from fastpref._autograd.inputs import Inputs
from fastpref._autograd.schedule import Units
from fastpref._losses.common import beside
from fastpref._losses.dpo_formulas import loss_names, reads
from fastpref._losses.dpo_objective import DPOObjective
from fastpref._losses.dpo_tokens import count_pairs, desensitized_logps, wpo_weights
from fastpref._losses.options import DPOOptions


class LinearDPOOptions(HeadOptions, DPOOptions, total=False):
    """The head options, and the keywords of `dpo_loss`."""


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
    **options: Unpack[LinearDPOOptions],
) -> LinearDPOOutput:
    """`dpo_loss` of `sequence_logprobs`, at the cost of `linear_loss`.

    Args:
        hidden: `[2B, T, H]`: B chosen rows, then their B rejected rows.
        weight: `[V, H]`.
        labels: `[2B, T]`, not shifted here, and `ignore_index` on prompts and padding.
        ref_hidden: `[2B, T, H]`, the reference's hidden states. It gets no gradient.
        ref_weight: the reference's head, if it is not the policy's.
        ref_logps: `[2B]`, the reference's sums, precomputed. Under `ld_alpha` they come from `desensitized_logps`.
        ref_bias: the bias of the reference's head, if it is not the policy's.
        reference_free: take the reference's log-probs to be 0. `simpo`, `orpo` and `cpo` need no reference anyway.
        ld_alpha: see `desensitized_logps`. As in TRL, it does not apply to a likelihood term, such as `sft`.
        use_weighting: multiply each pair's loss by its `wpo_weights`.
        options: those of `dpo_loss`, and the head options of `token_logprobs`. The lengths are found from `labels`.

    Returns:
        The loss, and `[B]` rewards and summed log-probs.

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

    def sums(logprobs: Tensor) -> Tensor:
        return logprobs.sum(1) if ld_alpha is None else desensitized_logps(logprobs, policy.mask, ld_alpha)

    def likelihoods(logprobs: Tensor) -> Tensor | None:
        return logprobs[:pairs].sum(1) if ld_alpha is not None and reads(names, "nll") else None

    policy = locate(policy)
    if ref_hidden is not None:
        with torch.no_grad():
            ref_logps = sums(_reference(policy, ref_hidden, weight, ref_weight, ref_bias, labels, head_options))
    if reads(names, "lengths") or reads(names, "nll"):
        lengths = policy.mask.sum(1)
        loss_options = {"chosen_lengths": lengths[:pairs], "rejected_lengths": lengths[pairs:]} | loss_options
    objective = DPOObjective(None if ref_logps is None else ref_logps.detach(), **loss_options)

    if use_weighting:
        stats = stats_of(policy)
        weights, given = wpo_weights(stats.logprobs, stats.log_sum_sq_probs, policy.mask), objective.weights
        if given is not None and given.shape != weights.shape:
            raise ValueError(f"weights must have shape [B] = [{pairs}], got {list(given.shape)}.")
        objective = dataclasses.replace(objective, weights=weights * (1 if given is None else beside(weights, given)))
        found = LossArguments(stats.logprobs)
    else:
        separable = not reads(names, "batch") and objective.reduction != "none"
        units = Units(lambda positions: positions // labels.shape[1] % pairs) if separable else None
        found = arguments_for(policy, lambda logprobs: objective.loss(sums(logprobs), likelihoods(logprobs)), units)
    logps = sums(found.logprobs)
    loss, chosen_rewards, rejected_rewards = objective.output(logps, likelihoods(found.logprobs))
    return LinearDPOOutput(found.attach(loss), chosen_rewards, rejected_rewards, logps[:pairs], logps[pairs:])


def _reference(
    policy: Inputs,
    hidden: Tensor,
    policy_weight: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    labels: Tensor,
    head_options: dict[str, Any],
) -> Tensor:
    """The reference's token log-probs. Its head is the policy's wherever it is not given."""
    if weight is not None and bias is None and policy.bias is not None:
        raise ValueError("The policy's head has a bias, so give ref_bias with ref_weight. Use zeros if it has none.")
    options = head_options if bias is None else head_options | {"bias": bias}
    inputs = prepare(hidden, policy_weight if weight is None else weight, labels, **options)
    if inputs.vocab_size != policy.vocab_size:
        raise ValueError(f"ref_weight has V={inputs.vocab_size} and weight V={policy.vocab_size}. They must agree.")
    return logprobs_of(inputs._replace(positions=policy.positions))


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
    if logps is not None and not logps.is_cpu and logps.device != labels.device:
        raise ValueError(f"ref_logps is on {logps.device} but labels is on {labels.device}. Move them to one device.")
