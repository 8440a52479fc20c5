"""The entrance: a call's tensors are checked, cast and flattened here, once."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastpref._api import shards
from fastpref._api.options import Options
from fastpref._autograd.inputs import Comparison, Inputs, Reference
from fastpref._common.checks import check_choice, check_number
from fastpref._common.types import DivergenceKind, ReferenceHead
from fastpref._engine.divergence_state import KINDS
from fastpref._engine.matmuls import wide

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32)
_MOST_ROWS = 2**27  # the kernels index per-token and per-column values with 32 bits
_UNSUPPORTED = "cannot pass through fastpref's fused log-probs. Use backward() or autograd.grad, or fastpref.reference."


def prepare(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    support: Tensor | None = None,
    **head_options: Any,
) -> Inputs:
    options = Options(**head_options)
    _check_tensors(hidden, weight, labels, bias)
    (hidden, weight, bias, shard), labels = (
        shards.localize(hidden, weight, bias, options),
        shards.whole("labels", labels),
    )
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if dtype != torch.float64 and not hidden.is_meta and torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
    if bias is not None:
        bias = bias.to(wide(dtype)).contiguous()
    flat = hidden.reshape(labels.numel(), hidden.shape[-1]).to(dtype)
    inputs = Inputs(flat, weight.to(dtype), bias, labels.reshape(-1).long(), labels.shape, options.settings, shard)
    return inputs if support is None else inputs._replace(support=flat_ids("support", support, inputs))


def prepare_both(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ref: ReferenceHead,
    *,
    kind: DivergenceKind = "reverse_kl",
    beta: float = 0.5,
    **options: Any,
) -> Inputs:
    """`prepare` for two heads."""
    check_divergence(kind, beta)
    if not isinstance(ref, ReferenceHead):
        raise TypeError(f"ref must be a fastpref.ReferenceHead(hidden, weight), got {type(ref).__name__}.")
    inputs = prepare(hidden, weight, labels, support=None, **options)
    own: dict[str, Any] = {"bias": ref.bias, "logit_scale": ref.logit_scale, "softcap": ref.softcap}
    try:
        with torch.no_grad():
            other = prepare(ref.hidden, ref.weight, labels, **options | own)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In the reference head: {error}") from None
    return beside(inputs, other, kind, beta)


def beside(inputs: Inputs, other: Inputs, kind: DivergenceKind, beta: float) -> Inputs:
    """With `other` as the reference. The backends take both heads in one dtype, so the narrower is promoted."""
    if other.vocab_size != inputs.vocab_size:
        raise ValueError(
            f"The policy has V={inputs.vocab_size} and the reference V={other.vocab_size}, but a divergence needs one "
            "vocabulary. If the larger head is only padded, pass its first rows."
        )
    if other.weight.shape[0] != inputs.weight.shape[0] or (other.shard is None) != (inputs.shard is None):
        raise ValueError("The two heads must be split over the ranks alike, or both be whole.")
    device, dtype = inputs.hidden.device, torch.promote_types(inputs.hidden.dtype, other.hidden.dtype)

    def cast(side: Inputs) -> tuple[Tensor, Tensor, Tensor | None]:
        bias = None if side.bias is None else side.bias.to(device, wide(dtype))
        return side.hidden.to(dtype), side.weight.to(device, dtype), bias

    (hidden, weight, bias), (ref_hidden, ref_weight, ref_bias) = cast(inputs), cast(other)
    comparison = Comparison(other.settings.logit_scale, other.settings.softcap, kind, float(beta))
    detached = ref_hidden.detach(), ref_weight.detach(), None if ref_bias is None else ref_bias.detach()
    return inputs._replace(hidden=hidden, weight=weight, bias=bias, ref=Reference(*detached, comparison))


def check_divergence(kind: object, beta: object) -> None:
    check_choice("kind", kind, KINDS)
    if kind == "jsd":
        ends = "JSD is 0 at either end: for its limits, use kind='forward_kl' near 0 and 'reverse_kl' near 1."
        check_number("beta", beta, above=0, below=1, mend=ends)
    else:
        check_number("beta", beta)


def flat_ids(name: str, ids: Tensor, inputs: Inputs) -> Tensor:
    """K ids for each label, as `[N, K]` in int64. Their values are checked where they are used."""
    check_labels(ids := shards.whole(name, ids), name)
    if ids.ndim == 0 or ids.shape[:-1] != inputs.shape:
        wanted = ", ".join([*map(str, inputs.shape), "K"])
        raise ValueError(f"{name} must have shape [{wanted}], with K ids for each position, got {list(ids.shape)}.")
    if ids.device != inputs.hidden.device:
        raise ValueError(f"{name} is on {ids.device} but hidden is on {inputs.hidden.device}. Move them to one device.")
    return ids.reshape(inputs.labels.shape[0], ids.shape[-1]).long()


def check_labels(labels: Tensor, name: str = "labels") -> None:
    if not isinstance(labels, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(labels).__name__}.")
    if labels.dtype not in INTEGERS:
        raise TypeError(f"{name} must be integer token ids, got {labels.dtype}. Convert them with .long().")


def _check_tensors(hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None) -> None:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(f"A torch.func transform, such as grad, jvp or vmap, {_UNSUPPORTED}")
    check_labels(labels)
    tensors = {"hidden": hidden, "weight": weight, "labels": labels} | ({} if bias is None else {"bias": bias})
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            mend = " Pass the layer's .weight." if isinstance(tensor, torch.nn.Module) else ""
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}.{mend}")
        if name != "labels" and tensor.dtype not in _FLOATS:
            raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, got {tensor.dtype}. Cast it first.")
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{name} has a tangent, and forward-mode AD {_UNSUPPORTED}")
        if tensor.device != hidden.device:
            raise ValueError(f"{name} is on {tensor.device} but hidden is on {hidden.device}. Move them to one device.")
    if weight.numel() == 0:
        raise ValueError(
            f"weight is empty, with shape {list(weight.shape)}. If it is partitioned (DeepSpeed ZeRO-3), gather it "
            "first, or use fastpref.hf.model_logprobs, which runs inside the head's own call."
        )
    if weight.ndim != 2 or hidden.ndim == 0 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"hidden must be [..., H] and weight [V, H], as in torch.nn.Linear, got {list(hidden.shape)} and "
            f"{list(weight.shape)}. Transpose a weight that is stored as [H, V]."
        )
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(
            f"labels must have shape {list(hidden.shape[:-1])} to match hidden {list(hidden.shape)}, got "
            f"{list(labels.shape)}. They are not shifted here: for next tokens, pass hidden[:, :-1] and labels[:, 1:]."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape [V] = [{weight.shape[0]}], got {list(bias.shape)}.")
    if labels.numel() > _MOST_ROWS or weight.shape[0] > _MOST_ROWS:
        raise ValueError(f"A call takes at most {_MOST_ROWS:,} tokens and as many classes. Split the batch.")
