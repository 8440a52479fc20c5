"""The choice among schedules 1 to 3, from what needs a gradient."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fastpref._api.inputs import Inputs, locate
from fastpref._autograd import ops
from fastpref._autograd.vocab_parallel import ShardedLogprobs
from fastpref._common.types import TokenStats
from fastpref._engine.workspace import Workspace, cache_size

Want = Literal["logprobs", "statistics", "entropy gradient"]


class Scores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    others: Tensor


def logprobs_of(inputs: Inputs) -> Tensor:
    return _run(inputs, "logprobs").logprobs.view(inputs.shape)


def stats_of(inputs: Inputs, *, entropy_gradient: bool = False) -> TokenStats:
    """`entropy_gradient` promises that backward will recompute the logits, so nothing is stored for it."""
    logprobs, entropy, others = _run(inputs, "entropy gradient" if entropy_gradient else "statistics")
    is_top1, mean_logit, log_sum_sq_probs = others.view(*inputs.shape, 3).unbind(-1)
    return TokenStats(
        logprobs.view(inputs.shape), entropy.view(inputs.shape), is_top1 != 0, mean_logit, log_sum_sq_probs
    )


def _run(inputs: Inputs, want: Want) -> Scores:
    if inputs.shard is not None:
        return _run_sharded(inputs, want != "logprobs")
    if inputs.positions is None:
        inputs, _ = locate(inputs)
    hidden, weight, bias, labels, _, options, _, positions = inputs
    jacobian, kept = False, 0
    if want != "entropy gradient" and hidden.dtype != torch.float16:  # which lacks the range to hold e
        if inputs.trains_head:
            n = labels.shape[0] if positions is None else positions.shape[0]
            kept = cache_size(n, weight.shape[0], hidden.dtype.itemsize, Workspace(options.workspace))
        else:
            jacobian = hidden.requires_grad and torch.is_grad_enabled()
    settings = (int(options.ignore_index), *options.transform, options.workspace, options.backend)
    outputs = ops.logprobs(hidden, weight, bias, labels, positions, want != "logprobs", jacobian, kept, *settings)
    return Scores(*outputs[:3])


def _run_sharded(inputs: Inputs, stats: bool) -> Scores:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_run_sharded)(inputs, stats)
    if inputs.positions is None:
        inputs, _ = locate(inputs)
    return Scores(*ShardedLogprobs.apply(*inputs[:4], inputs.positions, inputs.shard, inputs.options, stats))
