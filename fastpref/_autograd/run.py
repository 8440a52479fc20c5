"""From a checked call and its schedule to differentiable values: the operator for a whole head, or for a shard."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastpref._autograd import gathered, ops, top, two_head_ops
from fastpref._autograd.inputs import Inputs, Schedule
from fastpref._autograd.vocab_parallel import ShardedLogits, ShardedLogprobs
from fastpref._engine.softmax_state import MASKED
from fastpref._engine.sparse import repeats


class Scores(NamedTuple):
    """Flat values. Those that were not asked for are empty."""

    logprobs: Tensor
    entropy: Tensor
    others: Tensor  # [N, 3], as in `Results`
    id_logprobs: Tensor  # [N, K]


def over_vocabulary(inputs: Inputs, schedule: Schedule, ids: Tensor | None = None) -> Scores:
    """Any schedule but the single pass. `ids` is `[N, K]`, and −1 in the rows that are ignored."""
    hidden, weight, bias, labels = inputs[:4]
    if ids is not None:
        ids = _after_label(inputs, ids)
    if inputs.shard is None:
        settings = inputs.settings._replace(schedule=schedule).pack()
        scores = Scores(*ops.logprobs(hidden, weight, bias, labels, ids, inputs.positions, *settings)[:4])
    else:
        scores = Scores(*ShardedLogprobs.apply(hidden, weight, bias, ids, inputs))
    return scores if ids is None else scores._replace(id_logprobs=scores.id_logprobs[:, 1:])


def over_two_heads(inputs: Inputs, schedule: Schedule) -> Sequence[Tensor]:
    """The same for two heads: the flat log-probs, entropy, divergence and reference's log-probs."""
    inputs = inputs._replace(settings=inputs.settings._replace(schedule=schedule))
    assert inputs.ref is not None
    if inputs.shard is not None:
        return two_head_ops.ShardedDivergence.apply(*inputs[:3], inputs)
    settings = *inputs.settings.pack(), inputs.ref.comparison.pack()
    return two_head_ops.divergence(*inputs[:3], *inputs.ref[:3], inputs.labels, inputs.positions, *settings)[:4]


def top_of(inputs: Inputs, k: int) -> tuple[Tensor, Tensor]:
    """The `[N, k]` log-probs and ids. The labels only say which rows are scored."""
    hidden, weight, bias = inputs.hidden.detach(), inputs.weight.detach(), inputs.bias
    tensors = hidden, weight, None if bias is None else bias.detach(), inputs.labels, inputs.positions
    if inputs.shard is not None:
        return top.likeliest(*tensors, k, inputs.settings, inputs.shard)
    return top.top_logprobs(*tensors, k, *inputs.settings.pack())


def over_support(inputs: Inputs, support: Tensor, ids: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """The log-probs of the labels and of `ids`, normalised over each token's `support`, which holds its label."""
    hidden, weight, bias = inputs[:3]
    support = _after_label(inputs, support)
    support = support.masked_fill(repeats(support), -1)  # it is a set
    columns, size = support if ids is None else torch.cat([support, ids], 1), support.shape[1]
    if inputs.shard is None:
        logits = gathered.logits(hidden, weight, bias, columns, *inputs.settings.pack())
    else:
        logits = ShardedLogits.apply(hidden, weight, bias, columns, inputs)
    # As in the scan, the sum leaves the label out, so that a log-prob near 0 keeps its digits.
    own, others = logits[:, 0], logits[:, 1:size].masked_fill(support[:, 1:] < 0, MASKED).logsumexp(1)
    logprobs = torch.nn.functional.logsigmoid(own - others).masked_fill(support[:, 0] < 0, 0)
    if ids is None:
        return logprobs, None
    return logprobs, (logits[:, size:] - torch.logaddexp(own, others)[:, None]).masked_fill(ids < 0, 0)


def _after_label(inputs: Inputs, ids: Tensor) -> Tensor:
    labels = inputs.labels.masked_fill(inputs.labels == inputs.settings.ignore_index, -1)
    return torch.cat([labels[:, None], ids], 1)
