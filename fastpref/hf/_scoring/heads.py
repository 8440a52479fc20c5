"""What takes the head's place: log-probs and their statistics, any loss of them, or a backbone's states."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import TransformersKwargs

from fastpref._api.options import Options, split_head_options
from fastpref._api.scores import check_units, checked_loss, loss_of, scores_of
from fastpref._autograd.inputs import Inputs
from fastpref._engine.backends import BackendName
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.overrides import class_of
from fastpref.hf._scoring.batch import PackedBatch, rows_of
from fastpref.hf._scoring.request import Pack, Request, Rows, of_labels, of_last_tokens, of_rows, of_states
from fastpref.hf._scoring.run import Targets, run
from fastpref.hf._tree.layouts import parameters_of
from fastpref.hf._tree.tree import Tokens


class ModelOptions(TypedDict, total=False):
    """The head's options, and the usual inputs of models. Any other input that a model names is accepted too."""

    temperature: float
    ignore_index: int
    workspace_mib: float
    backend: BackendName
    position_ids: Tensor | None
    token_type_ids: Tensor | None
    mm_token_type_ids: Tensor | None
    pixel_values: Tensor | None
    pixel_values_videos: Tensor | None
    pixel_attention_mask: Tensor | None
    image_sizes: Tensor | None
    image_grid_thw: Tensor | None
    video_grid_thw: Tensor | None
    output_router_logits: bool | None
    use_cache: bool | None


# Models, PEFT and the attention functions take these through `**kwargs`, where no signature shows them.
_UNDECLARED = "adapter_names", "alora_offsets", "cache_position", "past_key_values", "return_dict", "seq_idx"
_USUAL = frozenset({*ModelOptions.__annotations__, *TransformersKwargs.__annotations__, *_UNDECLARED})


class ModelStats(NamedTuple):
    """The fields of `TokenStats`, and the model's auxiliary loss."""

    logprobs: Tensor
    entropy: Tensor
    is_top1: Tensor
    mean_logit: Tensor
    log_sum_sq_probs: Tensor
    aux_loss: Tensor | None
    """A mixture of experts' balancing loss under `output_router_logits=True`, before its coefficient."""


class ModelLossOutput(NamedTuple):
    """The loss, and the values that it was evaluated on. All are differentiable."""

    loss: Tensor
    logprobs: Tensor
    entropy: Tensor | None
    """None without `entropy=True`."""
    aux_loss: Tensor | None
    """As in `ModelStats`. It is not part of `loss`: add it with its coefficient."""


class HeadOutputs(NamedTuple):
    values: list[Tensor]  # the log-probs alone, or the fields of `TokenStats`
    aux_loss: Tensor | None
    gathered: Tensor | None = None  # the log-probs of `Request.ids`

    def map(self, function: Callable[[Tensor], Tensor]) -> "HeadOutputs":
        return self._replace(values=[function(values) for values in self.values])

    def as_stats(self) -> ModelStats:
        return ModelStats._make([*self.values, self.aux_loss])

    def as_logprobs(self) -> Tensor:
        if self.aux_loss is not None and self.aux_loss.requires_grad:
            raise ValueError(
                "The model computed a router's auxiliary loss, and log-probs alone would drop it. Use model_stats or "
                "group_stats and add their aux_loss to your loss, or pass output_router_logits=False."
            )
        return self.values[0]


class Call(NamedTuple):
    handle: ModelHandle
    request: Request
    options: dict[str, Any]  # the head's


def call_of(
    model: nn.Module,
    batch: Tensor | PackedBatch,
    labels: object,
    attention_mask: Tensor | None,
    pack: Pack | None,
    support: Tensor | None,
    keywords: Mapping[str, Any],
) -> Call:
    """A public function's arguments, checked."""
    handle = ModelHandle.of(model)
    # A model would swallow a misspelt option in its `**kwargs`.
    if unusual := keywords.keys() - _USUAL - {"bias", "logit_scale", "softcap"}:  # those have an error of their own
        names = _USUAL.union(["pack"], *(parameters_of(class_of(module)) for module in handle.modules()))
        for name in sorted(unusual - names):
            hint = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, sorted(names), 1))
            raise TypeError(f"{name} is neither an option of fastpref nor an input of {handle.name}.{hint}")
    if not isinstance(batch, PackedBatch):
        inputs = {**keywords, "input_ids": batch, "attention_mask": attention_mask}
        return padded_call(handle, inputs, labels, pack=False if pack is None else pack, support=support)
    if labels is not None or attention_mask is not None:
        raise TypeError(
            "A PackedBatch scores its completions, and has no padding. Leave out labels and attention_mask."
        )
    batch.check_turn()
    options, others = _split(keywords)
    how = {"pack": True if pack is None else pack, "ignore_index": options.get("ignore_index", -100)}
    return Call(handle, of_rows(handle, rows_of(batch), batch.mask.numpy(), others, support=support, **how), options)


