"""What a model does to its head's output. The head returns known values, and we fit the logits that come out.

A trial finds the transform. Every real pass then sends the same values through the model, so a transform that is no
longer true is noticed before its results are used.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head import HeadInput, refusal, with_head_replaced

_TINY, _HUGE = 2.0**-14, 2.0**15  # exact in every dtype that a wrapper may cast them to
_BANNED = -1e4  # a logit this low has probability 0 in float32


class Transform(NamedTuple):
    vocab_size: int  # the head's rows beyond these are padding
    logit_scale: float
    softcap: float | None

    def explains(self, given: Tensor, logits: Tensor) -> Tensor:
        """Whether a model whose head returned `given` would return `logits`. The host does not wait for it."""
        if logits.shape[:-1] != given.shape[:-1] or not self.vocab_size <= min(logits.shape[-1], given.shape[-1]):
            return logits.new_zeros((), dtype=torch.bool)
        given, logits = given.detach().to(logits.device), logits.detach().float()
        fitted = given[..., : self.vocab_size] * self.logit_scale
        if self.softcap is not None:
            fitted = self.softcap * torch.tanh(fitted / self.softcap)
        real, padding = logits[..., : self.vocab_size], logits[..., self.vocab_size :]
        # If even the last row fits 16 bits, a wrapper has rounded the logits, as FSDP's `output_dtype` does.
        rounded = (real == real.bfloat16()).all() | (real == real.half()).all()
        loose = rounded | (torch.arange(real.shape[1], device=real.device) == real.shape[1] - 1)[:, None]
        tolerance = torch.where(loose, 2e-2 * fitted.abs() + 1e-7, 1e-5 * fitted.abs())
        return ((real - fitted).abs() <= tolerance).all() & (padding <= _BANNED).all()


def measure(handle: ModelHandle) -> Transform:
    """Find the transform from a pass over five tokens, or refuse the model."""
    given = []

    def head(operands: HeadInput) -> Tensor:
        given.append(probe_values(operands.weight))
        return given[0].clone().as_subclass(_Unrounded)

    ids = torch.full((1, 5), handle.embeddings.num_embeddings // 3, device=handle.device)  # no special token
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False, "return_dict": True}
    output = handle.trial(lambda: with_head_replaced(handle, lambda: handle.probe(**inputs), head))
    return _fit(handle, given[0], output.logits.as_subclass(Tensor))


def probe_values(weight: Tensor) -> Tensor:
    """`[1, 5, V]` logits for a head to return: 0, a tiny value, a huge one, a signed ramp, and one that rounds."""
    values = weight.new_zeros((1, 5, weight.shape[0]), dtype=torch.float32)
    for row, value in (1, _TINY), (2, _HUGE), (4, 0.123456):
        values[:, row].fill_(value)
    values[:, 3] = torch.linspace(-200, 200, weight.shape[0], dtype=torch.float32, device=weight.device).round()
    return values


def is_learned(head_node: Any, logits: Tensor) -> bool:
    """Whether something that wants a gradient enters the logits after the head, whose output came from `head_node`."""
    if head_node is None:
        return logits.requires_grad
    foreign: list[Any] = []
    return logits.grad_fn is not None and _leads_to(head_node, logits.grad_fn, {}, foreign) and bool(foreign)


def _leads_to(head_node: Any, node: Any, seen: dict[Any, bool], foreign: list[Any]) -> bool:
    """Adds to `foreign` the other inputs of each node on the way."""
    if node is not head_node and node not in seen:
        later = node._sequence_nr() > head_node._sequence_nr()
        earlier = [each for each, _ in node.next_functions if each is not None] if later else []
        others = [each for each in earlier if not _leads_to(head_node, each, seen, foreign)]
        seen[node] = len(others) < len(earlier)
        if seen[node]:  # DDP and the compiler pass the logits and an auxiliary loss through one function
            foreign.extend(x for x in others if not isinstance(node, BackwardCFunction) or hasattr(x, "variable"))
    return node is head_node or seen[node]


class _Unrounded(Tensor):
    """Keeps its precision when FSDP casts the output of the head or of the model."""

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        moved = super().to(*args, **kwargs)
        return super().to(moved.device) if moved.element_size() == 2 else moved


def _fit(handle: ModelHandle, given: Tensor, logits: Tensor) -> Transform:
    if logits.shape[:-1] != given.shape[:-1]:
        raise refusal(handle, "has its logits reshaped or cut")
    tiny, huge = logits[0, 1:3].double().cpu()
    vocab_size = int((huge > _BANNED).sum())
    if not 0 < vocab_size <= given.shape[-1] or (logits[..., vocab_size:] > _BANNED).any():
        raise refusal(handle, "has some of its logits masked or moved")
    scale, top = float(tiny[0]) / _TINY, float(huge[0])
    softcap = top if 0 < top < 0.99 * scale * _HUGE else None
    transform = Transform(vocab_size, 1.0 if softcap is not None and abs(scale - 1) < 1e-6 else scale, softcap)
    if not (scale > 0 and transform.explains(given, logits)):
        raise refusal(handle, "is followed by something other than a scale, a softcap and trimmed padding")
    return transform
