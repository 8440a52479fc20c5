"""The public ways in: a padded batch in Transformers' own layout, lists of token ids, or a `PackedBatch`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Unpack

from torch import Tensor, nn

from fastpref._api.inputs import check_divergence, check_labels
from fastpref._api.scores import top_of
from fastpref._autograd.inputs import Inputs
from fastpref._common.types import DivergenceKind, TokenDivergence, TopLogprobs
from fastpref.hf._model.handle import without_gradients
from fastpref.hf._scoring.batch import PackedBatch, Prompts, as_groups, as_pairs
from fastpref.hf._scoring.heads import compare, loss, score, teacher_of
from fastpref.hf._scoring.request import ModelOptions, Pack, of_arguments
from fastpref.hf._scoring.run import HeadOutputs, ModelStats, Targets, run
from fastpref.hf._tree.tree import Tokens


class ModelLossOutput(NamedTuple):
    """The loss, and the values that it was evaluated on. All are differentiable."""

    loss: Tensor
    logprobs: Tensor
    entropy: Tensor | None
    """None without `entropy=True`."""
    aux_loss: Tensor | None
    """As in `ModelStats`. It is not part of `loss`: add it with its coefficient."""


class ModelDivergence(NamedTuple):
    """The fields of `TokenDivergence`, and the policy's auxiliary loss."""

    divergence: Tensor
    logprobs: Tensor
    ref_logprobs: Tensor
    entropy: Tensor
    aux_loss: Tensor | None
    """As in `ModelStats`."""


class ModelDivergenceLossOutput(NamedTuple):
    """The loss, and the fields of `ModelDivergence`. `aux_loss` is not part of `loss`."""

    loss: Tensor
    divergence: Tensor
    logprobs: Tensor
    ref_logprobs: Tensor
    entropy: Tensor
    aux_loss: Tensor | None


def model_logprobs(
    model: nn.Module,
    input_ids: Tensor | PackedBatch,
    labels: Tensor | None = None,
    attention_mask: Tensor | None = None,
    *,
    pack: Pack | None = None,
    support: Tensor | None = None,
    **options: Unpack[ModelOptions],
) -> Tensor:
    """The log-prob of `labels[:, t + 1]` at each position t: `[B, T − 1]` in float32, and 0 where it is ignored.

    The model runs its own forward, with the fused kernel in place of its head. Its logit scale, softcap and vocabulary
    padding are measured, and confirmed in every call. A head that does anything else is refused. Every row gets the
    values that it would get alone, wherever its padding is, so nothing predicts its very first token.

    Args:
        model: A causal language model. It may be wrapped by PEFT, DDP, FSDP2, DeepSpeed or `torch.compile`.
        input_ids: `[B, T]` token ids. A `PackedBatch` needs no labels or mask, and gives what `group_logprobs` does.
        labels: `[B, T]`, aligned with `input_ids`, and -100 on prompts and padding. They are shifted here.
        attention_mask: `[B, T]`, and 0 on padding.
        pack: Feed the model no padding, and each common prefix once. The model's inputs must be tokens only; "auto"
            packs if they are. By default only a `PackedBatch` is packed.
        support: `[B, T, K]`, aligned with `input_ids` and padded with -1: the ids that each token was drawn from. The
            log-probs are normalised over these.
        options: `temperature`, `ignore_index`, `workspace_mib` and `backend`, as in `token_logprobs`. The model's own
            inputs, such as `pixel_values`, go to it. Where `position_ids` restart, no label crosses the boundary. Any
            other keyword is an error.

    Example:
        >>> import torch, transformers
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2))
        >>> ids = torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]])
        >>> model_logprobs(model, ids, ids, pack=True).shape
        torch.Size([2, 3])
    """
    request = of_arguments(model, input_ids, labels, attention_mask, pack, options, support=support)
    return score(request, stats=False).as_logprobs()


def model_stats(
    model: nn.Module,
    input_ids: Tensor | PackedBatch,
    labels: Tensor | None = None,
    attention_mask: Tensor | None = None,
    *,
    pack: Pack | None = None,
    support: Tensor | None = None,
    entropy_grad: bool = False,
    **options: Unpack[ModelOptions],
) -> ModelStats:
    """`model_logprobs`, with the statistics of `token_stats` in the same shape, and any auxiliary loss.

    Args:
        support: The statistics stay those of the whole vocabulary.
        entropy_grad: A hint that the entropy will get a gradient, as in `token_stats`. It changes no result.
        options: A mixture of experts gives its `aux_loss` under `output_router_logits=True`.
        model, input_ids, labels, attention_mask, pack: As in `model_logprobs`.

    Example:
        >>> import torch, transformers
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2))
        >>> ids = torch.tensor([[1, 2, 3, 4]])
        >>> model_stats(model, ids, ids).entropy.shape
        torch.Size([1, 3])
    """
    request = of_arguments(model, input_ids, labels, attention_mask, pack, options, support=support)
    return score(request, stats=True, entropy_grad=entropy_grad).as_stats()


