"""The losses' choices and options, as types. The loss functions' docstrings explain them."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from torch import Tensor

LossType = Literal[
    "sigmoid",
    "sigmoid_norm",
    "hinge",
    "ipo",
    "ipo_norm",
    "robust",
    "exo_pair",
    "udpo",
    "discopop",
    "sft",
    "nca_pair",
    "bco_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "aot",
    "aot_unpaired",
    "simpo",
    "orpo",
    "cpo",
]
FDivergence = Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]
PairReduction = Literal["mean", "sum", "none"]
TokenAggregation = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum"]
ProbabilityAggregation = Literal["mean_prob", "geometric_mean"]


class DPOOptions(TypedDict, total=False):
    """The keywords of `dpo_loss`."""

    beta: float
    loss_type: LossType | Sequence[LossType]
    label_smoothing: float
    f_divergence: FDivergence
    f_alpha: float
    discopop_tau: float
    chosen_lengths: Tensor | None
    rejected_lengths: Tensor | None
    weights: Tensor | None
    reduction: PairReduction
    loss_weights: Sequence[float] | None
    simpo_gamma: float
    sft_logps: Tensor | None
    num_tokens: float | Tensor | None
    num_pairs: float | Tensor | None


class RLPROptions(TypedDict, total=False):
    """The keywords of `rlpr_loss`, except `entropy`."""

    ref_logprobs: Tensor | None
    clip_low: float
    clip_high: float
    entropy_coef: float
    kl_coef: float
    aggregation: TokenAggregation
    max_tokens: float | None
    num_tokens: float | Tensor | None
    num_sequences: float | Tensor | None
