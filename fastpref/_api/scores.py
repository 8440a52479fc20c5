"""From prepared inputs to values in the labels' shape. The public functions and the model adapters use these."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from fastpref._api import shards
from fastpref._api.checked import checked_ids
from fastpref._api.inputs import INTEGERS, flat_ids
from fastpref._autograd import run
from fastpref._autograd.inputs import Inputs
from fastpref._autograd.schedule import Units, choose
from fastpref._autograd.single_pass import single_pass
from fastpref._common.checks import check_integer
from fastpref._common.types import LinearLossOutput, TokenStats, TopLogprobs
from fastpref._engine.context import running_on
from fastpref._engine.matmuls import wide
from fastpref._engine.rows import download, scored_positions, upload

MOST_K = 128  # the kernels keep a row's likeliest ids in registers


def locate(inputs: Inputs, *, on_host: Tensor | None = None) -> Inputs:
    """Find and check the scored rows. With a flat copy of the labels `on_host`, that takes no wait for the device."""
    if on_host is None or inputs.shard is not None or torch.compiler.is_compiling():
        return locate_with(inputs)[0]
    positions = scored_positions(on_host, inputs.settings.ignore_index, inputs.vocab_size)
    return inputs._replace(positions=torch.from_numpy(positions))


def locate_with(inputs: Inputs, *others: Tensor) -> tuple[Inputs, list[Tensor]]:
    """A call's one wait for the device: `locate`, and bring `others` to the host as well.

    A compiled graph cannot hold the answer, and meta and fake tensors have none. Then nothing is found or copied.
    """
    if inputs.shard is not None and torch.compiler.is_compiling():
        return torch.compiler.disable(locate_with)(inputs, *others)
    if torch.compiler.is_compiling() or inputs.labels.is_meta or isinstance(inputs.labels, FakeTensor):
        return inputs, []
    if inputs.positions is not None:
        return inputs, download(*others) if others else []
    if inputs.shard is None:
        *copies, labels = download(*others, inputs.labels)
    else:
        *copies, labels, prints = download(*others, inputs.labels, shards.fingerprints(inputs, inputs.shard))
        shards.check_same_batch(prints)
    positions = scored_positions(labels, inputs.settings.ignore_index, inputs.vocab_size)
    return inputs._replace(positions=torch.from_numpy(positions)), copies


def only(inputs: Inputs, keep: np.ndarray) -> Inputs:
    """Of inputs whose every row is scored, those to `keep`. The others are then ignored."""
    labels = inputs.labels.masked_fill(upload(~keep, inputs.labels.device), inputs.settings.ignore_index)
    return inputs._replace(labels=labels, positions=torch.from_numpy(keep.nonzero()[0]))


def mean_logits_of(inputs: Inputs) -> Tensor:
    """Each row's mean logit. Without a softcap that is the logit of the mean weight, and takes no scan."""
    with torch.no_grad(), running_on(inputs.hidden.device):
        if inputs.settings.softcap is not None:
            return stats_of(inputs).mean_logit
        dtype, head = wide(inputs.hidden.dtype), inputs.settings.head(inputs.weight, inputs.bias)
        mean = torch.stack([rows.sum(0, dtype=dtype) for rows in head.weight.split(8192)]).sum(0) / head.vocab_size
        return (inputs.hidden.to(dtype) @ mean + (0 if head.bias is None else head.bias.mean())) * head.out_scale


def logprobs_of(inputs: Inputs) -> Tensor:
    return scores_of(inputs)[0][0]


def stats_of(inputs: Inputs, *, entropy_grad: bool = False) -> TokenStats:
    return TokenStats(*scores_of(inputs, stats=True, entropy_grad=entropy_grad)[0])


def scores_of(
    inputs: Inputs, *, ids: Tensor | None = None, stats: bool = False, entropy_grad: bool = False
) -> tuple[list[Tensor], Tensor | None]:
    """From one pass: the log-probs or with `stats` the fields of `TokenStats`, and the log-probs of `[..., K]` ids."""
    if inputs.shard is not None and torch.compiler.is_compiling():
        return torch.compiler.disable(scores_of)(inputs, ids=ids, stats=stats, entropy_grad=entropy_grad)
    if ids is not None:
        ids = _checked(flat_ids("ids", ids, inputs), inputs, is_support=False)
    if inputs.support is None or stats:
        inputs = _with_stats(locate(inputs), stats)
        schedule = choose(inputs, entropy_grad=stats and entropy_grad).schedule
        scores = run.over_vocabulary(inputs, schedule, ids if inputs.support is None else None)
        logprobs, id_logprobs = scores.logprobs, None if ids is None else scores.id_logprobs
    if inputs.support is not None:
        logprobs, id_logprobs = _over_support(inputs, inputs.support, ids)
    values = [logprobs]
    if stats:
        is_top1, mean_logit, log_sum_sq_probs = scores.others.unbind(1)
        values += [scores.entropy, is_top1 != 0, mean_logit, log_sum_sq_probs]
    if id_logprobs is not None:
        id_logprobs = id_logprobs.reshape(*inputs.shape, id_logprobs.shape[1])
    return [each.view(inputs.shape) for each in values], id_logprobs


