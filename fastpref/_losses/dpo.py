"""Direct preference optimisation and its relatives, from sequence log-probs."""

from collections.abc import Sequence

from torch import Tensor

from fastpref._common.checks import check_choice, check_number
from fastpref._losses.common import REDUCTIONS, PreferenceOutput, check_alike, reduce_pairs, token_count, widened
from fastpref._losses.dpo_formulas import DIVERGENCES, FORMULAS, Terms


def dpo_loss(
    chosen_logps: Tensor,
    rejected_logps: Tensor,
    ref_chosen_logps: Tensor | None = None,
    ref_rejected_logps: Tensor | None = None,
    *,
    beta: float = 0.1,
    loss_type: str | Sequence[str] = "sigmoid",
    label_smoothing: float = 0.0,
    f_divergence: str = "reverse_kl",
    f_alpha: float = 0.5,
    discopop_tau: float = 0.05,
    chosen_lengths: Tensor | None = None,
    rejected_lengths: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    loss_weights: Sequence[float] | None = None,
    simpo_gamma: float = 0.5,
    sft_logps: Tensor | None = None,
    num_tokens: float | Tensor | None = None,
) -> PreferenceOutput:
    """DPO (Rafailov et al., 2023, arXiv:2305.18290): −log σ(β · ((P_c − Q_c) − (P_r − Q_r))), and its relatives.

    P and Q are the policy's and the reference's summed log-probs, each `[B]`. With no reference, Q is 0.
    docs/dpo.md gives every `loss_type` with its formula. An option that the chosen loss would ignore is an error.

    Args:
        loss_type: a name, or several, which are summed with `loss_weights` (1 each by default).
        chosen_lengths, rejected_lengths: `[B]` token counts, for the losses that average over tokens.
        weights: `[B]`, multiplies each pair's loss. The mean still divides by B.
        reduction: `"mean"`, `"sum"` or `"none"`.
        sft_logps: `[B]`, stands in for `chosen_logps` in a likelihood term, if those were length-desensitised.
        num_tokens: divides a likelihood term in place of this batch's count of chosen tokens.

    Returns:
        The loss, and the detached rewards β · (P − Q). With `simpo` or `orpo` alone they are β · P / length.

    Example:
        >>> import torch
        >>> dpo_loss(torch.tensor([-1.0]), torch.tensor([-3.0]), torch.tensor([-2.0]), torch.tensor([-2.0])).loss
        tensor(0.5981)
    """
    check_alike(
        "[B]",
        chosen_logps=chosen_logps,
        rejected_logps=rejected_logps,
        ref_chosen_logps=ref_chosen_logps,
        ref_rejected_logps=ref_rejected_logps,
        chosen_lengths=chosen_lengths,
        rejected_lengths=rejected_lengths,
        weights=weights,
        sft_logps=sft_logps,
    )
    names = loss_names(loss_type)
    mix = _mix(names, loss_weights)
    _check_ranges(names, beta, label_smoothing, f_divergence, f_alpha, discopop_tau, simpo_gamma, reduction)
    given = {
        "label_smoothing": ("epsilon", label_smoothing != 0),
        "discopop_tau": ("tau", discopop_tau != 0.05),
        "simpo_gamma": ("gamma", simpo_gamma != 0.5),
        "sft_logps": ("nll", sft_logps is not None),
        "num_tokens": ("nll", num_tokens is not None),
        "a reference": ("reference", ref_chosen_logps is not None),
    }
    for option, (term, is_set) in given.items():
        if is_set and not reads(names, term):
            raise ValueError(f"loss_type={loss_type!r} would ignore {option}. Leave it out, or use: {_readers(term)}.")
    if weights is not None and reads(names, "batch"):
        raise ValueError(
            "The aot losses sort across the batch, so they have no pairs to weight. Leave the weights out."
        )
    if (ref_chosen_logps is None) != (ref_rejected_logps is None):
        raise ValueError("Give both ref_chosen_logps and ref_rejected_logps, or neither for a reference-free loss.")

    ratios = policy = widened(chosen_logps), widened(rejected_logps)
    reference_gap = lengths = nll = None
    if ref_chosen_logps is not None and ref_rejected_logps is not None:
        ratios = policy[0] - ref_chosen_logps, policy[1] - ref_rejected_logps
        reference_gap = widened(ref_chosen_logps) - ref_rejected_logps if reads(names, "batch") else None
    if reads(names, "lengths"):
        if chosen_lengths is None or rejected_lengths is None:
            raise ValueError(f"loss_type={loss_type!r} averages over tokens: pass chosen_lengths and rejected_lengths.")
        lengths = chosen_lengths.clamp(min=1), rejected_lengths.clamp(min=1)
    if reads(names, "nll"):
        if chosen_lengths is None:
            raise ValueError(f"loss_type={loss_type!r} averages over the chosen tokens: pass chosen_lengths.")
        total = policy[0].sum() if sft_logps is None else widened(sft_logps).sum()
        nll = -total / token_count(num_tokens, chosen_lengths.sum())
    scores = DIVERGENCES[f_divergence](ratios[0], f_alpha), DIVERGENCES[f_divergence](ratios[1], f_alpha)
    terms = Terms(policy, ratios, scores, reference_gap, lengths, nll, beta, label_smoothing, discopop_tau, simpo_gamma)

    parts = [FORMULAS[name].of(terms) if share == 1 else share * FORMULAS[name].of(terms) for name, share in mix]
    losses = sum(parts[1:], parts[0])
    rewards = [beta * ratio.detach() for ratio in ratios]
    if lengths is not None and all(name in ("simpo", "orpo") for name in names):
        rewards = [reward / length for reward, length in zip(rewards, lengths, strict=True)]
    return PreferenceOutput(reduce_pairs(losses if weights is None else losses * weights, reduction), *rewards)


