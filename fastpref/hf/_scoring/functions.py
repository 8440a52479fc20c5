"""The public ways in: a padded batch in Transformers' own layout, lists of token ids, or a `PackedBatch`."""

from collections.abc import Callable, Sequence
from typing import Unpack

from torch import Tensor, nn

from fastpref.hf._scoring.batch import PackedBatch, Prompts, as_groups, as_pairs
from fastpref.hf._scoring.heads import ModelLossOutput, ModelOptions, ModelStats, call_of, loss, score
from fastpref.hf._scoring.request import Pack
from fastpref.hf._tree.tree import Tokens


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
    call = call_of(model, input_ids, labels, attention_mask, pack, support, options)
    return score(call, stats=False).as_logprobs()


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
        model: As in `model_logprobs`.
        input_ids: As in `model_logprobs`.
        labels: As in `model_logprobs`.
        attention_mask: As in `model_logprobs`.
        pack: As in `model_logprobs`.
        support: As in `model_logprobs`. The statistics stay those of the whole vocabulary.
        entropy_grad: A hint that the entropy will get a gradient, as in `token_stats`. It changes no result.
        options: As in `model_logprobs`. A mixture of experts gives its `aux_loss` under `output_router_logits=True`.

    Example:
        >>> import torch, transformers
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2))
        >>> ids = torch.tensor([[1, 2, 3, 4]])
        >>> model_stats(model, ids, ids).entropy.shape
        torch.Size([1, 3])
    """
    call = call_of(model, input_ids, labels, attention_mask, pack, support, options)
    return score(call, stats=True, entropy_grad=entropy_grad).as_stats()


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
        model: As in `model_logprobs`.
        input_ids: As in `model_logprobs`.
        labels: As in `model_logprobs`. After a `PackedBatch`, `loss_fn` may stand here.
        loss_fn: From the log-probs, which are 0 where ignored, to a scalar. It may be called several
            times, inside the model's forward.
        attention_mask: As in `model_logprobs`.
        pack: As in `model_logprobs`.
        units: Integers that broadcast to `[B, T]` or to the log-probs. Tokens whose gradients depend on each other
            share a number, such as both rows of a pair. By default each row is a unit. It changes only the speed.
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
    if isinstance(input_ids, PackedBatch) and callable(labels) and loss_fn is None:
        labels, loss_fn = None, labels
    call = call_of(model, input_ids, labels, attention_mask, pack, support, options)
    return loss(call, loss_fn, units, entropy=entropy)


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

    The backbone sees no padding, and each common prefix once. A model that cannot share prefixes runs in a few buckets
    of like length instead, with one warning.

    Args:
        model: A causal language model. It may be wrapped by PEFT, DDP or FSDP2.
        prompts: B lists of token ids, or one batch from `pack_pairs`, which the policy and the reference can both use.
        chosen: B lists of token ids, unless `prompts` is a batch.
        rejected: The same, for the rejected completions.
        pack: As in `group_logprobs`.
        support: As in `group_logprobs`. The chosen and the rejected completions alternate.
        options: As in `model_logprobs`.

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

    Args:
        model: As in `pair_logprobs`.
        prompts: Lists of token ids, or one batch from `pack_groups`, whose `mask` marks the result's tokens.
        completions: For each prompt, one or more lists of token ids, unless `prompts` is a batch.
        pack: With False, the rows are padded on the right and nothing is shared.
        support: `[completions, longest, K]`, laid out like the result: the ids that each token was drawn from.
        options: As in `model_logprobs`.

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
        model: As in `pair_logprobs`.
        prompts: As in `group_logprobs`.
        completions: As in `group_logprobs`.
        pack: As in `group_logprobs`.
        support: As in `group_logprobs`.
        entropy_grad: As in `model_stats`.
        options: As in `model_logprobs`. With `output_router_logits=True`, `aux_loss` is that of the padded batch.

    Example:
        >>> import transformers
        >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)
        >>> group_stats(transformers.GPT2LMHeadModel(config), [[1, 2]], [[[4, 5], [6], [7]]]).entropy.shape
        torch.Size([3, 2])
    """
    batch = as_groups(prompts, completions)
    return model_stats(model, batch, pack=pack, support=support, entropy_grad=entropy_grad, **options)