def padded_call(
    handle: ModelHandle, keywords: Mapping[str, Any], labels: Any, *, share: bool = True, **how: Any
) -> Call:
    """`keywords` hold the model's inputs and the head's options, and `how` the options of `of_labels`."""
    options, inputs = _split(keywords)
    request = of_labels(handle, inputs, labels, ignore_index=options.get("ignore_index", -100), **how)
    return Call(handle, request._replace(share=share), options)


def _split(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    head, others = split_head_options(keywords)
    if own := sorted(head.keys() & {"bias", "logit_scale", "softcap"}):
        raise ValueError(f"{own[0]} is found from the model. Leave it out.")
    Options(**head)
    return head, others


def score(call: Call, *, stats: bool, entropy_grad: bool = False) -> HeadOutputs:
    def head(inputs: Inputs, targets: Targets) -> list[Tensor]:
        own = None if ids is None else targets.take(ids, inputs.hidden.device)
        values, gathered = scores_of(inputs, ids=own, stats=stats, entropy_grad=entropy_grad)
        return values if gathered is None else [*values, gathered]

    ids = call.request.ids
    values, aux_loss = run(call.handle, call.request, head, call.options)
    return HeadOutputs(values, aux_loss) if ids is None else HeadOutputs(values[:-1], aux_loss, values[-1])


def score_padded(
    handle: ModelHandle,
    keywords: Mapping[str, Any],
    labels: Tensor,
    *,
    stats: bool,
    entropy_grad: bool = False,
    pack: Pack = False,
    **how: Any,
) -> HeadOutputs:
    """`model_stats` for trainer adapters, under a stock trainer's rules. The arguments are those of `padded_call`."""
    call = padded_call(handle, keywords, labels, pack=pack, stock=True, **how)
    return score(call, stats=stats, entropy_grad=entropy_grad)


def score_sequences(
    handle: ModelHandle, sequences: Sequence[Tokens], firsts: Sequence[int], keywords: Mapping[str, Any], *, stats: bool
) -> HeadOutputs:
    """The values of `sequences[i][firsts[i]:]`, one row after another. Nothing predicts a very first token."""
    rows, (options, others) = Rows.of(sequences), _split(keywords)
    counts = rows.lengths - np.array(firsts)
    request = of_rows(handle, rows, np.arange(counts.max()) < counts[:, None], others)
    flat = request._replace(slots=np.arange(len(request.slots)), shape=(len(request.slots),))
    return score(Call(handle, flat, options), stats=stats)


def loss(call: Call, loss_fn: Any, units: Tensor | None, *, entropy: bool) -> ModelLossOutput:
    """In the same pass over the vocabulary, unless the call has several passes: then none has all of its arguments."""
    evaluate, by_slot = checked_loss(loss_fn), units_by_slot(units, call.request)

    def head(inputs: Inputs, targets: Targets) -> list[Tensor]:
        if not targets.is_whole:
            return scores_of(inputs, stats=entropy, entropy_grad=entropy)[0][:2]
        own = units_by_target(by_slot, targets)
        found = loss_of(inputs, lambda *values: evaluate(*targets.spread(*values)), units=own, entropy=entropy)
        return [each for each in found if each is not None]

    values, aux_loss = run(call.handle, call.request, head, call.options)
    total, *values = [evaluate(*values), *values] if values[0].ndim else values
    return ModelLossOutput(total, values[0], values[1] if entropy else None, aux_loss)


def units_by_slot(units: Tensor | None, request: Request) -> np.ndarray:
    rows, width = request.shape
    if units is None:
        return np.arange(rows).repeat(width)
    if isinstance(units, Tensor) and units.shape[-1:] == (width + 1,):  # aligned with the input
        units = units[..., 1:]
    check_units(units, torch.Size(request.shape))
    return units.cpu().long().expand(rows, width).flatten().numpy()


def units_by_target(by_slot: np.ndarray, targets: Targets) -> Tensor:
    """A target that several units share joins them into one."""
    names, units = np.unique(by_slot[targets.slots], return_inverse=True)
    joined, by_target = np.arange(len(names)), np.full(len(targets.firsts), len(names))
    while True:  # each takes the lowest number that it meets, until none changes
        np.minimum.at(by_target, targets.owners, joined[units])
        if np.array_equal(by_target[targets.owners], joined[units]):
            return torch.from_numpy(by_target)
        np.minimum.at(joined, units, by_target[targets.owners])
        joined = joined[joined]


def backbone_states(
    handle: ModelHandle,
    batch: Tensor | PackedBatch,
    attention_mask: Tensor | None = None,
    *,
    last: bool = True,
    pack: Pack = True,
    share: bool = True,
    stock: bool = False,
) -> Tensor:
    """`[rows, H]`: the state at each row's last token. Without `last`, `[B, T, H]`, and 0 on padding."""
    handle = handle._replace(headless=True)
    if isinstance(batch, PackedBatch):
        batch.check_turn()
        request = of_last_tokens(handle, rows_of(batch), {}, pack)
    else:
        inputs = {"input_ids": batch, "attention_mask": attention_mask}
        request = of_states(handle, inputs, last=last, pack=pack, stock=stock)
    return run(handle, request._replace(share=share)).values[0]
