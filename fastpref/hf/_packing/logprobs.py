"""Log-probs of completions that share their prompts."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from fastpref._engine.rows import upload
from fastpref.hf._model.fused import HeadOutputs, ModelStats, Targets, score, split_options
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.transform import transform_of
from fastpref.hf._packing.batch import PackedBatch, Prompts, as_groups, as_pairs, rows_of
from fastpref.hf._packing.plan import Pass, at_slots, distinct, plan
from fastpref.hf._packing.rows import Rows
from fastpref.hf._packing.tree import PrefixTree, Tokens, ranges


class PackedOptions(TypedDict, total=False):
    temperature: float
    workspace_mib: float
    backend: str
    output_router_logits: bool


def pair_logprobs(
    model: nn.Module,
    prompts: Prompts,
    chosen: Sequence[Tokens] | None = None,
    rejected: Sequence[Tokens] | None = None,
    **options: Unpack[PackedOptions],
) -> tuple[Tensor, Tensor]:
    """The summed log-probs of the chosen and of the rejected completions: `[B]` each, in float32, with gradients.

    The backbone sees no padding, and each common prefix once. A model that cannot share prefixes runs in a few buckets
    of like length instead, with one warning.

    Args:
        model: A causal language model. It may be wrapped by PEFT, DDP or FSDP2.
        prompts: B lists of token ids, or one batch from `pack_pairs`, which the policy and the reference can both use.
        chosen: B lists of token ids, unless `prompts` is a batch.
        rejected: The same, for the rejected completions.
        options: `temperature`, `workspace_mib` and `backend`, as in `token_logprobs`. `output_router_logits` goes to
            the model.

    Example:
        >>> import transformers
        >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)
        >>> model = transformers.GPT2LMHeadModel(config)
        >>> chosen, rejected = pair_logprobs(model, [[1, 2, 3]], [[4, 5]], [[6]])
        >>> chosen.shape, rejected.shape
        (torch.Size([1]), torch.Size([1]))
    """
    sums = _by_completion(model, as_pairs(prompts, chosen, rejected), options, stats=False).as_logprobs().sum(1)
    return sums[0::2], sums[1::2]


def group_logprobs(
    model: nn.Module,
    prompts: Prompts,
    completions: Sequence[Sequence[Tokens]] | None = None,
    **options: Unpack[PackedOptions],
) -> Tensor:
    """Token log-probs of any number of completions a prompt: `[completions, longest]`, and 0 after each one's end.

    Args:
        model: As in `pair_logprobs`.
        prompts: Lists of token ids, or one batch from `pack_groups`, whose `mask` marks the result's tokens.
        completions: For each prompt, one or more lists of token ids, unless `prompts` is a batch.
        options: As in `pair_logprobs`.

    Example:
        >>> import transformers
        >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)
        >>> group_logprobs(transformers.GPT2LMHeadModel(config), [[1, 2]], [[[4, 5], [6], [7]]]).shape
        torch.Size([3, 2])
    """
    return _by_completion(model, as_groups(prompts, completions), options, stats=False).as_logprobs()


def group_stats(
    model: nn.Module,
    prompts: Prompts,
    completions: Sequence[Sequence[Tokens]] | None = None,
    **options: Unpack[PackedOptions],
) -> ModelStats:
    """`group_logprobs`, with the statistics of `token_stats` in the same shape, and any auxiliary loss.

    Args:
        model: As in `pair_logprobs`.
        prompts: As in `group_logprobs`.
        completions: As in `group_logprobs`.
        options: As in `pair_logprobs`. With `output_router_logits=True`, `aux_loss` is that of the padded batch.

    Example:
        >>> import transformers
        >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)
        >>> group_stats(transformers.GPT2LMHeadModel(config), [[1, 2]], [[[4, 5], [6], [7]]]).entropy.shape
        torch.Size([3, 2])
    """
    return _by_completion(model, as_groups(prompts, completions), options, stats=True).as_stats()


def score_sequences(
    handle: ModelHandle, sequences: Sequence[Tokens], firsts: Sequence[int], keywords: Mapping[str, Any], *, stats: bool
) -> HeadOutputs:
    """The values of `sequences[i][firsts[i]:]`, one row after another. Nothing predicts a very first token."""
    rows = Rows(PrefixTree.of_sequences(sequences), "row", np.arange(len(sequences)))
    return _score_ends(handle, rows, rows.tree.lengths - np.array(firsts), keywords, stats=stats)


def _by_completion(model: nn.Module, batch: PackedBatch, options: Mapping[str, Any], *, stats: bool) -> HeadOutputs:
    if unknown := sorted(options.keys() - PackedOptions.__optional_keys__):
        raise TypeError(f"A packed batch does not take {unknown[0]}. For other inputs, use model_logprobs.")
    handle, mask = ModelHandle.of(model), batch.mask.numpy()
    slots = upload(np.flatnonzero(mask), handle.device)
    scored = _score_ends(handle, rows_of(batch), batch.lengths.numpy(), options, stats=stats)
    return scored.map(lambda values: values.new_zeros(mask.size).index_copy(0, slots, values).view(mask.shape))


def _score_ends(
    handle: ModelHandle, rows: Rows, counts: np.ndarray, keywords: Mapping[str, Any], *, stats: bool
) -> HeadOutputs:
    """The values of the last `counts` tokens of each row."""
    options, others = split_options(dict(keywords))
    tree = rows.tree
    places = ranges(tree.starts + tree.lengths - counts, counts)
    rows.check_context(handle.context)
    labels = tree.tokens[tree.nodes[places]]
    rows.check_vocabulary(places, transform_of(handle, int(labels.max(initial=0))).vocab_size)
    passes = plan(handle, rows, places - 1, others)
    found = [_score_once(each, labels[each.slots], options, stats=stats) for each in passes]
    fields = zip(*(each.values for each in found), strict=True)
    return found[0]._replace(values=[at_slots(passes, list(values), len(places)) for values in fields])


def _score_once(own: Pass, labels: np.ndarray, options: dict[str, Any], *, stats: bool) -> HeadOutputs:
    firsts, inverse = distinct(own.sources, labels)
    on_device, index = upload(np.concatenate([labels[firsts], inverse]), own.handle.device).split(
        [len(firsts), len(inverse)]
    )
    targets = Targets(on_device, torch.from_numpy(labels[firsts]), partial(own.states, sources=own.sources[firsts]))
    return score(own.handle, own.inputs, targets, options, stats=stats).map(
        lambda values: values.index_select(0, index)
    )
