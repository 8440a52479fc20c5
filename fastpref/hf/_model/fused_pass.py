"""One forward pass of a model, in which a function of the head's operands takes the place of the logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head_call import Operands, refusal, with_head_replaced
from fastpref.hf._model.overrides import Overrides, run_with_only
from fastpref.hf._model.transform import Transform, is_learned, measure, probe_values, transform_of

Compute = Callable[[Operands, Transform], list[Tensor]]


def fused_pass(handle: ModelHandle, inputs: dict[str, Any], compute: Compute) -> tuple[list[Tensor], Any]:
    """What `compute` gave, and the model's output. If the model's transform has changed, the pass runs once more."""
    inputs = {"use_cache": False} | inputs | {"return_dict": True}
    found = _attempt(handle, inputs, compute, transform_of(handle)) or _attempt(
        handle, inputs, compute, measure(handle)
    )
    if found is None:
        raise refusal(handle, "has its logits changed by a hook or a wrapper that does not act on every pass alike")
    return found


def _attempt(
    handle: ModelHandle, inputs: dict[str, Any], compute: Compute, transform: Transform
) -> tuple[list[Tensor], Any] | None:
    """None if the model did not treat its logits as `transform` says."""
    values: list[Tensor] = []
    given: list[Tensor] = []

    def head(operands: Operands) -> Tensor:
        hidden, weight, bias = operands
        if weight.shape[0] > (size := transform.vocab_size):
            operands = Operands(hidden, weight[:size], None if bias is None else bias[:size])
        # A user's loss function runs here, and may call the model itself.
        values.extend(run_with_only(Overrides(), partial(compute, operands, transform)))
        # The probe values stand in for the logits. Adding a zero that depends on the results gives DDP and FSDP the
        # outputs that they hang their backward hooks on, while the results themselves escape those wrappers' casts.
        # It depends on the first result alone: even a gradient of 0 for the entropy would cost a recomputation.
        given.append(probe_values(weight) + next((_zero(each) for each in values if each.requires_grad), 0))
        return given[0].clone()

    try:
        output = with_head_replaced(handle, lambda: handle.forward(**inputs), head)
    except (RuntimeError, IndexError):
        if given:  # a new hook may have needed logits of the real shape: if so, the trial refuses it by name
            measure(handle)
        raise
    if not transform.explains(given[0], output.logits):
        return None
    if is_learned(given[0].grad_fn, output.logits):
        raise refusal(handle, "is followed by a learned scale or bias, which would get no gradient")
    zero = _zero(output.logits).to(values[0].device)
    return [each + zero if each.requires_grad else each for each in values], output


def _zero(tensor: Tensor) -> Tensor:
    """A 0 that depends on `tensor`, even if that holds infinities."""
    return tensor[None][:0].sum()
