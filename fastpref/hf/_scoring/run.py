"""The one loop: a request's passes through the model's own forward, with a function in place of its head."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpref._api.inputs import prepare
from fastpref._autograd.inputs import Inputs
from fastpref._engine import backends
from fastpref._engine.rows import scored_positions, upload
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head import HeadInput, is_learned, last_hidden, probe_values, refusal, with_head_replaced
from fastpref.hf._model.overrides import without_overrides
from fastpref.hf._scoring.plan import TALLY, Pass, plan
from fastpref.hf._scoring.request import Request
from fastpref.hf._tree import known
from fastpref.hf._tree.carry import Step


class Targets(NamedTuple):
    """The distinct pairs of a state and a label that one pass scores, and the slots that want each."""

    request: Request
    firsts: np.ndarray  # for each target, one of the request's states
    slots: np.ndarray
    owners: np.ndarray  # each slot's target
    is_whole: bool  # whether the call has no other pass

    def take(self, by_slot: Tensor, device: torch.device) -> Tensor:
        """`[targets, ...]`, from a tensor that begins with the result's shape."""
        flat, slots = by_slot.flatten(0, len(self.request.shape) - 1), self.request.slots[self.firsts]
        if flat.is_cpu and not flat.is_floating_point():
            return upload(flat.numpy()[slots], device)
        return flat.index_select(0, upload(slots, flat.device)).to(device)

    def spread(self, *values: Tensor) -> list[Tensor]:
        """The inverse of `take`, with 0 in the other slots."""
        shape, device = self.request.shape, self.request.device
        slots, owners = upload(np.stack([self.slots, self.owners]), device)
        in_order = np.array_equal(self.owners, np.arange(len(self.firsts)))
        found = [x.to(device) if in_order else x.to(device).index_select(0, owners) for x in values]
        return [x.new_zeros(math.prod(shape), *x.shape[1:]).index_copy(0, slots, x).unflatten(0, shape) for x in found]


Head = Callable[[Inputs, Targets], list[Tensor]]
"""From a pass's head and its states at the targets, to tensors with a row for each target, or scalars.

It runs inside the head's own call, where a sharded weight is whole. To see two models, run the second one first, with a
function that keeps its weight and returns its states, and `take` those here.
"""


class ModelStats(NamedTuple):
    """The fields of `TokenStats`, and the model's auxiliary loss."""

    logprobs: Tensor
    entropy: Tensor
    is_top1: Tensor
    mean_logit: Tensor
    log_sum_sq_probs: Tensor
    aux_loss: Tensor | None
    """A mixture of experts' balancing loss under `output_router_logits=True`, before its coefficient."""


class HeadOutputs(NamedTuple):
    values: list[Tensor]  # what the head function gave, in the request's shape
    aux_loss: Tensor | None
    gathered: Tensor | None = None  # the log-probs of `Request.ids`

    def map(self, function: Callable[[Tensor], Tensor]) -> "HeadOutputs":
        return self._replace(values=[function(values) for values in self.values])

    def as_stats(self) -> ModelStats:
        return ModelStats._make([*self.values, self.aux_loss])

    def as_logprobs(self) -> Tensor:
        if self.aux_loss is not None and self.aux_loss.requires_grad:
            raise ValueError(
                "The model computed a router's auxiliary loss, and log-probs alone would drop it. Use model_stats or "
                "group_stats and add their aux_loss to your loss, or pass output_router_logits=False."
            )
        return self.values[0]


def run(request: Request, head: Head | None = None) -> HeadOutputs:
    """Without `head`, the one value is a backbone's states. If the model has changed, all is done once more."""
    handle = request.handle
    _check_gradients_pass(handle)
    if request.rows is not None:
        request.rows.check_vocabulary(handle.embeddings.num_embeddings)
    obstacles: list[str] = []
    for _ in range(2):
        if head is not None:  # a bad label is found before any collective begins
            vocab_size = known.transform_of(handle, request.labels.max(initial=0)).vocab_size
            scored_positions(torch.from_numpy(request.labels), request.ignore_index, vocab_size)
        passes = plan(request)
        targets = [_targets(request, each, len(passes) == 1) for each in passes]
        try:
            done, checks = zip(*map(partial(_forward, head), passes, targets), strict=True)
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, TypeError, ValueError, LookupError, RuntimeError):
            if not request.pack or known.groups_of(handle) or not known.has_changed(handle):
                raise
            known.doubt(handle)
            Step.forget(handle)
            continue
        obstacles = [x for each in passes if each.layout.interface for x in each.layout.interface.obstacles]
        if known.confirm(
            handle, [x for x in checks if x is not None], packed=bool(request.pack), surprised=bool(obstacles)
        ):
            return _joined(handle, passes, targets, done)
        del passes, done
        Step.forget(handle)
    if obstacles:
        raise ValueError(
            f"{handle.name} cannot take this batch packed: {obstacles[0]}, unlike in a trial. Use pack=False."
        )
    raise refusal(handle, "has its logits changed by a hook or a wrapper that does not act on every pass alike")


def _targets(request: Request, own: Pass, is_whole: bool) -> Targets:
    firsts = owners = np.arange(len(own.wanted))
    may_differ = request.ids is not None or request.support is not None  # even with one state and one label
    if len(request.labels) and not may_differ and (np.diff(own.sources) <= 0).any():
        keys = own.sources * (request.labels.max() + 1) + request.labels[own.wanted]
        _, firsts, owners = np.unique(keys, return_index=True, return_inverse=True)
    return Targets(request, own.wanted[firsts], request.slots[own.wanted], owners, is_whole)


