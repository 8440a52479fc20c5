"""What a model does to its head's output, found by trying it: the head returns known values, and we fit the logits."""

from contextlib import ExitStack
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head_call import Operands, head_of, refusal, with_head_replaced

_TINY, _HUGE = 2.0**-14, 2.0**15  # exact in every dtype that a wrapper may cast them to
_BANNED = -1e4  # a logit this low has probability 0 in float32


class Transform(NamedTuple):
    vocabulary: int  # the head's rows beyond these are padding
    logit_scale: float
    softcap: float | None


_KNOWN: WeakKeyDictionary[nn.Module, tuple[int, Transform]] = WeakKeyDictionary()


def transform_of(handle: ModelHandle) -> Transform:
    """Measured once a model, and again if its head is resized."""
    rows = getattr(head_of(handle), "out_features", 0)
    if _KNOWN.get(handle.core, (None,))[0] != rows:
        _KNOWN[handle.core] = rows, _fit(handle, *_respond(handle))
    return _KNOWN[handle.core][1]


def _respond(handle: ModelHandle) -> tuple[Tensor, Tensor]:
    """What the head returned at four positions (0, a tiny value, a huge one, a signed ramp), and the logits there."""
    given, outputs = [], []

    def ramp(operands: Operands) -> Tensor:
        hidden, rows = operands.hidden, operands.weight.shape[0]
        values = hidden.new_zeros((*hidden.shape[:-1], rows), dtype=torch.float32)
        if values.ndim != 3 or values.shape[1] < 4:
            raise refusal(handle, f"is given states of shape {list(hidden.shape)} for 4 tokens")
        values[:, -3], values[:, -2] = _TINY, _HUGE
        values[:, -1] = torch.linspace(-200, 200, rows, device=hidden.device).round()
        given.append(values[0, -4:].clone())
        return values

    def record(module: nn.Module, arguments: Any, output: Any) -> None:
        outputs.append(output)

    ids = torch.zeros((1, 4), dtype=torch.long, device=handle.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False, "return_dict": True}
    with handle.evaluating(), ExitStack() as hooks:
        # FSDP2 may round the outputs of the head and of the model. These hooks come after the one and before the other.
        hooks.enter_context(head_of(handle).register_forward_hook(lambda module, arguments, output: output.float()))
        for module in (handle.core, handle.probe):
            if isinstance(module, nn.Module):
                hooks.enter_context(module.register_forward_hook(record, prepend=True))
        outputs.append(with_head_replaced(handle, lambda: handle.probe(**inputs), ramp))
    exact, final = (output.logits[0, -4:].cpu().double() for output in (outputs[0], outputs[-1]))
    if exact.shape != final.shape or not torch.allclose(exact.clamp(min=_BANNED), final.clamp(min=_BANNED), 1e-2, 1e-6):
        raise refusal(handle, "has its logits changed by a hook or a wrapper")
    return given[0].cpu().double(), exact


def _fit(handle: ModelHandle, given: Tensor, logits: Tensor) -> Transform:
    vocabulary = int((logits[2] > _BANNED).sum())
    if not 0 < vocabulary <= given.shape[1] or (logits[:, vocabulary:] > _BANNED).any():
        raise refusal(handle, "has some of its logits masked or moved")
    given, logits = given[:, :vocabulary], logits[:, :vocabulary]
    scale, top = float(logits[1, 0]) / _TINY, float(logits[2, 0])
    softcap = top if 0 < top < 0.99 * scale * _HUGE else None
    if softcap is not None and abs(scale - 1) < 1e-6:
        scale = 1.0
    fitted = given * scale if softcap is None else softcap * torch.tanh(given * scale / softcap)
    if not (scale > 0 and torch.allclose(logits, fitted, rtol=1e-5, atol=0)):
        raise refusal(handle, "is followed by something other than a scale, a softcap and trimmed padding")
    return Transform(vocabulary, scale, softcap)
