"""The losses that `verify` differentiates. Each is written once, for `fastpref` and for its `reference` twin."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastpref
from fastpref import reference
from fastpref._common.types import DivergenceKind


class Call(NamedTuple):
    library: ModuleType  # fastpref, or reference
    inputs: tuple[Tensor, Tensor, Tensor]  # hidden, weight and labels
    options: dict[str, Any]
    noise: Tensor  # [3, *labels.shape], the same for both libraries
    ref: fastpref.ReferenceHead

    def near_truth(self, of: Callable[..., Tensor]) -> Tensor:
        """Log-probs to stand for a reference or an old policy, the same on both sides of a comparison."""
        hidden, weight, labels = self.inputs
        head = {name: value for name, value in self.options.items() if name not in ("backend", "workspace_mib")}
        with torch.no_grad():
            return of(hidden.double(), weight.double(), labels, **head).float()

    def ids(self) -> Tensor:
        """Five a token: padding, one other, the label, and another that repeats."""
        _, weight, labels = self.inputs
        first, second = ((self.noise[i].abs() * 1e5).long() % weight.shape[0] for i in (1, 2))
        ids = torch.stack([torch.full_like(labels, -1), first, labels, second, second], -1)
        return ids.masked_fill(labels[..., None] == -100, -1)


Outcome = tuple[Tensor, dict[str, Tensor]]  # a loss, and the values to compare


def logprobs(call: Call) -> Outcome:
    values = call.library.token_logprobs(*call.inputs, **call.options)
    return (values * call.noise[0]).sum(), {"logprobs": values}


def logged_statistics(call: Call) -> Outcome:
    stats = call.library.token_stats(*call.inputs, **call.options)
    return (stats.logprobs * call.noise[0]).sum(), stats._asdict()


def entropy(call: Call) -> Outcome:
    loss, values = logged_statistics(call)
    return loss + (values["entropy"] * call.noise[1]).sum(), values


def several_ids(call: Call) -> Outcome:
    values = call.library.gather_logprobs(*call.inputs[:2], call.ids(), **call.options)
    return (values * call.noise[[1, 0, 1, 2, 0]].movedim(0, -1)).sum(), {"logprobs": values}


def support(call: Call) -> Outcome:
    return logprobs(call._replace(options=call.options | {"support": call.ids()}))


def dpo(call: Call) -> Outcome:
    ref = call.near_truth(reference.sequence_logprobs) + 5 * call.noise[1, :, 0]
    if call.library is reference:
        logps = reference.sequence_logprobs(*call.inputs, **call.options)
        loss = fastpref.dpo_loss(*logps.chunk(2), *ref.chunk(2)).loss
    else:
        loss = fastpref.linear_dpo_loss(*call.inputs, ref_logps=ref, **call.options).loss
    return loss, {"loss": loss}


def rlpr(call: Call, entropy_coef: float = 0) -> Outcome:
    old = call.near_truth(reference.token_logprobs) + 0.4 * call.noise[1].round()  # far from the clip's edges
    common: dict[str, Any] = {"entropy_coef": entropy_coef, "num_tokens": 10}
    if call.library is reference:
        stats, mask = reference.token_stats(*call.inputs, **call.options), call.inputs[2] != -100
        loss = fastpref.rlpr_loss(stats.logprobs, old, call.noise[0], mask, entropy=stats.entropy, **common).loss
    else:
        hidden, weight, labels = call.inputs
        loss = fastpref.linear_rlpr_loss(hidden, weight, labels, old, call.noise[0], **common, **call.options).loss
    return loss, {"loss": loss}


def rlpr_with_bonus(call: Call) -> Outcome:
    return rlpr(call, entropy_coef=0.5)


def coupled(call: Call) -> Outcome:
    """A loss that breaks the promise of its units, so the single pass must notice."""
    out = call.library.linear_loss(*call.inputs, lambda x: (x * call.noise[0]).mean().add(1).square(), **call.options)
    return out.loss, {"logprobs": out.logprobs}


def top(call: Call) -> Outcome:
    """Logits within rounding of each other may change places, so each id is judged by its true log-prob."""
    hidden, weight, labels = call.inputs
    found = call.library.topk_logprobs(hidden, weight, 5, mask=labels != -100, **call.options)
    at_ids = call._replace(inputs=(hidden, weight, found.ids)).near_truth(reference.gather_logprobs)
    repeats = (found.ids[..., :1] == found.ids[..., 1:]).sum(-1)
    return at_ids.sum(), {"logprobs": found.logprobs, "ids": at_ids, "repeats": repeats}


def divergence(kind: DivergenceKind, *, alone: bool = False) -> Callable[[Call], Outcome]:
    """With `alone`, the log-probs and the entropy get no gradient."""

    def loss(call: Call) -> Outcome:
        values = call.library.token_divergence(*call.inputs, call.ref, kind=kind, beta=0.3, **call.options)
        return (values.divergence * call.noise[0]).sum() if alone else _mixed(values, call), values._asdict()

    return loss


def distillation(kind: DivergenceKind) -> Callable[[Call], Outcome]:
    def loss(call: Call) -> Outcome:
        options = call.options | {"kind": kind, "beta": 0.8}
        out = call.library.linear_divergence_loss(*call.inputs, call.ref, partial(_mixed, call=call), **options)
        return out.loss, {name: getattr(out, name) for name in fastpref.TokenDivergence._fields}

    return loss


def _mixed(values: fastpref.TokenDivergence, call: Call) -> Tensor:
    """The divergence is the largest part of its gradient."""
    others = (values.logprobs - values.ref_logprobs).tanh() * call.noise[1] + values.entropy * call.noise[2]
    return (values.divergence * call.noise[0] + others / 20).sum()