def model_loss(
    model: nn.Module,
    input_ids: Tensor | PackedBatch,
    labels: Tensor | Callable[..., Tensor] | None = None,
    loss_fn: Callable[..., Tensor] | None = None,
    attention_mask: Tensor | None = None,
    pack: Pack | None = None,
    *,
    units: Tensor | None = None,
    entropy: bool = False,
    support: Tensor | None = None,
    **options: Unpack[ModelOptions],
) -> ModelLossOutput:
    """`loss_fn(model_logprobs(...))`, by `linear_loss`: a trainable head's logits are not computed a second time.

    Args:
        loss_fn: From the log-probs, which are 0 where ignored, to a scalar. It may be called several
            times, inside the model's forward. After a `PackedBatch`, it may stand in the place of `labels`.
        units: Integers that broadcast to `[B, T]` or to the log-probs. Tokens whose gradients depend on each other
            share a number, such as both rows of a pair. By default each row is a unit. It changes only the speed.
        entropy: Call `loss_fn(logprobs, entropy)`.
        model, input_ids, labels, attention_mask, pack, support, options: As in `model_logprobs`.

    Example:
        >>> import torch, transformers
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2))
        >>> ids = torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]])
        >>> output = model_loss(model, ids, ids, lambda logprobs: -logprobs.mean())
        >>> output.loss.backward()
        >>> output.logprobs.shape
        torch.Size([2, 3])
    """
    if isinstance(input_ids, PackedBatch) and callable(labels) and loss_fn is None:
        labels, loss_fn = None, labels
    request = of_arguments(model, input_ids, labels, attention_mask, pack, options, support=support)
    (total, *values), aux_loss, _ = loss(request, loss_fn, units, entropy=entropy)
    return ModelLossOutput(total, values[0], values[1] if entropy else None, aux_loss)


def pair_logprobs(
    model: nn.Module,
    prompts: Prompts,
    chosen: Sequence[Tokens] | None = None,
    rejected: Sequence[Tokens] | None = None,
    *,
    pack: Pack = True,
    support: Tensor | None = None,
    **options: Unpack[ModelOptions],
) -> tuple[Tensor, Tensor]:
    """The summed log-probs of the chosen and of the rejected completions: `[B]` each, in float32, with gradients.

    Args:
        prompts: B lists of token ids, or one batch from `pack_pairs`, which the policy and the reference can both use.
        chosen: B lists of token ids, unless `prompts` is a batch.
        rejected: The same, for the rejected completions.
        support: The chosen and the rejected completions alternate.
        model, pack, options: As in `group_logprobs`.

    Example:
        >>> import transformers
        >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)
        >>> model = transformers.GPT2LMHeadModel(config)
        >>> chosen, rejected = pair_logprobs(model, [[1, 2, 3]], [[4, 5]], [[6]])
        >>> chosen.shape, rejected.shape
        (torch.Size([1]), torch.Size([1]))
    """
    sums = model_logprobs(model, as_pairs(prompts, chosen, rejected), pack=pack, support=support, **options).sum(1)
    return sums[0::2], sums[1::2]


def group_logprobs(
    model: nn.Module,
    prompts: Prompts,
    completions: Sequence[Sequence[Tokens]] | None = None,
    *,
    pack: Pack = True,
    support: Tensor | None = None,
    **options: Unpack[ModelOptions],
) -> Tensor:
    """Token log-probs of any number of completions a prompt: `[completions, longest]`, and 0 after each one's end.

    The backbone sees no padding, and each common prefix once. A model that cannot share prefixes runs in a few buckets
    of like length instead, with one warning.

    Args:
        prompts: Lists of token ids, or one batch from `pack_groups`, whose `mask` marks the result's tokens.
        completions: For each prompt, one or more lists of token ids, unless `prompts` is a batch.
        pack: With False, the rows are padded on the right and nothing is shared.
        support: `[completions, longest, K]`, laid out like the result: the ids that each token was drawn from.
        model, options: As in `model_logprobs`.

    Example:
        >>> import transformers
        >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)
        >>> group_logprobs(transformers.GPT2LMHeadModel(config), [[1, 2]], [[[4, 5], [6], [7]]]).shape
        torch.Size([3, 2])
    """
    return model_logprobs(model, as_groups(prompts, completions), pack=pack, support=support, **options)


