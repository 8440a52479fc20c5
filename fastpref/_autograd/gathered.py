"""The operator for the logits at K ids a token, which makes no pass over the vocabulary."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from fastpref._autograd.inputs import Settings
from fastpref._autograd.shared import WAITS, as_operator_outputs, blank_gradients, refuse_second_derivative
from fastpref._engine import sparse
from fastpref._engine.context import running_on
from fastpref._engine.grads import Grads
from fastpref._engine.head import Head
from fastpref._engine.matmuls import wide


def logits_at(head: Head, hidden: Tensor, ids: Tensor, call: Settings) -> Tensor:
    """`[N, K]`, and 0 for an id that is not in this part of the head."""
    if ids.numel() == 0:
        return hidden.new_empty(ids.shape, dtype=wide(hidden.dtype))
    with running_on(hidden.device):
        backend = call.load_backend(head.weight, ids.shape[0])
        return backend.gather_logits(head, hidden.contiguous(), ids).mul_(head.out_scale)


def gradients(
    head: Head, hidden: Tensor, ids: Tensor, logits: Tensor, grad: Tensor, grads: Grads, call: Settings
) -> Grads:
    """Fill `grads`, from the gradient of `logits`."""
    if ids.numel():
        with running_on(hidden.device):
            backend, raw = call.load_backend(head.weight, ids.shape[0]), logits / head.out_scale
            sparse.multiply_out(backend, head, hidden, ids, raw, grad * head.grad_scale, grads, add=False)
    return grads


@torch.library.custom_op("fastpref::logits", mutates_args=(), tags=WAITS)
def logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    temperature: Tensor | None,
    settings: Sequence[Number],
) -> Tensor:
    call = Settings.unpack(temperature, settings)
    return logits_at(call.head(weight, bias), hidden, ids, call)


@torch.library.custom_op("fastpref::logits_backward", mutates_args=(), tags=WAITS)
def logits_backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: list[bool],
    ids: Tensor,
    logits: Tensor,
    grad: Tensor,
    temperature: Tensor | None,
    settings: Sequence[Number],
) -> tuple[Tensor, Tensor, Tensor]:
    call = Settings.unpack(temperature, settings)
    grads = Grads.allocate(head := call.head(weight, bias), hidden, ids.shape[0], wanted)
    return as_operator_outputs(gradients(head, hidden, ids, logits, grad, grads, call), hidden)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.settings = inputs
    ctx.save_for_backward(*tensors, output)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (hidden, weight, bias, ids, temperature, output), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
    grads = logits_backward(hidden, weight, bias, wanted, ids, output, grad, temperature, ctx.settings)
    return *(grad if want else None for grad, want in zip(grads, wanted, strict=True)), None, None, None


logits.register_fake(lambda hidden, weight, bias, ids, *others: hidden.new_empty(ids.shape, dtype=wide(hidden.dtype)))
logits.register_autograd(_differentiate, setup_context=_save)
logits_backward.register_fake(blank_gradients)
logits_backward.register_autograd(refuse_second_derivative)
