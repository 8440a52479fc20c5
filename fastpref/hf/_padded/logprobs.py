"""Next-token log-probs of a batch in Transformers' own layout."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor, nn

from fastpref.hf._model.fused import HeadOutputs, ModelStats, score, split_options
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._padded.options import ModelOptions, check_keywords
from fastpref.hf._padded.passes import Passes, passes_for


def model_logprobs(
    model: nn.Module,
    input_ids: Tensor,
    labels: Tensor,
    attention_mask: Tensor | None = None,
    *,
    pack: bool = False,
    support: Tensor | None = None,
    **options: Unpack[ModelOptions],
) -> Tensor:
    """The log-prob of `labels[:, t + 1]` at each position t: `[B, T − 1]` in float32, and 0 where it is ignored.

    The model runs its own forward, with the fused kernel in place of its head. Its logit scale, softcap and vocabulary
    padding are measured, and confirmed in every call. A head that does anything else is refused.

    Args:
        model: A causal language model. It may be wrapped by PEFT, DDP, FSDP2, DeepSpeed or `torch.compile`.
        input_ids: `[B, T]` token ids.
        labels: `[B, T]`, aligned with `input_ids`, and -100 on prompts and padding. They are shifted here.
        attention_mask: `[B, T]`, and 0 on padding.
        pack: Feed the model no padding, and each common prefix once. Every row then gets the values that it would get
            alone, so its very first token has none. The model's inputs must be tokens only.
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
    check_keywords(handle := ModelHandle.of(model), options)
    keywords = {**options, "input_ids": input_ids, "attention_mask": attention_mask}
    return score_padded(handle, keywords, labels, stats=False, pack=pack, support=support).as_logprobs()


def model_stats(
    model: nn.Module,
    input_ids: Tensor,
    labels: Tensor,
    attention_mask: Tensor | None = None,
    *,
    pack: bool = False,
    support: Tensor | None = None,
    entropy_grad: bool = False,
    **options: Unpack[ModelOptions],
) -> ModelStats:
    """`model_logprobs`, with the statistics of `token_stats` in the same shape, and any auxiliary loss.

    Args:
        model: As in `model_logprobs`.
        input_ids: `[B, T]` token ids.
        labels: `[B, T]`, aligned with `input_ids`, and -100 on prompts and padding. They are shifted here.
        attention_mask: `[B, T]`, and 0 on padding.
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
    check_keywords(handle := ModelHandle.of(model), options)
    keywords = {**options, "input_ids": input_ids, "attention_mask": attention_mask}
    scored = score_padded(handle, keywords, labels, stats=True, pack=pack, support=support, entropy_grad=entropy_grad)
    return scored.as_stats()


def score_padded(
    handle: ModelHandle,
    keywords: Mapping[str, Any],
    labels: Tensor,
    *,
    stats: bool,
    pack: bool = False,
    share: bool = True,
    ids: Tensor | None = None,
    support: Tensor | None = None,
    entropy_grad: bool = False,
) -> HeadOutputs:
    """`model_stats` for trainer adapters. `keywords` hold the model's inputs and the head's options.

    `ids`, which are laid out like `support`, get their log-probs in the same pass. Without `share`, a packed pass only
    drops the padding.
    """
    options, inputs = split_options(keywords)
    ignore_index = options.get("ignore_index", -100)
    passes = passes_for(handle, inputs, labels, ignore_index, pack=pack, share=share, ids=ids, support=support)
    return score_passes(passes, options, stats=stats, entropy_grad=entropy_grad)


def score_passes(passes: Passes, options: dict[str, Any], *, stats: bool, entropy_grad: bool) -> HeadOutputs:
    found = [score(*each, options, stats=stats, entropy_grad=entropy_grad) for each in passes.each]
    values = [passes.spread(*field) for field in zip(*(each.values for each in found), strict=True)]
    gathered = [each.gathered for each in found if each.gathered is not None]
    aux_loss = found[0].aux_loss  # a batch that has one takes a single pass
    return HeadOutputs(values, aux_loss, passes.spread(*gathered) if gathered else None)
