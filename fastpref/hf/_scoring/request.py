"""A call's batch, in one form whichever way it came in: the rows to feed, and the states that are wanted of them.

A *slot* is an index into the call's flattened result, and a *place* one into the rows' tokens.
"""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils import TransformersKwargs

from fastpref._api.checked import checked_ids
from fastpref._api.inputs import check_labels
from fastpref._api.options import Options, split_head_options
from fastpref._engine.backends import BackendName
from fastpref._engine.rows import download, upload
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.overrides import class_of
from fastpref.hf._scoring.batch import PackedBatch, Rows, rows_of
from fastpref.hf._tree.known import findings_for, transform_of
from fastpref.hf._tree.layouts import parameters_of
from fastpref.hf._tree.tree import ranges

Pack = bool | Literal["auto"]
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_BY_TOKEN = ("input_ids", "attention_mask", "position_ids", *_TOKEN_TYPES)


class ModelOptions(TypedDict, total=False):
    """The head's options, and the usual inputs of models. Any other input that a model names is accepted too."""

    temperature: float
    ignore_index: int
    workspace_mib: float
    backend: BackendName
    position_ids: Tensor | None
    token_type_ids: Tensor | None
    mm_token_type_ids: Tensor | None
    pixel_values: Tensor | None
    pixel_values_videos: Tensor | None
    pixel_attention_mask: Tensor | None
    image_sizes: Tensor | None
    image_grid_thw: Tensor | None
    video_grid_thw: Tensor | None
    output_router_logits: bool | None
    use_cache: bool | None


# Models, PEFT and the attention functions take these through `**kwargs`, where no signature shows them.
_UNDECLARED = "adapter_names", "alora_offsets", "cache_position", "past_key_values", "return_dict", "seq_idx"
_USUAL = frozenset({*ModelOptions.__annotations__, *TransformersKwargs.__annotations__, *_UNDECLARED})
_MEASURED = {"bias", "logit_scale", "softcap"}


class Request(NamedTuple):
    handle: ModelHandle
    rows: Rows | None  # None if the batch runs as it was given; places then index its flattened `[B, T]`
    places: np.ndarray  # of the states that are wanted
    slots: np.ndarray  # where each one's value goes
    labels: np.ndarray  # and the token that it is to score
    shape: tuple[int, ...]  # of the result
    device: torch.device
    options: dict[str, Any]  # the head's
    keywords: dict[str, Any]  # the model's; beside rows, a tensor stands for token types that are all 0
    padded: tuple[int, int]  # the `[B, T]` that a plain pass would feed
    pack: Pack
    share: bool = True  # without it, packing only removes padding
    unpacked_for: str | None = None  # why "auto" did not pack
    ids: Tensor | None = None  # `[*shape, K]` further ids to score
    support: Tensor | None = None  # `[*shape, K]` ids to normalise over

    @property
    def ignore_index(self) -> int:
        return int(self.options.get("ignore_index", -100))


def of_arguments(
    model: nn.Module,
    batch: Tensor | PackedBatch,
    labels: Any,
    attention_mask: Tensor | None,
    pack: Pack | None,
    keywords: Mapping[str, Any],
    **by_token: Any,
) -> Request:
    """Those of a public function. `by_token` holds any `ids` and `support`."""
    handle = ModelHandle.of(model)
    # A model would swallow a misspelt option in its `**kwargs`.
    if unusual := keywords.keys() - _USUAL - _MEASURED:
        names = _USUAL.union(["pack"], *(parameters_of(class_of(module)) for module in handle.modules()))
        for name in sorted(unusual - names):
            hint = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, sorted(names), 1))
            raise TypeError(f"{name} is neither an option of fastpref nor an input of {handle.name}.{hint}")
    if not isinstance(batch, PackedBatch):
        inputs = {**keywords, "input_ids": batch, "attention_mask": attention_mask}
        return of_labels(handle, inputs, labels, pack=False if pack is None else pack, **by_token)
    if labels is not None or attention_mask is not None:
        raise TypeError(
            "A PackedBatch scores its completions, and has no padding. Leave out labels and attention_mask."
        )
    return _of_completions(handle, batch, keywords, True if pack is None else pack, by_token)


def _of_completions(
    handle: ModelHandle, batch: PackedBatch, keywords: Mapping[str, Any], pack: Pack, by_token: dict[str, Any]
) -> Request:
    """For their log-probs, laid out like the batch's mask."""
    if given := [name for name, x in keywords.items() if isinstance(x, Tensor)]:
        raise ValueError(f"Lists of token ids have no place for {given[0]}. Give a padded batch to model_logprobs.")
    request, mask = of_last_tokens(handle, batch, keywords, pack), batch.mask.numpy()
    rows, counts = cast(Rows, request.rows), mask.sum(1)
    targets = ranges(rows.lengths.cumsum() - counts, counts)
    kept = rows.tokens[targets] != request.ignore_index
    request = request._replace(
        places=targets[kept] - 1, slots=np.flatnonzero(mask)[kept], labels=rows.tokens[targets[kept]], shape=mask.shape
    )
    by_token = _checked_ids(by_token, mask.shape, "laid out like the log-probs")
    return _with_ids(request, {name: x.cpu() for name, x in by_token.items()})


