"""Stand-ins for a model and for a backbone, with which a trainer's own methods run as they are written.

The methods keep their sums, their averages and whatever a later release adds to them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fastpref._trainers.report import Saving
from fastpref._trainers.seams import replaced
from fastpref.hf._adapter import TALLY, HeadOutputs, ModelHandle, Pack, backbone_states, score_padded, transform_of


class Scorer:
    """A trainer's way through its models."""

    def __init__(self, saving: Saving, pack: Pack) -> None:
        self._saving, self._pack = saving, pack
        self._sizes: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._has_declined = False

    def serves(self, model: Any) -> bool:
        """Asked at each call, since a sharded model can be tried only once training has begun."""
        if not self._has_declined and model not in self._sizes:
            try:
                self._sizes[model] = transform_of(ModelHandle.of(model)).vocab_size
            except ValueError as refusal:
                self.decline(refusal)
            except (TypeError, AttributeError, LookupError) as error:  # as MiniCPM-V, which takes them inside `data`
                self.decline(f"its model cannot be called with token ids alone: {error}")
        return not self._has_declined

    def decline(self, reason: object) -> None:
        if not self._has_declined:
            self._has_declined = True
            self._saving.decline(reason)

    def vocab_size(self, model: Any) -> int:
        return self._sizes[model]

    def score(self, model: Any, inputs: dict[str, Any], labels: Tensor, *, stats: bool) -> HeadOutputs:
        return score_padded(ModelHandle.of(model), inputs, labels, stats=stats, pack=self._pack)


class StandIn:
    """Called like the model. Its "logits" are `[B, T, 2]`: the next label's log-prob, and the mean of the real logits.

    Both are 0 where that label is ignored. Without `stats`, so is every mean.
    """

    def __init__(self, scorer: Scorer, model: Any, labels_of: Callable[[Tensor], Tensor], stats: bool = True) -> None:
        self._scorer, self._model, self._labels_of, self._stats = scorer, model, labels_of, stats

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        scored = self._scorer.score(self._model, inputs, self._labels_of(inputs["input_ids"]), stats=self._stats)
        logprobs = scored.values[0]
        means = scored.as_stats().mean_logit.detach() if self._stats else torch.zeros_like(logprobs)
        values = torch.nn.functional.pad(torch.stack([logprobs, means], -1), (0, 0, 0, 1))
        return SimpleNamespace(logits=values, aux_loss=scored.aux_loss)


@contextmanager
def packed_backbone(model: Any, pack: Pack) -> Iterator[None]:
    """A reward model's backbone runs on the prefix tree, and gives its states in the batch's shape, with 0 on padding.

    So the trainer's own head, its dropout and its choice of token all stay.
    """
    backbone = ModelHandle.of(model).core.base_model
    with replaced(backbone, forward=partial(_packed_forward, backbone, backbone.forward, pack)):
        yield


@torch.compiler.disable  # it plans on the host, differently for each batch
def _packed_forward(backbone: Any, forward: Callable[..., Any], pack: Pack, *arguments: Any, **inputs: Any) -> Any:
    ids: Any = arguments[0] if arguments else inputs.get("input_ids")
    others = [name for name, x in inputs.items() if torch.is_tensor(x) and name not in ("input_ids", "attention_mask")]
    if inputs.get("output_router_logits", getattr(backbone.config, "output_router_logits", False)):
        others.append("output_router_logits")
    if others or not pack or ids is None:
        tokens = (inputs["inputs_embeds"][..., 0] if ids is None else ids).numel()
        TALLY.fed, TALLY.padded = TALLY.fed + tokens, TALLY.padded + tokens
        TALLY.unshared = f"its backbone is given {', '.join(others)}"
        return forward(*arguments, **inputs)
    kinds = []

    def recording(**own: Any) -> Any:
        kinds.append(type(output := forward(**own)))
        return output

    handle = ModelHandle(backbone, recording, recording)
    states = backbone_states(handle, ids, inputs.get("attention_mask"), last=False, pack=pack, stock=True)
    return kinds[-1](last_hidden_state=states, hidden_states=(states,))
