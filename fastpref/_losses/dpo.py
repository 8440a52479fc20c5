"""Direct preference optimisation and its relatives, from sequence log-probs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastpref._losses.common import PreferenceOutput, beside, check_alike
from fastpref._losses.dpo_objective import DPOObjective
from fastpref._losses.options import FDivergence, LossType, PairReduction


def dpo_loss(
    chosen_logps: Tensor,
    rejected_logps: Tensor,
    ref_chosen_logps: Tensor | None = None,
    ref_rejected_logps: Tensor | None = None,
    *,
    beta: float = 0.1,
    loss_type: LossType | Sequence[LossType] = "sigmoid",
    label_smoothing: float = 0.0,
    f_divergence: FDivergence = "reverse_kl",
    f_alpha: float = 0.5,
    discopop_tau: float = 0.05,
    chosen_lengths: Tensor | None = None,
    rejected_lengths: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: PairReduction = "mean",
    loss_weights: Sequence[float] | None = None,
    simpo_gamma: float = 0.5,
    sft_logps: Tensor | None = None,
    num_tokens: float | Tensor | None = None,
    num_pairs: float | Tensor | None = None,
) -> PreferenceOutput:
    """DPO (Rafailov et al., 2023, arXiv:2305.18290): −log σ(β · ((P_c − Q_c) − (P_r − Q_r))), and its relatives.

    P and Q are a completion's summed log-probs under the policy and the reference. docs/dpo.md gives every `loss_type`
    with its formula. An option that would have no effect is an error, with one exception: `f_divergence` is accepted
    with `sft`, and does not apply to that term.

    Args:
        chosen_logps: `[B]`, P_c.
        rejected_logps: `[B]`, P_r.
        ref_chosen_logps: `[B]`, Q_c. With no reference, Q is 0.
        ref_rejected_logps: `[B]`, Q_r.
        beta: β, above 0. A larger one keeps the policy nearer the reference.
        loss_type: a name, or a list of names whose losses are added.
        label_smoothing: the chance that a pair's label is flipped, below 0.5.
        f_divergence: the divergence from the reference that the loss holds down. `"forward_kl"` and
            `"alpha_divergence"` grow exponentially in P − Q. With those, a pair whose loss or gradient overflows is an
            error, and finding out waits for the device.
        f_alpha: the α of `"alpha_divergence"`.
        discopop_tau: the temperature with which `discopop` blends its two terms.
        chosen_lengths: `[B]` token counts, for the losses that average over tokens.
        rejected_lengths: `[B]`, likewise.
        weights: `[B]`, multiplies each pair's loss. The mean still divides by the number of pairs.
        reduction: over pairs. `"none"` gives a `[B]` loss.
        loss_weights: a factor for each `loss_type`, 1 by default.
        simpo_gamma: the margin of `simpo`.
        sft_logps: `[B]`, replaces `chosen_logps` in a likelihood term, if those came from `desensitized_logps`.
        num_tokens: the chosen tokens in the whole step, by which a likelihood term is divided. It needs `num_pairs`.
        num_pairs: the pairs in the whole step. Given both counts, the micro-batches' losses add up to the step's.

    Returns:
        The loss, and the detached `[B]` rewards β · (P − Q), in float32 or wider. With `simpo` or `orpo` alone the
        rewards are β · P / length.

    Example:
        >>> import torch
        >>> dpo_loss(torch.tensor([-1.0]), torch.tensor([-3.0]), torch.tensor([-2.0]), torch.tensor([-2.0])).loss
        tensor(0.5981)
    """
    ref_chosen_logps, ref_rejected_logps = (beside(chosen_logps, x) for x in (ref_chosen_logps, ref_rejected_logps))
    check_alike(
        "[B]",
        chosen_logps=chosen_logps,
        rejected_logps=rejected_logps,
        ref_chosen_logps=ref_chosen_logps,
        ref_rejected_logps=ref_rejected_logps,
    )
    reference = [logps for logps in (ref_chosen_logps, ref_rejected_logps) if logps is not None]
    if len(reference) == 1:
        raise ValueError("Give both ref_chosen_logps and ref_rejected_logps, or neither for a reference-free loss.")
    objective = DPOObjective(
        torch.cat(reference) if reference else None,
        beta=beta,
        loss_type=loss_type,
        label_smoothing=label_smoothing,
        f_divergence=f_divergence,
        f_alpha=f_alpha,
        discopop_tau=discopop_tau,
        chosen_lengths=chosen_lengths,
        rejected_lengths=rejected_lengths,
        weights=weights,
        reduction=reduction,
        loss_weights=loss_weights,
        simpo_gamma=simpo_gamma,
        sft_logps=sft_logps,
        num_tokens=num_tokens,
        num_pairs=num_pairs,
    )
    return objective.output(torch.cat([chosen_logps, rejected_logps]))
