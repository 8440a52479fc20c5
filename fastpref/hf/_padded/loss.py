"""Any loss of a padded batch's log-probs, with the head's gradient from the same pass over the vocabulary."""

from collections.abc import Callable
from typing import NamedTuple, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from fastpref._api.scores import check_units, checked_loss, loss_of
from fastpref.hf._model.fused import aux_loss_of, prepared, split_options
from fastpref.hf._model.fused_pass import fused_pass
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head_call import Operands
from fastpref.hf._model.transform import Transform
from fastpref.hf._padded.logprobs import score_passes
from fastpref.hf._padded.options import ModelOptions, check_keywords
from fastpref.hf._padded.passes import Passes, passes_for


class ModelLossOutput(NamedTuple):
    """The loss, and the `[B, T − 1]` values that it was evaluated on. All are differentiable."""

    loss: Tensor
    logprobs: Tensor
    entropy: Tensor | None
    """None without `entropy=True`."""
    aux_loss: Tensor | None
    """As in `ModelStats`. It is not part of `loss`: add it with its coefficient."""


def model_loss(
    model: nn.Module,
    input_ids: Tensor,
    labels: Tensor,
    loss_fn: Callable[..., Tensor],
    attention_mask: Tensor | None = None,
    pack: bool = False,
    *,
    units: Tensor | None = None,
    entropy: bool = False,
    support: Tensor | None = None,
    **options: Unpack[ModelOptions],
) -> ModelLossOutput:
    """`loss_fn(model_logprobs(...))`, by `linear_loss`: a trainable head's logits are not computed a second time.

    Args:
        model: As in `model_logprobs`.
        input_ids: `[B, T]` token ids.
        labels: `[B, T]`, aligned with `input_ids`, and -100 on prompts and padding. They are shifted here.
        loss_fn: From the `[B, T − 1]` log-probs, which are 0 where ignored, to a scalar. It may be called several
            times, inside the model's forward.
        attention_mask: `[B, T]`, and 0 on padding.
        pack: As in `model_logprobs`.
        units: Integers that broadcast to `[B, T]` or to `[B, T − 1]`. Tokens whose gradients depend on each other share
            a number, such as both rows of a pair. By default each row is a unit. It changes the speed, never a result.
        entropy: Call `loss_fn(logprobs, entropy)`.
        support: As in `model_logprobs`.
        options: As in `model_logprobs`.

    Example:
        >>> import torch, transformers
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2))
        >>> ids = torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]])
        >>> output = model_loss(model, ids, ids, lambda logprobs: -logprobs.mean())
        >>> output.loss.backward()
        >>> output.logprobs.shape
        torch.Size([2, 3])
    """
    check_keywords(handle := ModelHandle.of(model), options)
    head_options, inputs = split_options({**options, "input_ids": input_ids, "attention_mask": attention_mask})
    passes = passes_for(handle, inputs, labels, head_options.get("ignore_index", -100), pack=pack, support=support)
    evaluate, by_slot = checked_loss(loss_fn), _units_by_slot(units, passes.shape)
    if len(passes.each) > 1:  # no bucket has all of the loss's arguments
        scored = score_passes(passes, head_options, stats=entropy, entropy_grad=entropy)
        values = scored.values[:2]
        return ModelLossOutput(evaluate(*values), values[0], values[1] if entropy else None, scored.aux_loss)
    (own,), by_target = passes.each, _units_by_target(by_slot, passes)

    def of_targets(*values: Tensor) -> Tensor:
        return evaluate(*(passes.spread(each) for each in values))

    def compute(operands: Operands, transform: Transform) -> list[Tensor]:
        head = prepared(own.targets, operands, transform, head_options)
        return [each for each in loss_of(head, of_targets, units=by_target, entropy=entropy) if each is not None]

    (loss, *values), output = fused_pass(own.handle, own.inputs, compute)
    entropies = passes.spread(values[1]) if entropy else None
    return ModelLossOutput(loss, passes.spread(values[0]), entropies, aux_loss_of(own.handle, own.inputs, output))


def _units_by_slot(units: Tensor | None, shape: torch.Size) -> Tensor:
    """`[B, T]` on the host, aligned with the log-probs."""
    rows, width = shape
    if units is None:
        return torch.arange(rows)[:, None].expand(shape)
    if isinstance(units, Tensor) and units.shape[-1:] == (width,):
        units = units[..., 1:]
    check_units(units, torch.Size((rows, width - 1)))
    return torch.nn.functional.pad(units.cpu().long().expand(rows, width - 1), (0, 1))


def _units_by_target(by_slot: Tensor, passes: Passes) -> Tensor:
    """A target that several units share joins them into one."""
    if passes.slots is None or passes.owners is None:
        return by_slot
    names, units = np.unique(by_slot.flatten().numpy()[passes.slots], return_inverse=True)
    joined, by_target = np.arange(len(names)), np.full(len(passes.each[0].targets.labels), len(names))
    while True:  # each takes the lowest number that it meets, until none changes
        np.minimum.at(by_target, passes.owners, joined[units])
        if np.array_equal(by_target[passes.owners], joined[units]):
            return torch.from_numpy(by_target)
        np.minimum.at(joined, units, by_target[passes.owners])
        joined = joined[joined]
