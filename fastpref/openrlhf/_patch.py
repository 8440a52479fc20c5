"""OpenRLHF's trainers get all their log-probs from `Actor.forward`. We answer those calls without the logits."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from fastpref._api.options import Options
from fastpref._engine.backends import BackendName
from fastpref._trainers.seams import check_seam
from fastpref._trainers.stand_ins import Scorer
from fastpref.hf._adapter import Pack
from fastpref.openrlhf._logs import RELEASE, SAVING, join_logs
from fastpref.openrlhf._score import score

Actor = TypeVar("Actor")
_PARAMETERS = (
    "self, sequences, action_mask, attention_mask, return_output, allgather_logits, return_logprobs, ring_attn_group, "
    "packed_seq_lens, return_entropy, mm_inputs"
)


@dataclass
class ActorOutput(ModelOutput):
    """What the trainers read from a model's output. As there, a field that is None is not `in` it."""

    entropy: Tensor | None = None
    aux_loss: Tensor | None = None

    @property
    def logits(self) -> NoReturn:
        raise AttributeError(
            "An actor patched by fastpref makes no logits when it is asked for log-probs. For logits, call it without "
            "action_mask and return_logprobs."
        )


def patch(actor: Actor, *, pack: Pack = False, workspace_mib: float = 640, backend: BackendName = "auto") -> Actor:
    """Give an OpenRLHF actor fused log-probs. Returns the actor.

    Its calls keep their arguments and shapes, and its temperature, entropy and auxiliary loss. Log-probs and entropy
    are 0 on padding and outside `action_mask`. A call that asks for no log-probs still runs OpenRLHF's own forward, and
    gets logits. Patching again replaces the options.

    Args:
        actor: an `openrlhf.models.Actor`, before or after `strategy.prepare`. Give the class itself to patch all the
            actors of this process.
        pack: run without padding, and with each shared prefix once. It takes the place of `packing_samples`. With
            "auto", a batch that cannot be packed, such as one with images, gets the fused head alone.
        workspace_mib: the most scratch memory for one call, as in `token_logprobs`.
        backend: as in `token_logprobs`.

    Example:
        >>> from openrlhf.models import Actor  # doctest: +SKIP
        >>> Actor = patch(Actor, pack=True)  # doctest: +SKIP
    """
    Options(workspace_mib=workspace_mib, backend=backend)
    _install(actor, {"workspace_mib": workspace_mib, "backend": backend}, pack, lambda call: True)
    return actor


def serve(kind: Any, pack: Pack) -> None:
    """`patch` for `fastpref run`, under which whatever cannot be served runs as stock. A user's own patch stays."""
    scorer = Scorer(SAVING, pack)

    def serves(call: dict[str, Any]) -> bool:
        if call["ring_attn_group"] is not None:
            scorer.decline("fastpref does not serve ring attention")
        return scorer.serves(call["self"].model)

    if kind.forward.__code__.co_filename != __file__:
        try:
            _install(kind, {}, pack, serves)
        except ValueError as refusal:
            if not SAVING.has_spoken:  # each new actor comes here
                SAVING.decline(refusal)


def _install(target: Any, options: dict[str, Any], pack: Pack, serves: Callable[[dict[str, Any]], bool]) -> None:
    how = {"pack": pack}
    previous = _forward_of(target if isinstance(target, type) else type(target))
    signature = inspect.signature(previous)

    @functools.wraps(previous)
    def forward(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        call.apply_defaults()
        asks = call.arguments["action_mask"] is not None or call.arguments["return_logprobs"]
        if not (asks and serves(call.arguments)):
            return previous(*arguments, **keywords)
        join_logs()
        SAVING.pack = pack
        with SAVING.counting():
            return _answer(call.arguments, options, how)

    target.forward = forward if isinstance(target, type) else MethodType(forward, target)


def _forward_of(kind: Any) -> Any:
    if not any(base.__module__ == "openrlhf.models.actor" for base in kind.__mro__):
        raise TypeError(f"fastpref.openrlhf.patch takes an openrlhf.models.Actor or that class, got {kind.__name__}.")
    if kind.forward.__module__ != "openrlhf.models.actor":
        raise ValueError(f"{kind.__name__} has a forward of its own, which the patch would skip. Patch Actor itself.")
    check_seam(kind, "forward", _PARAMETERS, RELEASE)
    return kind.forward


def _answer(call: dict[str, Any], options: dict[str, Any], how: dict[str, Any]) -> Any:
    if call["ring_attn_group"] is not None:
        raise ValueError("fastpref.openrlhf.patch does not support ring attention. Set ring_attn_size to 1.")
    if call["return_entropy"] and not call["return_output"]:
        raise ValueError("return_entropy needs return_output, as the entropy is a field of the output.")
    actor, sequences, actions, mask = (call[name] for name in ("self", "sequences", "action_mask", "attention_mask"))
    mask = torch.ones_like(sequences) if mask is None else mask
    inputs = options | {"temperature": actor.temperature, "input_ids": sequences, "attention_mask": mask}
    stats = bool(call["return_entropy"])
    found = score(actor, inputs, _labels(sequences, mask, actions), how | {"stats": stats}, media=call["mm_inputs"])
    logprobs = found.values[0] if actions is None else found.values[0][:, -actions.shape[1] :] * actions
    entropy = found.values[1] if stats else None
    if entropy is not None and entropy.requires_grad:  # it may be for the logs alone, which the first backward tells us
        entropy.register_hook(lambda grad: None if grad is None else how.update(entropy_grad=True))
    return (logprobs, ActorOutput(entropy, found.aux_loss)) if call["return_output"] else logprobs


def _labels(sequences: Tensor, mask: Tensor, actions: Tensor | None) -> Tensor:
    """The tokens to score: the actions, or else every one that follows another. `actions` covers the last columns."""
    rows, width = sequences.shape
    if mask.shape != sequences.shape:
        raise ValueError(f"attention_mask must be {[rows, width]}, like sequences, got {list(mask.shape)}.")
    wanted = torch.zeros_like(mask, dtype=torch.bool)
    wanted[:, 1:] = mask[:, 1:].bool() & mask[:, :-1].bool()
    if actions is not None:
        if actions.ndim != 2 or actions.shape[0] != rows or not 0 < actions.shape[1] < width:
            raise ValueError(f"action_mask must be [{rows}, 1 to {width - 1}], got {list(actions.shape)}.")
        wanted &= torch.nn.functional.pad(actions.bool(), (width - actions.shape[1], 0))
    return sequences.masked_fill(~wanted, -100)
