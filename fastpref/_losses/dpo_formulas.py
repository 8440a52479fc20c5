"""Each DPO-family loss of one pair, and the options that it reads. docs/dpo.md has the table with the papers."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpref._common.checks import check_choice
from fastpref._losses.common import logistic


class Terms(NamedTuple):
    """What the formulas are written in. A `[2, B]` tensor has the chosen row, then the rejected row."""

    policy: Tensor  # P, [2, B]
    ratios: Tensor  # h = P − Q, [2, B]
    rewards: Tensor  # β·h, [2, B], whose rows are u and v
    reference: Tensor | None  # Q, [2, B]
    lengths: Tensor | None  # n, [2, B], at least 1
    nll: Tensor | None  # of the chosen tokens, as a mean over the batch's tokens
    beta: float
    epsilon: float
    tau: float
    gamma: float

    @property
    def mean_logprobs(self) -> Tensor:
        assert self.lengths is not None
        return self.policy / self.lengths


def gap(values: Tensor) -> Tensor:
    """Chosen minus rejected."""
    chosen, rejected = values.unbind()
    return chosen - rejected


def _smoothed(x: Tensor, scale: float, epsilon: float) -> Tensor:
    return logistic(x, scale) if epsilon == 0 else (1 - epsilon) * logistic(x, scale) + epsilon * logistic(x, -scale)


def _sigmoid(d: Tensor, t: Terms) -> Tensor:
    return _smoothed(d, t.beta, t.epsilon)


def _ipo(d: Tensor, t: Terms) -> Tensor:
    return (d - 0.5 / t.beta) ** 2


def _robust(d: Tensor, t: Terms) -> Tensor:
    return ((1 - t.epsilon) * logistic(d, t.beta) - t.epsilon * logistic(d, -t.beta)) / (1 - 2 * t.epsilon)


def _exo_pair(d: Tensor, t: Terms) -> Tensor:
    log_p, log_q = -logistic(d, t.beta), -logistic(d, -t.beta)
    return log_p.exp() * (log_p - math.log(1 - t.epsilon)) + log_q.exp() * (log_q - math.log(t.epsilon))


def _udpo(d: Tensor, t: Terms) -> Tensor:
    a = t.epsilon / (1 - t.epsilon)
    if a == 0:
        return logistic(d, t.beta)
    log_mixture = torch.logaddexp(-logistic(d, t.beta), math.log(a) - logistic(d, -t.beta))
    return -(1 + math.sqrt(a)) / (1 - math.sqrt(a)) * log_mixture


def _discopop(d: Tensor, t: Terms) -> Tensor:
    z = t.beta * d  # w · e^(−z) is taken as one exponential: apart, the factors would be 0 and infinity
    return (-z / t.tau).sigmoid() * logistic(z) + (-logistic(z, 1 / t.tau) - z).exp()


def _sft(t: Terms) -> Tensor:
    assert t.nll is not None
    return t.nll.expand(t.policy.shape[1])


def _of_rewards(loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Terms], Tensor]:
    """A formula in u = β·h_c and v = β·h_r."""
    return lambda t: loss(*t.rewards.unbind())


def _sppo_hard(t: Terms) -> Tensor:
    chosen, rejected = t.ratios.unbind()
    return (chosen - 0.5 / t.beta) ** 2 + (rejected + 0.5 / t.beta) ** 2


def _aot(t: Terms) -> Tensor:
    delta = gap(t.policy).sort(stable=True).values
    return _sigmoid(delta if t.reference is None else delta - gap(t.reference).sort(stable=True).values, t)


def _simpo(t: Terms) -> Tensor:
    return _sigmoid(gap(t.mean_logprobs) - t.gamma / t.beta, t)


def _orpo(t: Terms) -> Tensor:
    log_p = t.mean_logprobs.clamp(max=-1e-12)  # an empty completion has probability 1
    return _sft(t) + t.beta * logistic(gap(log_p - (-log_p.expm1()).log()))


class Formula(NamedTuple):
    """`of(terms)`, or for one that reads "f", `of(d, terms)`. Then d = f(h_c) − f(h_r), each over its length if the
    formula also reads "lengths". One that reads "batch" couples its pairs."""

    of: Callable[..., Tensor]
    reads: tuple[str, ...]


FORMULAS = {
    "sigmoid": Formula(_sigmoid, ("reference", "f", "epsilon")),
    "sigmoid_norm": Formula(lambda d, t: logistic(d, t.beta), ("reference", "f", "lengths")),
    "hinge": Formula(lambda d, t: (1 - t.beta * d).relu(), ("reference", "f")),
    "ipo": Formula(_ipo, ("reference", "f")),
    "ipo_norm": Formula(_ipo, ("reference", "f", "lengths")),
    "robust": Formula(_robust, ("reference", "f", "epsilon")),
    "exo_pair": Formula(_exo_pair, ("reference", "f", "epsilon")),
    "udpo": Formula(_udpo, ("reference", "f", "epsilon")),
    "discopop": Formula(_discopop, ("reference", "f", "tau")),
    "sft": Formula(_sft, ("reference", "nll")),
    "nca_pair": Formula(
        _of_rewards(lambda u, v: logistic(u) + (logistic(u, -1) + logistic(v, -1)) / 2), ("reference",)
    ),
    "bco_pair": Formula(_of_rewards(lambda u, v: logistic(u) + logistic(v, -1)), ("reference",)),
    "sppo_hard": Formula(_sppo_hard, ("reference",)),
    "apo_zero": Formula(_of_rewards(lambda u, v: (-u).sigmoid() + v.sigmoid()), ("reference",)),
    "apo_down": Formula(_of_rewards(lambda u, v: u.sigmoid() + (v - u).sigmoid()), ("reference",)),
    "aot": Formula(_aot, ("reference", "epsilon", "batch")),
    "aot_unpaired": Formula(
        lambda t: _sigmoid(gap(t.ratios.sort(stable=True).values), t), ("reference", "epsilon", "batch")
    ),
    "simpo": Formula(_simpo, ("epsilon", "gamma", "lengths")),
    "orpo": Formula(_orpo, ("nll", "lengths")),
    "cpo": Formula(lambda t: _sft(t) + _sigmoid(gap(t.policy), t), ("nll", "epsilon")),
}
# The default loss, written in the rewards that are returned anyway, which saves a kernel launch.
PLAIN_SIGMOID = Formula(_of_rewards(lambda u, v: logistic(v - u, -1)), ("reference",))


def loss_names(loss_type: str | Sequence[str]) -> list[str]:
    names: list[Any] = list(loss_type) if isinstance(loss_type, list | tuple) else [loss_type]
    for name in names or [loss_type]:
        check_choice("loss_type", name, FORMULAS)
    return names


def reads(names: list[str], term: str) -> bool:
    return any(term in FORMULAS[name].reads for name in names)
