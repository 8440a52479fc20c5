"""The entrance: a call's tensors are checked, cast and flattened here, once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpref._api.options import Options
from fastpref._autograd import vocab_parallel
from fastpref._engine.matmuls import wide
from fastpref._engine.rows import download, scored_positions

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32)
_MOST_ROWS = 2**27  # the kernels index per-token and per-column values with 32 bits


class Inputs(NamedTuple):
    hidden: Tensor  # [N, H]
    weight: Tensor  # [V, H], in the dtype of hidden; this rank's rows if there is a shard
    bias: Tensor | None  # [V], contiguous, float32 or wider
    labels: Tensor  # [N], int64
    shape: torch.Size  # the labels' own
    options: Options
    shard: vocab_parallel.Shard | None
    positions: Tensor | None = None  # of the scored rows, on the host. See `locate`.

    @property
    def vocabulary(self) -> int:
        return self.weight.shape[0] if self.shard is None else self.shard.vocabulary

    @property
    def mask(self) -> Tensor:
        return (self.labels != self.options.ignore_index).view(self.shape)

    @property
    def trains_head(self) -> bool:
        wanted = self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad)
        return wanted and torch.is_grad_enabled()


def prepare(hidden: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor | None = None, **options: Any) -> Inputs:
    settings = Options(**options)
    _check_tensors(hidden, weight, labels, bias)
    hidden, weight, labels, bias, shard = vocab_parallel.localize(hidden, weight, labels, bias)
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if dtype != torch.float64 and torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
    if bias is not None:
        bias = bias.to(wide(dtype)).contiguous()
    flat = hidden.reshape(labels.numel(), hidden.shape[-1])
    return Inputs(flat.to(dtype), weight.to(dtype), bias, labels.reshape(-1).long(), labels.shape, settings, shard)


def locate(inputs: Inputs, *others: Tensor) -> tuple[Inputs, list[Tensor]]:
    """A call's one wait for the device: find and check the scored rows, and bring `others` to the host with them.

    A compiled graph cannot hold the answer, so there the operator finds the rows itself and nothing is returned.
    """
    if torch.compiler.is_compiling():
        return inputs, []
    if inputs.shard is None:
        *copies, labels = download(*others, inputs.labels)
    else:
        prints = vocab_parallel.fingerprints(inputs.shard, inputs.hidden, inputs.labels, inputs.mask.view(-1))
        *copies, labels, prints = download(*others, inputs.labels, prints)
        vocab_parallel.check_same_batch(prints)
    positions = scored_positions(labels, inputs.options.ignore_index, inputs.vocabulary)
    return inputs._replace(positions=torch.from_numpy(positions)), copies


def check_labels(labels: Tensor) -> None:
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a tensor, got {type(labels).__name__}.")
    if labels.dtype not in _INTEGERS:
        raise TypeError(f"labels must be integer token ids, got {labels.dtype}. Convert them with .long().")


def _check_tensors(hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None) -> None:
    check_labels(labels)
    tensors = {"hidden": hidden, "weight": weight, "labels": labels} | ({} if bias is None else {"bias": bias})
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            mend = " Pass the layer's .weight." if isinstance(tensor, torch.nn.Module) else ""
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}.{mend}")
        if name != "labels" and tensor.dtype not in _FLOATS:
            raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, got {tensor.dtype}. Cast it first.")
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
