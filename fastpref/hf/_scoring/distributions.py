"""The public ways to more of a distribution than its label: divergences between two models, the top k, and K ids."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from fastpref._api.inputs import check_divergence, check_labels
from fastpref._api.scores import scores_of, top_of
from fastpref._autograd.inputs import Inputs
from fastpref._common.types import DivergenceKind, TokenDivergence, TopLogprobs
from fastpref.hf._model.handle import without_gradients
from fastpref.hf._scoring.batch import PackedBatch
from fastpref.hf._scoring.heads import Call, HeadOutputs, ModelOptions, call_of
from fastpref.hf._scoring.request import Pack
from fastpref.hf._scoring.run import Targets, run
from fastpref.hf._scoring.two_models import ModelDivergence, ModelDivergenceLossOutput, Teacher, compare, teacher_of


def model_divergence(
    model: nn.Module,
    ref_model: nn.Module | None,
    input_ids: Tensor | PackedBatch,
    labels: Tensor | None = None,
    attention_mask: Tensor | None = None,
    *,
    kind: DivergenceKind = "reverse_kl",
    beta: float = 0.5,
    pack: Pack | None = None,
    **options: Unpack[ModelOptions],
) -> ModelDivergence:
    """`token_divergence` of two models on one batch, in the layout of `model_logprobs`.

    Args:
        model: The policy, as in `model_logprobs`.
        ref_model: The reference or teacher, which gets no gradient. It may be of another family and size, but needs the
            same vocabulary. None is `model` without its PEFT adapters.
        input_ids: As in `model_logprobs`.
        labels: As in `model_logprobs`. They mark the tokens whose distributions are compared.
        attention_mask: As in `model_logprobs`.
        kind: As in `token_divergence`.
        beta: As in `token_divergence`.
        pack: As in `model_logprobs`.
        options: As in `model_logprobs`. Both models get them.

    Example:
        >>> import torch, transformers
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)).eval()
        >>> ids = torch.tensor([[1, 2, 3, 4]])
        >>> model_divergence(model, model, ids, ids).divergence.tolist()
        [[0.0, 0.0, 0.0]]
    """
    check_divergence(kind, beta)
    return compare(*_both(model, ref_model, (input_ids, labels, attention_mask, pack), options), kind, beta)[1]


def model_divergence_loss(
    model: nn.Module,
    ref_model: nn.Module | None,
    input_ids: Tensor | PackedBatch,
    labels: Tensor | Callable[[TokenDivergence], Tensor] | None = None,
    loss_fn: Callable[[TokenDivergence], Tensor] | None = None,
    attention_mask: Tensor | None = None,
    *,
    kind: DivergenceKind = "reverse_kl",
    beta: float = 0.5,
    units: Tensor | None = None,
    pack: Pack | None = None,
    **options: Unpack[ModelOptions],
) -> ModelDivergenceLossOutput:
    """`loss_fn(model_divergence(...))`, by `linear_divergence_loss`: no logit is computed a second time.

    Args:
        model: As in `model_divergence`.
        ref_model: As in `model_divergence`.
        input_ids: As in `model_logprobs`.
        labels: As in `model_logprobs`. After a `PackedBatch`, `loss_fn` may stand here.
        loss_fn: From a `TokenDivergence`, whose values are 0 where ignored, to a scalar. It may be called several
            times, inside the model's forward.
        attention_mask: As in `model_logprobs`.
        kind: As in `token_divergence`.
        beta: As in `token_divergence`.
        units: As in `model_loss`.
        pack: As in `model_logprobs`.
        options: As in `model_divergence`.

    Example:
        >>> import torch, transformers
        >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)
        >>> student, teacher = transformers.GPT2LMHeadModel(config), transformers.GPT2LMHeadModel(config).eval()
        >>> ids = torch.tensor([[1, 2, 3, 4]])
        >>> model_divergence_loss(student, teacher, ids, ids, lambda t: t.divergence.mean()).loss.backward()
    """
    check_divergence(kind, beta)
    if callable(labels) and loss_fn is None:
        labels, loss_fn = None, labels
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of a TokenDivergence, got {type(loss_fn).__name__}.")
    call, teachers = _both(model, ref_model, (input_ids, labels, attention_mask, pack), options)
    loss, values = compare(call, teachers, kind, beta, loss_fn, units)
    return ModelDivergenceLossOutput._make([loss, *values])


def model_topk_logprobs(
    model: nn.Module,
    input_ids: Tensor | PackedBatch,
    labels: Tensor | None = None,
    attention_mask: Tensor | None = None,
    *,
    k: int,
    pack: Pack | None = None,
    **options: Unpack[ModelOptions],
) -> TopLogprobs:
    """`topk_logprobs` in the layout of `model_logprobs`: `[B, T − 1, k]`, with ids of −1 where the label is ignored.

    Args:
        model: As in `model_logprobs`. It runs without gradients.
        input_ids: As in `model_logprobs`.
        labels: As in `model_logprobs`. They only mark the positions.
        attention_mask: As in `model_logprobs`.
        k: From 1 to 128.
        pack: As in `model_logprobs`.
        options: As in `model_logprobs`.

    Example:
        >>> import torch, transformers
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2))
        >>> ids = torch.tensor([[1, 2, 3, 4]])
        >>> model_topk_logprobs(model, ids, ids, k=5).ids.shape
        torch.Size([1, 3, 5])
    """

    def head(inputs: Inputs, targets: Targets) -> list[Tensor]:
        logprobs, ids = top_of(inputs, k)
        return [logprobs, ids + 1]  # the other slots are filled with 0

    call = call_of(model, input_ids, labels, attention_mask, pack, None, options)
    with without_gradients():
        (logprobs, ids), _ = run(call.handle, call.request, head, call.options)
    return TopLogprobs(logprobs, ids - 1)


def model_gather_logprobs(
    model: nn.Module,
    input_ids: Tensor | PackedBatch,
    ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    pack: Pack | None = None,
    **options: Unpack[ModelOptions],
) -> Tensor:
    """`gather_logprobs` in the layout of `model_logprobs`: entry `[b, t, k]` is that of `ids[b, t, k]` as token t + 1.

    Args:
        model: As in `model_logprobs`.
        input_ids: As in `model_logprobs`.
        ids: `[B, T − 1, K]`, laid out like the result and as `model_topk_logprobs` gives them, and −1 for padding. For
            a `PackedBatch` they are `[completions, longest, K]`.
        attention_mask: As in `model_logprobs`.
        pack: As in `model_logprobs`.
        options: As in `model_logprobs`.

    Example:
        >>> import torch, transformers
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2))
        >>> model_gather_logprobs(model, torch.tensor([[1, 2, 3]]), torch.tensor([[[2, 7], [3, -1]]])).shape
        torch.Size([1, 2, 2])
    """
    check_labels(ids, "ids")
    is_packed, ignore_index = isinstance(input_ids, PackedBatch), options.get("ignore_index", -100)
    shape = list(input_ids.mask.shape if isinstance(input_ids, PackedBatch) else input_ids[..., 1:].shape)
    if list(ids.shape[:-1]) != shape:
        raise ValueError(
            f"ids is {list(ids.shape)}, and must be [{', '.join(map(str, shape))}, K], laid out like the log-probs."
        )
    ids = ids.long().masked_fill(ids == ignore_index, -1)
    labels = None
    if not is_packed:  # any of a position's ids serves as its label
        largest = torch.nn.functional.pad(ids, (0, 1, 1, 0), value=-1).amax(2)
        labels = largest.masked_fill(largest < 0, ignore_index)

    def head(inputs: Inputs, targets: Targets) -> list[Tensor]:
        gathered = scores_of(inputs._replace(ids_checked=False), ids=targets.take(ids, inputs.hidden.device))[1]
        assert gathered is not None
        return [gathered]

    call = call_of(model, input_ids, labels, attention_mask, pack, None, options)
    return HeadOutputs(*run(call.handle, call.request._replace(ids=ids), head, call.options)).as_logprobs()


def _both(
    model: nn.Module, ref_model: nn.Module | None, batch: tuple[Any, Any, Any, Any], options: Mapping[str, Any]
) -> tuple[Call, list[Teacher]]:
    """The policy's call, which is checked before the reference runs."""
    call = call_of(model, *batch, None, options)
    if ref_model is None:
        return call, [teacher_of(call, without_adapters=True)]
    own = {name: value for name, value in options.items() if name != "output_router_logits"}
    return call, [teacher_of(call_of(ref_model, *batch, None, own))]