def top_of(inputs: Inputs, k: int) -> TopLogprobs:
    """At the positions that have a label."""
    if inputs.shard is not None and torch.compiler.is_compiling():
        return torch.compiler.disable(top_of)(inputs, k)
    check_integer("k", k, least=1)
    if k > min(MOST_K, inputs.vocab_size):
        raise ValueError(f"k must be at most {MOST_K}, and at most V={inputs.vocab_size}, got {k}.")
    return TopLogprobs(*(each.view(*inputs.shape, k) for each in run.top_of(locate(inputs), int(k))))


class LossArguments(NamedTuple):
    """What a loss is evaluated on. Pass the loss through `attach`, or backward will recompute the logits."""

    logprobs: Tensor
    entropy: Tensor | None = None
    zero: Tensor | None = None  # from the single pass

    def attach(self, loss: Tensor) -> Tensor:
        return loss if self.zero is None else loss + self.zero.to(loss)


def arguments_for(
    inputs: Inputs, loss_fn: Callable[..., Tensor], units: Units | None, *, entropy: bool = False, check: bool = False
) -> LossArguments:
    """The log-probs and any entropy, by the schedule that suits `loss_fn`. `check` is that of `single_pass`."""
    if inputs.shard is not None and torch.compiler.is_compiling():
        return torch.compiler.disable(arguments_for)(inputs, loss_fn, units, entropy=entropy, check=check)
    if not entropy and inputs.support is not None:
        return LossArguments(logprobs_of(inputs))
    inputs, zero, shape = _with_stats(locate(inputs), entropy), None, inputs.shape
    replayed = None if inputs.support is None else _over_support(inputs, inputs.support, None)[0].view(shape)
    plan = choose(inputs, entropy_grad=entropy, units=units)
    if plan.schedule == "single_pass":
        of_pass = loss_fn if replayed is None else lambda unused, entropy: loss_fn(replayed, entropy)
        values, zero = single_pass(inputs, plan.groups, of_pass, check=check)
        logprobs, entropies = values[0], values[-1]
    else:
        logprobs, entropies, *_ = run.over_vocabulary(inputs, plan.schedule)
    logprobs = logprobs.view(shape) if replayed is None else replayed
    return LossArguments(logprobs, entropies.view(shape) if entropy else None, zero)


def loss_of(
    inputs: Inputs, loss_fn: Callable[..., Tensor], *, units: Tensor | None = None, entropy: bool = False
) -> LinearLossOutput:
    """`linear_loss`."""
    evaluate = checked_loss(loss_fn)
    inputs, hint = locate_units(inputs, units)
    found = arguments_for(inputs, evaluate, hint, entropy=entropy, check=True)
    loss = evaluate(found.logprobs) if found.entropy is None else evaluate(found.logprobs, found.entropy)
    return LinearLossOutput(found.attach(loss), found.logprobs, found.entropy)


def locate_units(inputs: Inputs, units: Tensor | None) -> tuple[Inputs, Units]:
    """`locate`, and the caller's `units`. By default each sequence is one."""
    if units is not None:
        check_units(units, inputs.shape)
    inputs, on_host = locate_with(inputs, *([] if units is None else [units]))
    if on_host:
        return inputs, Units(lambda at: on_host[0].expand(inputs.shape).flatten().numpy()[at], certain=False)
    return inputs, Units(lambda at: at // max((1, *inputs.shape[-1:])), certain=False)


def checked_loss(loss_fn: Callable[..., Tensor], bundle: Callable[..., object] | None = None) -> Callable[..., Tensor]:
    """A user's function, with a check on what it returns. It takes the values one by one, or as one `bundle`."""
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of the log-probs, got {type(loss_fn).__name__}.")

    def evaluate(*values: Tensor) -> Tensor:
        copies = [each.clone() for each in values]  # which it may overwrite
        loss = loss_fn(*copies) if bundle is None else loss_fn(bundle(*copies))
        if not isinstance(loss, Tensor) or not loss.is_floating_point():
            found = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"loss_fn must return a scalar floating-point tensor, got {found}.")
        if loss.ndim:
            raise ValueError(f"loss_fn must return a scalar, got shape {list(loss.shape)}. Take its sum or mean.")
        return loss

    return evaluate


def check_units(units: Tensor, shape: torch.Size) -> None:
    if not isinstance(units, Tensor) or units.dtype not in INTEGERS:
        raise TypeError(f"units must be an integer tensor, got {getattr(units, 'dtype', type(units).__name__)}.")
    sizes = zip(units.shape[::-1], shape[::-1], strict=False)
    if units.ndim > len(shape) or any(own not in (1, size) for own, size in sizes):
        raise ValueError(
            f"units must broadcast to the labels' shape {list(shape)}, got {list(units.shape)}. For a number a "
            "sequence, pass units[:, None]."
        )


def _with_stats(inputs: Inputs, stats: bool) -> Inputs:
    return inputs._replace(settings=inputs.settings._replace(stats=bool(stats)))


def _checked(ids: Tensor, inputs: Inputs, *, is_support: bool) -> Tensor:
    if inputs.ids_checked:
        return ids.contiguous()
    return checked_ids(ids, inputs.labels, inputs.settings.ignore_index, inputs.vocab_size, is_support)


def _over_support(inputs: Inputs, support: Tensor, ids: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if inputs.shard is not None:
        locate(inputs)  # which checks that the ranks have the same batch
    return run.over_support(inputs, _checked(support, inputs, is_support=True), ids)