def loss_names(loss_type: str | Sequence[str]) -> list[str]:
    names = list(loss_type) if isinstance(loss_type, list | tuple) else [loss_type]
    for name in names or [loss_type]:
        check_choice("loss_type", name, FORMULAS)
    return names  # type: ignore[return-value]


def reads(names: list[str], term: str) -> bool:
    return any(term in FORMULAS[name].reads for name in names)


def _readers(term: str) -> str:
    return ", ".join(name for name in FORMULAS if reads([name], term))


def _mix(names: list[str], loss_weights: Sequence[float] | None) -> list[tuple[str, float]]:
    if loss_weights is None:
        return [(name, 1.0) for name in names]
    if not isinstance(loss_weights, list | tuple) or len(loss_weights) != len(names):
        raise ValueError(f"loss_weights must be a list of one number for each of {names}, got {loss_weights!r}.")
    for share in loss_weights:
        check_number("loss_weights", share, least=0)
    return list(zip(names, loss_weights, strict=True))


def _check_ranges(
    names: list[str], beta: float, epsilon: float, f: str, alpha: float, tau: float, gamma: float, reduction: str
) -> None:
    check_number("beta", beta, above=0)
    check_number("label_smoothing", epsilon, least=0, below=0.5, mend="It is the chance that a label is flipped.")
    check_number("f_alpha", alpha)
    check_number("discopop_tau", tau, above=0)
    check_number("simpo_gamma", gamma, least=0)
    check_choice("f_divergence", f, DIVERGENCES)
    check_choice("reduction", reduction, REDUCTIONS)
    if "exo_pair" in names and epsilon == 0:
        raise ValueError("loss_type='exo_pair' takes the log of label_smoothing, so set it above 0, such as 1e-3.")
    if alpha != 0.5 and f != "alpha_divergence":
        raise ValueError(f"f_divergence={f!r} would ignore f_alpha. Leave it out, or use 'alpha_divergence'.")
    for name in names:
        if f != "reverse_kl" and not reads([name], "f"):
            raise ValueError(f"loss_type={name!r} would ignore f_divergence. Leave it out, or use: {_readers('f')}.")