def group_stats(
    model: nn.Module,
    prompts: Prompts,
    completions: Sequence[Sequence[Tokens]] | None = None,
    *,
    pack: Pack = True,
    support: Tensor | None = None,
    entropy_grad: bool = False,
    **options: Unpack[ModelOptions],
) -> ModelStats:
    """`group_logprobs`, with the statistics of `token_stats` in the same shape, and any auxiliary loss.

    Args:
        entropy_grad: As in `model_stats`.
        options: With `output_router_logits=True`, `aux_loss` is that of the padded batch.
        model, prompts, completions, pack, support: As in `group_logprobs`.

    Example:
        >>> import transformers
        >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)
        >>> group_stats(transformers.GPT2LMHeadModel(config), [[1, 2]], [[[4, 5], [6], [7]]]).entropy.shape
        torch.Size([3, 2])
    """
    batch = as_groups(prompts, completions)
    return model_stats(model, batch, pack=pack, support=support, entropy_grad=entropy_grad, **options)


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
        ref_model: The reference or teacher, which gets no gradient. It may be of another family and size, but needs the
            same vocabulary. None is `model` without its PEFT adapters.
        labels: They mark the tokens whose distributions are compared.
        kind, beta: As in `token_divergence`.
        options: Both models get them.
        model, input_ids, attention_mask, pack: As in `model_logprobs`.

    Example:
        >>> import torch, transformers
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)).eval()
        >>> ids = torch.tensor([[1, 2, 3, 4]])
        >>> model_divergence(model, model, ids, ids).divergence.tolist()
        [[0.0, 0.0, 0.0]]
    """
    values, aux_loss, _ = _compare(model, ref_model, (input_ids, labels, attention_mask, pack), options, kind, beta)
    return ModelDivergence._make([*values, aux_loss])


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
        loss_fn: From a `TokenDivergence`, whose values are 0 where ignored, to a scalar. It may be called several
            times, inside the model's forward. After a `PackedBatch`, it may stand in the place of `labels`.
        units: As in `model_loss`.
        model, ref_model, input_ids, labels, attention_mask, kind, beta, pack, options: As in `model_divergence`.

    Example:
        >>> import torch, transformers
        >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)
        >>> student, teacher = transformers.GPT2LMHeadModel(config), transformers.GPT2LMHeadModel(config).eval()
        >>> ids = torch.tensor([[1, 2, 3, 4]])
        >>> model_divergence_loss(student, teacher, ids, ids, lambda t: t.divergence.mean()).loss.backward()
    """
    if callable(labels) and loss_fn is None:
        labels, loss_fn = None, labels
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of a TokenDivergence, got {type(loss_fn).__name__}.")
    found = _compare(model, ref_model, (input_ids, labels, attention_mask, pack), options, kind, beta, loss_fn, units)
    return ModelDivergenceLossOutput._make([*found.values, found.aux_loss])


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
        labels: They only mark the positions.
        k: From 1 to 128. The results have no gradient.
        model, input_ids, attention_mask, pack, options: As in `model_logprobs`.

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

    with without_gradients():
        logprobs, ids = run(of_arguments(model, input_ids, labels, attention_mask, pack, options), head).values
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
        ids: `[B, T − 1, K]`, laid out like the result and as `model_topk_logprobs` gives them, and −1 for padding. For
            a `PackedBatch` they are `[completions, longest, K]`.
        model, input_ids, attention_mask, pack, options: As in `model_logprobs`.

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
    ids, labels = ids.long().masked_fill(ids == ignore_index, -1), None
    if not is_packed:  # any of a position's ids serves as its label
        ids = nn.functional.pad(ids, (0, 0, 1, 0), value=-1)
        labels = nn.functional.pad(ids, (0, 1)).amax(2).masked_fill((ids == -1).all(2), ignore_index)
    found: Any = score(of_arguments(model, input_ids, labels, attention_mask, pack, options, ids=ids), stats=False)
    return HeadOutputs([found.gathered], found.aux_loss).as_logprobs()


def _compare(
    model: nn.Module,
    ref_model: nn.Module | None,
    batch: tuple[Any, Any, Any, Any],
    options: Mapping[str, Any],
    *how: Any,
) -> HeadOutputs:
    """The policy's arguments are checked before the reference runs."""
    check_divergence(*how[:2])
    request = own = of_arguments(model, *batch, options)
    if ref_model is not None:
        own = of_arguments(ref_model, *batch, {**options, "output_router_logits": None})
    return compare(request, [teacher_of(own, without_adapters=ref_model is None)], *how)