def of_last_tokens(handle: ModelHandle, batch: PackedBatch, keywords: Mapping[str, Any], pack: Pack) -> Request:
    """For the state at each row's last token."""
    batch.check_turn()
    parts, rows = _split(keywords, pack), rows_of(batch)
    _check_context(handle, rows.lengths, rows.unit, rows.numbers)
    ends, padded = rows.lengths.cumsum() - 1, (len(rows.lengths), int(rows.lengths.max(initial=0)))
    return Request(handle, rows, ends, np.arange(len(ends)), ends[:0], ends.shape, handle.device, *parts, padded, pack)


def of_labels(
    handle: ModelHandle,
    inputs: Mapping[str, Any],
    labels: Tensor,
    *,
    pack: Pack = False,
    share: bool = True,
    stock: bool = False,
    shifted: bool = False,
    **by_token: Any,
) -> Request:
    """For the log-probs of a padded batch. `labels`, and the `[B, T, K]` of any `ids` and `support`, are shifted here.

    Args:
        inputs: The model's, and the head's options.
        stock: Follow a trainer's own rules: an unpacked batch keeps its positions, and any length is allowed.
        shifted: They have been shifted already, and the result is `[B, T]`.
    """
    check_labels(labels)
    tokens = inputs.get("input_ids")
    if labels.ndim != 2 or labels.numel() == 0 or (tokens is not None and tokens.shape != labels.shape):
        raise ValueError(
            f"input_ids and labels must both be [B, T] and not empty, got {list(getattr(tokens, 'shape', ()))} and "
            f"{list(labels.shape)}. Do not shift the labels: that is done here."
        )
    by_token = _checked_ids(by_token, labels.shape, "aligned with input_ids. Do not shift it: that is done here")
    request, host = _of_padded(handle, inputs, by_token | {"labels": labels}, pack, stock)
    ahead = slice(0 if shifted else 1, None)
    following = host["labels"][:, ahead].numpy().astype(np.int64)
    places = request.places[:, : following.shape[1]]
    wanted = (following != request.ignore_index) & (places >= 0)
    if "position_ids" in host and not shifted:
        wanted &= ~_restarts(host["position_ids"]).numpy()
    request = request._replace(
        places=places[wanted], slots=np.flatnonzero(wanted), labels=following[wanted], shape=wanted.shape, share=share
    )
    return _with_ids(request, {name: host[name][:, ahead] for name in by_token})


def of_states(
    handle: ModelHandle, inputs: Mapping[str, Any], *, last: bool, pack: Pack, stock: bool = False
) -> Request:
    """For the states of a padded batch's real tokens, or of each row's last one."""
    request, host = _of_padded(handle, inputs, {"input_ids": inputs["input_ids"]}, pack, stock)
    real = host["attention_mask"].numpy() != 0 if "attention_mask" in host else np.ones(request.padded, bool)
    if not last:
        return request._replace(places=request.places[real], slots=np.flatnonzero(real))
    if not real.any(1).all():
        raise ValueError(f"The attention_mask of row {real.any(1).argmin()} is all zero, so it has no last token.")
    places = request.places[real & (real.cumsum(1) == real.sum(1, keepdims=True))]
    return request._replace(places=places, slots=np.arange(len(real)), shape=(len(real),))


def _of_padded(
    handle: ModelHandle, inputs: Mapping[str, Any], extras: dict[str, Tensor], pack: Pack, stock: bool
) -> tuple[Request, dict[str, Tensor]]:
    """A call's first wait for the device. `places` is still `[B, T]`: the state that predicts the next token, or -1."""
    options, inputs = _split(inputs, pack)
    *_, like = extras.values()
    shape = len(like), like.shape[1]
    refusal = findings_for(handle).refusal if pack == "auto" else None
    read = {name: inputs[name] for name in (_BY_TOKEN if pack else _BY_TOKEN[1:3]) if name in inputs}
    if not (isinstance(mask := read.get("attention_mask"), Tensor) and mask.shape == shape):
        read.pop("attention_mask", None)
    read |= extras
    host = dict(zip(read, download(*read.values()), strict=True))
    real = host["attention_mask"].ne(0).numpy() if "attention_mask" in host else np.ones(shape, bool)
    counts = real.cumsum(1)
    opens = real & (counts == 1)
    if (positions := host.get("position_ids")) is not None and positions.shape in (shape, (1, shape[1])):
        opens |= real & (positions.numpy() == 0)
    lengths = np.diff(np.flatnonzero(opens[real]), append=real.sum())
    if not stock and (positions is None or positions.ndim == 2):
        _check_context(handle, lengths, "row", opens.nonzero()[0])
    served = real.copy()
    served[:, :-1] |= real[:, 1:] & ~opens[:, 1:]  # the last slot of a gap has the state before the gap

    problem = _why_not_packed(inputs, host, real, lengths) if pack else None
    if pack is True and problem is not None:
        raise ValueError(f"pack=True {problem}. Use pack='auto' or False.")
    nothing = np.zeros(0, np.int64)
    request = Request(handle, None, nothing, nothing, nothing, shape, like.device, options, inputs, shape, pack)
    if pack and not (problem or refusal):
        rows = Rows(host["input_ids"].numpy()[real].astype(np.int64), lengths, opens.nonzero()[0])
        others = {name: x for name, x in inputs.items() if name not in _BY_TOKEN[:3]}
        places = np.where(served, real.cumsum().reshape(shape) - 1, -1)
        return request._replace(rows=rows, places=places, keywords=others), host
    places = np.arange(real.size).reshape(shape)
    if not stock and positions is None and (real[:, 1:] > real[:, :-1]).any():
        # With all padding on the right no model can see it, whatever it makes of positions.
        order = upload((~real).argsort(1, kind="stable") + places[:, :1], like.device).flatten()
        moved = {name for name, x in inputs.items() if _is_by_token(name, x, shape)}
        inputs |= {x: inputs[x].flatten(0, 1)[order.to(inputs[x].device)].view_as(inputs[x]) for x in moved}
        places = np.where(served, places[:, :1] + counts - 1, -1)
    return request._replace(places=places, unpacked_for=refusal or (problem and f"packing {problem}")), host