def _forward(head: Head | None, own: Pass, targets: Targets) -> tuple[HeadOutputs, Tensor | None]:
    """One pass, and any check that the model treated its logits as we believed."""
    (inputs, overrides, _, carry), request, handle = own.layout, targets.request, targets.request.handle

    def states(hidden: Tensor) -> Tensor:
        hidden = hidden[:, -own.shape[1] :] if handle.learns_prompt else hidden
        if hidden.shape[:-1] != own.shape:
            raise ValueError(
                f"{handle.name} gave states for {list(hidden.shape[:-1])} tokens of a pass over {list(own.shape)}. "
                "Leave out logits_to_keep, and give a label for each image token."
            )
        sources = own.sources[np.searchsorted(own.wanted, targets.firsts)]
        flat = hidden.flatten(0, 1) if carry is None else carry.extend("states", hidden[0])
        return flat.index_select(0, upload(sources, hidden.device))

    if head is None:
        return HeadOutputs([states(last_hidden(handle, handle.forward, inputs, overrides))], None), None
    transform = known.transform_of(handle)
    values: list[Tensor] = []
    probes: list[Tensor] = []

    def replacement(given: HeadInput) -> Tensor:
        (hidden, weight, bias), size = given, transform.vocab_size
        if len(weight) > size:
            weight, bias = weight[:size], None if bias is None else bias[:size]
        labels = upload(request.labels[targets.firsts], hidden.device)
        support = None if request.support is None else targets.take(request.support, hidden.device)
        scales = {"logit_scale": transform.logit_scale, "softcap": transform.softcap}
        prepared = prepare(states(hidden), weight, labels, bias=bias, support=support, **scales, **request.options)
        prepared = prepared._replace(positions=torch.arange(len(labels), device="cpu"), ids_checked=True)
        work = len(labels) * weight.numel()
        TALLY.backend = backends.choose(prepared.settings.backend, weight.device, prepared.weight.dtype, work)
        values.extend(without_overrides(partial(head, prepared, targets)))  # a user's loss may call the model itself
        # The probe values stand in for the logits. Adding a zero that depends on the results gives DDP and FSDP the
        # outputs that they hang their backward hooks on, while the results themselves escape those wrappers' casts.
        # It depends on the first result alone: even a gradient of 0 for the entropy would cost a recomputation.
        probes.append(probe_values(given.weight) + next((_zero(each) for each in values if each.requires_grad), 0))
        return probes[0].clone()

    try:
        output = with_head_replaced(
            handle, partial(handle.forward, **inputs | {"return_dict": True}), replacement, overrides
        )
    except (RuntimeError, IndexError):
        if probes:  # a new hook may have needed logits of the real shape: if so, the trial refuses it by name
            known.transform_of(handle, again=True)
        raise
    if is_learned(probes[0].grad_fn, output.logits):
        raise refusal(handle, "is followed by a learned scale or bias, which would get no gradient")
    zero = _zero(output.logits).to(values[0].device)
    results = HeadOutputs([x + zero if x.requires_grad else x for x in values], _aux_loss(handle, inputs, output))
    return results, transform.explains(probes[0], output.logits)


def _joined(
    handle: ModelHandle, passes: list[Pass], targets: list[Targets], done: Sequence[HeadOutputs]
) -> HeadOutputs:
    (request, *_), values = (whole := targets[0]), done[0].values
    if len(passes) > 1:
        _, firsts, slots, owners, _ = zip(*targets, strict=True)
        owners = tuple(own + before for own, before in zip(owners, np.cumsum([0, *map(len, firsts)]), strict=False))
        whole = Targets(request, np.concatenate(firsts), np.concatenate(slots), np.concatenate(owners), True)
        values = [torch.cat(field) for field in zip(*(each.values for each in done), strict=True)]
    if (carry := passes[0].layout.carry) is not None:
        carry.commit(known.noisy_states(handle))
    TALLY.fed += sum(math.prod(each.shape) for each in passes)
    TALLY.padded += math.prod(request.padded)
    TALLY.unshared = request.unpacked_for or (known.findings_for(handle).obstacle if request.pack else None)
    spread = iter(whole.spread(*(each for each in values if each.ndim)))
    return HeadOutputs([next(spread) if each.ndim else each for each in values], done[0].aux_loss)


def _zero(tensor: Tensor) -> Tensor:
    """A 0 that depends on `tensor`, even if that holds infinities."""
    return tensor[None][:0].sum()


def _aux_loss(handle: ModelHandle, inputs: dict[str, Any], output: Any) -> Tensor | None:
    """The model's own. Some return only their routers' logits, and then it is Mixtral's loss of those, as in TRL."""
    if isinstance(own := getattr(output, "aux_loss", None), Tensor):
        return own
    if not (router_logits := getattr(output, "router_logits", None)):
        return None
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    mask, top_k = inputs.get("attention_mask"), handle.core.config.get_text_config().num_experts_per_tok
    if mask is not None:  # PEFT's virtual tokens are routed too
        virtual = router_logits[0].shape[:-1].numel() // len(mask) - mask.shape[1]
        mask = torch.nn.functional.pad(mask, (virtual, 0), value=1)
    loss: Any = load_balancing_loss_func(tuple(router_logits), router_logits[0].shape[-1], top_k, mask)
    return torch.as_tensor(loss)


def _check_gradients_pass(handle: ModelHandle) -> None:
    if not (getattr(handle.core, "is_quantized", False) and torch.is_grad_enabled() and handle.device.type == "cpu"):
        return
    states = (getattr(weight, "quant_state", None) for weight in handle.core.parameters())
    if any(getattr(state, "packing_format_for_cpu", False) for state in states):
        raise ValueError(
            f"bitsandbytes repacked the 4-bit layers of {handle.name} when it ran in evaluation mode on this CPU, and "
            "they pass no gradient. Load the model again and keep it in training mode, or score under torch.no_grad()."
        )
