"""Log-probs of completions that share their prompts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastpref._engine.rows import upload
from fastpref.hf._model.fused import HeadOutputs, ModelStats, Targets, score, split_options
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head_call import Operands, with_head_replaced
from fastpref.hf._model.transform import transform_of
from fastpref.hf._packing.batch import PackedBatch, Tokens, pack_groups, pack_pairs
from fastpref.hf._packing.sharing import laid_out

Prompts = Sequence[Tokens] | PackedBatch


def pair_logprobs(
    model: nn.Module,
    prompts: Prompts,
    chosen: Sequence[Tokens] | None = None,
    rejected: Sequence[Tokens] | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The summed log-probs of the chosen and of the rejected completions, `[B]` each, with gradients.

    The backbone sees each token once: no padding, and each prompt once for both completions. Give lists of token ids,
    or one batch from `pack_pairs` that the policy and the reference both use. The options are `temperature`,
    `workspace_mib` and `backend`. A model that cannot share prompts runs padded, with one warning.
    """
    batch = as_pairs(prompts, chosen, rejected)
    sums = _by_completion(model, batch, options, stats=False).as_logprobs().sum(1)
    return sums[0::2], sums[1::2]


def group_logprobs(
    model: nn.Module, prompts: Prompts, completions: Sequence[Sequence[Tokens]] | None = None, **options: Any
) -> Tensor:
    """Token log-probs of any number of completions a prompt: `[completions, longest]`, and 0 after each one's end.

    Give lists of token ids, or a batch from `pack_groups`, whose `mask` marks the tokens. Otherwise as `pair_logprobs`.
    """
    return _by_completion(model, _as_batch(pack_groups, prompts, completions), options, stats=False).as_logprobs()


def group_stats(
    model: nn.Module, prompts: Prompts, completions: Sequence[Sequence[Tokens]] | None = None, **options: Any
) -> ModelStats:
    """`group_logprobs`, with the statistics of `token_stats` and any auxiliary loss, which counts each prompt once."""
    return _by_completion(model, _as_batch(pack_groups, prompts, completions), options, stats=True).as_stats()


def as_pairs(prompts: Prompts, chosen: Sequence[Tokens] | None, rejected: Sequence[Tokens] | None) -> PackedBatch:
    batch = _as_batch(pack_pairs, prompts, chosen, rejected)
    if (np.bincount(batch._groups) != 2).any():
        raise ValueError("Every prompt of this batch must have two completions. Use pack_pairs, or group_logprobs.")
    return batch


def _as_batch(pack: Any, prompts: Prompts, *completions: object) -> PackedBatch:
    if any((each is None) != isinstance(prompts, PackedBatch) for each in completions):
        raise TypeError("Give either one PackedBatch, or the prompts and all of their completions.")
    return prompts if isinstance(prompts, PackedBatch) else pack(prompts, *completions)


def _by_completion(model: nn.Module, batch: PackedBatch, options: dict[str, Any], *, stats: bool) -> HeadOutputs:
    handle = ModelHandle.of(model)
    if unknown := sorted(options.keys() - {"temperature", "workspace_mib", "backend", "output_router_logits"}):
        raise TypeError(f"A packed batch does not take {unknown[0]}. For other inputs, use model_logprobs.")
    shape = torch.Size((len(batch._lengths), batch._lengths.max()))
    return score_packed(handle, batch, options, stats=stats).map(partial(spread, batch._on(handle.device).slots, shape))


def spread(slots: Tensor, shape: torch.Size, values: Tensor) -> Tensor:
    return values.new_zeros(shape.numel()).index_copy(0, slots, values).view(shape)


def score_packed(
    handle: ModelHandle, batch: PackedBatch, keywords: dict[str, Any], *, stats: bool, wanted: np.ndarray | None = None
) -> HeadOutputs:
    """Values for every completion token in order, or for those at the indices `wanted`."""
    options, others = split_options(keywords)
    with laid_out(handle, head_states, batch, transform_of(handle).vocab_size) as (running, inputs, layout):
        sources, labels, on_host = layout.sources, layout.labels, batch._labels
        if wanted is not None:
            index = upload(wanted, handle.device)
            sources, labels, on_host = sources[index], labels[index], on_host[wanted]

        def states(hidden: Tensor) -> Tensor:
            hidden = hidden[:, -inputs["input_ids"].shape[1] :] if handle.learns_prompt else hidden
            return hidden.flatten(0, 1).index_select(0, sources.to(hidden.device))

        return score(running, inputs | others, Targets(labels, torch.from_numpy(on_host), states), options, stats=stats)


def head_states(handle: ModelHandle, inputs: dict[str, Any]) -> Tensor:
    """What the head is given in a trial run."""
    found = []

    def keep(operands: Operands) -> Tensor:
        found.append(operands.hidden)
        return operands.hidden.new_zeros((1, 1, 1))

    with_head_replaced(handle, lambda: handle.probe(**inputs), keep)
    return found[0]