def _is_by_token(name: str, value: object, shape: tuple[int, int]) -> bool:
    is_pixels = name.startswith(("pixel_", "image_", "video_"))
    return isinstance(value, Tensor) and value.shape[:2] == shape and not is_pixels


def _why_not_packed(
    inputs: dict[str, Any], host: dict[str, Tensor], real: np.ndarray, lengths: np.ndarray
) -> str | None:
    for name, x in inputs.items():
        if name in _TOKEN_TYPES and not host[name].any():
            continue
        if name not in _BY_TOKEN[:3] and (isinstance(x, Tensor) or name in ("adapter_names", "past_key_values")):
            return f"takes token ids alone, and cannot pass {name} to the model"
    shapes = {name: list(getattr(inputs[name], "shape", ())) for name in _BY_TOKEN[:3] if name in inputs}
    fitting = [list(real.shape)], [list(real.shape), [1, real.shape[1]]]
    if "input_ids" not in shapes or any(x not in fitting[name == "position_ids"] for name, x in shapes.items()):
        return f"needs input_ids, and any mask or positions, as [B, T], and got {shapes}"
    if host["input_ids"].is_floating_point():
        raise TypeError(f"input_ids must be integers, got {host['input_ids'].dtype}.")
    if "position_ids" in host:
        positions = np.broadcast_to(host["position_ids"].numpy(), real.shape)[real]
        if (positions != ranges(0 * lengths, lengths)).any():
            return "sets the positions: any position_ids must count each sequence's tokens from 0"
    return None


def _restarts(positions: Tensor) -> Tensor:
    """`[B, T − 1]`: whether the next token begins another sequence."""
    if positions.ndim == 3 and len(positions) != 4:  # M-RoPE's axes, which go back and forth within an image
        return (positions[..., 1:] == 0).all(0)
    counts = positions[0] if positions.ndim == 3 else positions  # of four axes, the first counts the tokens
    return (counts[..., 1:] == 0) | (counts.diff() < 0)


def check_pack(pack: object) -> None:
    if not isinstance(pack, bool) and pack != "auto":
        raise TypeError(f"pack must be True, False or 'auto', got {pack!r}.")


def _split(keywords: Mapping[str, Any], pack: Pack) -> tuple[dict[str, Any], dict[str, Any]]:
    """The head's options, checked, and the model's inputs."""
    check_pack(pack)
    options, inputs = split_head_options(keywords)
    if own := sorted(options.keys() & _MEASURED):
        raise ValueError(f"{own[0]} is found from the model. Leave it out.")
    Options(**options)
    return options, {name: x for name, x in inputs.items() if x is not None}


def _check_context(handle: ModelHandle, lengths: np.ndarray, unit: str, numbers: np.ndarray) -> None:
    if (context := handle.context) is not None and lengths.max(initial=0) > context:
        raise ValueError(
            f"A prompt and completion of {unit} {numbers[lengths.argmax()]} have {lengths.max()} tokens, and the "
            f"model's context is {context}. Nothing is truncated here: shorten it or leave it out."
        )


def _checked_ids(by_token: dict[str, Any], shape: Sequence[int], expected: str) -> dict[str, Tensor]:
    for name, ids in (given := {name: x for name, x in by_token.items() if x is not None}).items():
        check_labels(ids, name)
        if ids.ndim != 3 or ids.shape[:2] != tuple(shape):
            raise ValueError(f"{name} is {list(ids.shape)}, and must be [{shape[0]}, {shape[1]}, K], {expected}.")
    return given


def _with_ids(request: Request, by_token: dict[str, Any]) -> Request:
    """They are on the host, and their values are checked there."""
    for name, ids in by_token.items():
        labels = np.full(np.prod(request.shape), -100)
        labels[request.slots] = request.labels
        size = transform_of(request.handle, request.labels.max(initial=0)).vocab_size
        checked_ids(ids.flatten(0, 1).long(), torch.from_numpy(labels), -100, size, name == "support")
    return request._replace(**by_token)
