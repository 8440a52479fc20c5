"""PyTorch's attention kernels behind one signature. Each attends one block's queries to that block's keys.

Tensors are `[tokens, heads, head_dim]`, and a log-sum-exp is `[tokens, heads]`. `backward` is given the output and the
log-sum-exp of the whole softmax, which may also span other blocks and a sink. FlashAttention's backward pass needs
nothing else to give this block's exact share of the gradients.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

aten = torch.ops.aten


class Softmax(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None = None
    dropout: float = 0.0
    seed: int = 0  # of the dropout


class Kernel(Protocol):
    def forward(self, softmax: Softmax, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""

    def backward(
        self, softmax: Softmax, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        """The gradients of `q`, `k` and `v`."""


class VarlenFlash(NamedTuple):
    """Many segments in one call on an NVIDIA GPU. These are the two operators behind `varlen_attn`."""

    query_offsets: Tensor
    key_offsets: Tensor
    most_queries: int
    most_keys: int

    def forward(self, softmax: Softmax, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._flash_attention_forward(q, k, v, *self, 0.0, True, False, **self._options(softmax))
        return out, lse.T

    def backward(
        self, softmax: Softmax, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        no_dropout = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)  # the random state, which is not read
        tensors = grad, q, k, v, out, lse.T.contiguous()
        return tuple(aten._flash_attention_backward(*tensors, *self, 0.0, True, *no_dropout, **self._options(softmax)))

    def _options(self, softmax: Softmax) -> dict[str, float]:
        left = -1 if softmax.window is None else softmax.window - 1
        return {"scale": softmax.scale, "window_size_left": left, "window_size_right": 0}


class CpuFlash(NamedTuple):
    """The kernel behind `scaled_dot_product_attention` on a CPU, which also returns its log-sum-exp.

    It aligns causality to the upper left, so dummy queries go in front until there are as many as keys. The key heads
    are its batch, and a group's query heads read one key head through a stride of 0: nothing is repeated, and its
    backward pass can give every query head a thread.
    """

    causal: bool

    def forward(self, softmax: Softmax, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        mask, causal, dummies = self._masking(softmax, q, k)
        tensors = (_grouped(_behind(dummies, q), k), *_broadcast(q, k, v))
        found = aten._scaled_dot_product_flash_attention_for_cpu(
            *tensors, 0.0, causal, attn_mask=mask, scale=softmax.scale
        )
        out, lse = (_ungrouped(x[:, :, dummies:]) for x in found)
        return out, lse

    def backward(
        self, softmax: Softmax, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        mask, causal, dummies = self._masking(softmax, q, k)
        grad, queries, out, lse = (_grouped(_behind(dummies, x), k) for x in (grad, q, out, lse))
        grad_q, *others = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, queries, *_broadcast(q, k, v), out, lse, 0.0, causal, attn_mask=mask, scale=softmax.scale
        )
        return _ungrouped(grad_q[:, :, dummies:]), *(x.sum(1, dtype=lse.dtype).transpose(0, 1) for x in others)

    def _masking(self, softmax: Softmax, q: Tensor, k: Tensor) -> tuple[Tensor | None, bool, int]:
        if softmax.window is None:
            return None, self.causal, len(k) - len(q) if self.causal else 0
        return q.new_zeros((len(q), len(k))).masked_fill_(~_seen(softmax, q, k), -torch.inf), False, 0


class Sdpa:
    """Any device. It has no log-sum-exp, so it takes no sink, and its backward pass runs the forward one again."""

    def forward(self, softmax: Softmax, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        # Only the flash kernels take grouped heads, and they take no mask.
        heads = [x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1)[None] for x in (q, k, v)]
        mask = None if len(q) == len(k) and softmax.window is None else _seen(softmax, q, k)
        out = scaled_dot_product_attention(heads[0], heads[1], heads[2], mask, 0.0, mask is None, scale=softmax.scale)
        return out[0].transpose(0, 1), q.new_zeros(())

    def backward(
        self, softmax: Softmax, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        with torch.enable_grad():
            return torch.autograd.grad(self.forward(softmax, *inputs)[0], inputs, grad)


class FullScores:
    """Plain tensor maths on a block's scores, for what no kernel offers: a softcap, or dropout."""

    def forward(self, softmax: Softmax, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._scores(softmax, q, k)
        lse = scores.logsumexp(-1, keepdim=True)
        return self._mix(softmax, (scores - lse).exp(), v), _ungrouped(lse[..., 0])

    def backward(
        self, softmax: Softmax, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        grad_lse = -(grad.to(lse.dtype) * out).sum(-1)
        with torch.enable_grad():
            weights = (self._scores(softmax, q, k) - _grouped(lse, k)[..., None]).exp()
            # The weights' sum has the gradient of the log-sum-exp, which is a constant above.
            outputs = self._mix(softmax, weights, v), _ungrouped(weights.sum(-1))
            return torch.autograd.grad(outputs, (q, k, v), (grad, grad_lse))

    def _scores(self, softmax: Softmax, q: Tensor, k: Tensor) -> Tensor:
        products = _grouped(q, k) @ k.permute(1, 2, 0)[:, None]
        scores = products.to(torch.promote_types(q.dtype, torch.float32)) * softmax.scale
        if softmax.softcap is not None:
            scores = softmax.softcap * torch.tanh(scores / softmax.softcap)
        return scores.masked_fill(~_seen(softmax, q, k), -torch.inf)

    def _mix(self, softmax: Softmax, weights: Tensor, v: Tensor) -> Tensor:
        if softmax.dropout:
            generator = torch.Generator(v.device).manual_seed(softmax.seed)
            kept = torch.empty_like(weights).bernoulli_(1 - softmax.dropout, generator=generator)
            weights = weights * kept / (1 - softmax.dropout or 1)
        return _ungrouped(weights.to(v.dtype) @ v.transpose(0, 1)[:, None])


def _seen(softmax: Softmax, q: Tensor, k: Tensor) -> Tensor:
    earlier = len(k) - len(q)
    seen = q.new_ones((len(q), len(k)), dtype=torch.bool).tril_(earlier)
    return seen if softmax.window is None else seen.triu_(earlier - softmax.window + 1)


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    """From `[tokens, heads, ...]` to `[key heads, group, tokens, ...]`."""
    return x.unflatten(1, (k.shape[1], -1)).movedim(0, 2)


def _ungrouped(x: Tensor) -> Tensor:
    return x.movedim(2, 0).flatten(1, 2)


def _broadcast(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [_grouped(x, k).expand(-1, q.shape[1] // k.shape[1], -1, -1) for x in (k, v)]


def _behind(dummies: int, x: Tensor) -> Tensor:
    return pad(x, (0, 0) * (x.ndim - 1) + (dummies, 0)) if dummies else x
