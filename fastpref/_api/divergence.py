"""Divergences between two heads over the whole vocabulary, and any loss of them, without either head's logits."""

from collections.abc import Callable
from typing import Unpack

import torch
from torch import Tensor

from fastpref._api.inputs import prepare_both
from fastpref._api.options import HeadOptions
from fastpref._api.scores import checked_loss, locate, locate_units
from fastpref._autograd import run
from fastpref._autograd.guesses import survey
from fastpref._autograd.inputs import Inputs
from fastpref._autograd.schedule import BY_TOKEN, choose
from fastpref._autograd.single_pass import single_pass
from fastpref._common.types import DivergenceKind, DivergenceLossOutput, ReferenceHead, TokenDivergence
from fastpref._engine.matmuls import wide


def token_divergence(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ref: ReferenceHead,
    *,
    kind: DivergenceKind = "reverse_kl",
    beta: float = 0.5,
    **options: Unpack[HeadOptions],
) -> TokenDivergence:
    """Each token's exact divergence from a reference, with both log-probs and the entropy. Labels are not shifted.

    With p the policy and q the reference, `"reverse_kl"` is KL(p‖q) = Σ p · log(p / q), and `"forward_kl"` is KL(q‖p).
    `"jsd"` is β · KL(q‖m) + (1 − β) · KL(p‖m) with m = β · q + (1 − β) · p, as in GKD (arXiv:2306.13649). To train on
    many tokens, `linear_divergence_loss` is faster.

    Args:
        hidden: `[..., H]`.
        weight: `[V, H]`.
        labels: `[...]`. They mark the scored positions, and choose whose log-probs are returned.
        ref: the other model's hidden states and head, which get no gradient.
        kind: `"reverse_kl"`, `"forward_kl"` or `"jsd"`.
        beta: for JSD, between 0 and 1.
        options: the head options of `token_logprobs`. `temperature` applies to both heads, and `bias`, `logit_scale`
            and `softcap` to the policy's.

    Returns:
        `TokenDivergence` of `[...]` tensors. A KL is infinite if its second distribution bans a token that its first
        allows, and an infinite reverse KL has no gradient.

    Example:
        >>> hidden, weight = torch.ones(1, 1), torch.tensor([[0.0], [1.0]])
        >>> token_divergence(hidden, weight, torch.tensor([0]), ReferenceHead(hidden, -weight)).divergence
        tensor([0.4621])
    """
    return divergence_of(prepare_both(hidden, weight, labels, ref, kind=kind, beta=beta, **options))


def linear_divergence_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ref: ReferenceHead,
    loss_fn: Callable[[TokenDivergence], Tensor],
    *,
    kind: DivergenceKind = "reverse_kl",
    beta: float = 0.5,
    units: Tensor | None = None,
    **options: Unpack[HeadOptions],
) -> DivergenceLossOutput:
    """`loss_fn(token_divergence(...))`, in four matmuls of a head's size, or three if the policy's head is frozen.

    The value and every gradient are those of the plain composition. docs/distillation.md has recipes.

    Args:
        hidden: `[..., H]`.
        weight: `[V, H]`.
        labels: `[...]`. They are not shifted.
        ref: the other model's hidden states and head, which get no gradient.
        loss_fn: takes a `TokenDivergence` and returns a scalar. As in `linear_loss`, it may be called several times, so
            it must not update any state or communicate with other ranks.
        kind: as in `token_divergence`.
        beta: as in `token_divergence`.
        units: as in `linear_loss`. A sum over tokens, as in distillation or GRPO, is recognised and needs none.
        options: the head options, as in `token_divergence`.

    Returns:
        The loss, and the four values that it was evaluated on.

    Example:
        >>> hidden, weight = torch.ones(1, 1), torch.tensor([[0.0], [1.0]])
        >>> ref = ReferenceHead(hidden, -weight)
        >>> linear_divergence_loss(hidden, weight, torch.tensor([0]), ref, lambda t: t.divergence.mean()).loss
        tensor(0.4621)
    """
    inputs = prepare_both(hidden, weight, labels, ref, kind=kind, beta=beta, **options)
    return divergence_loss_of(inputs, loss_fn, units, try_tokens=units is None)


def divergence_of(inputs: Inputs) -> TokenDivergence:
    """`token_divergence` of prepared inputs."""
    if inputs.shard is not None and torch.compiler.is_compiling():
        return torch.compiler.disable(divergence_of)(inputs)
    # On a split head, log-probs that got a gradient unprepared would take both heads' logits again.
    inputs = locate(inputs if inputs.shard is None else inputs.preparing((True, False, True)))
    values = run.over_two_heads(inputs, choose(inputs, entropy_grad=False).schedule)
    return _named(*(each.view(inputs.shape) for each in values))


def divergence_loss_of(
    inputs: Inputs, loss_fn: Callable[[TokenDivergence], Tensor], units: Tensor | None, *, try_tokens: bool
) -> DivergenceLossOutput:
    """`linear_divergence_loss` of prepared inputs. With `try_tokens`, a sum over tokens may split its `units`."""
    if inputs.shard is not None and torch.compiler.is_compiling():
        return torch.compiler.disable(divergence_loss_of)(inputs, loss_fn, units, try_tokens=try_tokens)
    evaluate, (inputs, hint) = checked_loss(loss_fn, _named), locate_units(inputs, units)
    zero, found = None, None
    is_divided = choose(inputs, entropy_grad=False, units=BY_TOKEN).schedule not in ("score", "cached")
    if is_divided and inputs.positions is not None:
        blank = inputs.hidden.new_zeros((4, len(inputs.labels)), dtype=wide(inputs.hidden.dtype)).unbind()
        found = survey(evaluate, blank, inputs.shape)
    if found:
        inputs = inputs.preparing(found.reads)
        if try_tokens:
            hint = BY_TOKEN if found.is_linear else hint._replace(may_split=found.by_token)
    plan = choose(inputs, entropy_grad=False, units=hint)
    if plan.schedule == "single_pass":
        flat, zero = single_pass(inputs, plan.groups, evaluate, check=not (found and found.by_token))
    else:
        flat = list(run.over_two_heads(inputs, plan.schedule))
    values = [each.view(inputs.shape) for each in flat]
    loss = evaluate(*values)
    return DivergenceLossOutput(loss if zero is None else loss + zero.to(loss), *_named(*values))


def _named(logprobs: Tensor, entropy: Tensor, divergence: Tensor, ref_logprobs: Tensor) -> TokenDivergence:
    """From the operators' order, which has the differentiable values first."""
    return TokenDivergence(divergence, logprobs, ref_logprobs, entropy)
