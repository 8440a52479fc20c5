"""Find out whether a model can run a prefix tree, and which of its modules need help, from passes over a few tokens."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastpref.hf._compat import PADDING_REMEDIES
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._packing.agreement import agrees, distance, has_router
from fastpref.hf._packing.buckets import padded_places
from fastpref.hf._packing.interface import IndexAsPosition, Interface
from fastpref.hf._packing.layouts import Inputs, on_tree, row_inputs, tree_inputs
from fastpref.hf._packing.mixers import leading_tensor
from fastpref.hf._packing.tree import PrefixTree, ranges

States = Callable[[ModelHandle, Inputs], Tensor]
"""Runs the model through this handle on these inputs, and gives its last hidden states."""

# Rows 0 to 3 share a prompt, and so do rows 4 and 5. Row 1 is poisoned with NaN, and row 3 repeats row 2 unshared.
_LENGTHS, _SHARED, _PARENTS = np.array([[9, 7, 8, 8, 4, 8], [0, 5, 5, 5, 0, 2], [0, 0, 0, 0, 0, 4]])
_POISONED, _TWINS = slice(9, 11), (slice(11, 14), slice(14, 17))
_COMPARED = np.r_[8, 11:27]  # the tokens that packing moves, and the end of the longest row


class Findings(NamedTuple):
    obstacle: str | None
    mixers: Collection[nn.Module] = ()  # they mix tokens outside attention
    counters: Collection[nn.Module] = ()  # they count their row's tokens
    takes_counts: bool = False  # the states stay the same when the mask holds counts


def try_sharing(handle: ModelHandle, states: States) -> Findings:
    if handle.learns_prompt:
        return Findings("PEFT puts virtual tokens before each sequence")
    adapters = vars(handle.core).get("peft_config", {}).values()
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        return Findings("an activated LoRA looks for its tokens in each row")
    trial = _Trial(handle._replace(forward=handle.probe), states)
    try:
        return trial.run()
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, TypeError, ValueError, LookupError, RuntimeError) as error:  # the padded pass went well
        return Findings(f"it builds its attention in a way of its own ({type(error).__name__}: {error})")


def try_padding(handle: ModelHandle, states: States) -> None:
    """Refuse a model for which padding on the right changes a row."""
    handle, lengths = handle._replace(forward=handle.probe), np.array([7, 24])
    tree = PrefixTree.of(_text(handle, lengths.sum()), lengths, share=False)

    def first_row(rows: np.ndarray, handle: ModelHandle) -> Tensor:
        places, real = padded_places(tree, rows)
        return states(handle, row_inputs(tree, places, real, handle.device))[0, -real.shape[1] :][: lengths[0]].float()

    alone = partial(first_row, np.arange(1))
    padded, expected = first_row(np.arange(2), handle), alone(handle)
    if not expected.isfinite().all():
        raise ValueError(
            f"{handle.name} gives hidden states that are not finite for a short sequence on its own. Check its weights "
            "for NaN, and its dtype for overflow."
        )
    if not agrees(handle, padded, expected, alone):
        remedy = PADDING_REMEDIES.get(
            handle.core.config.model_type,
            "So its sequences cannot share a batch: give it one at a time, with no padding and no packing.",
        )
        raise ValueError(f"Padding changes the results of {handle.name}, although the mask hides it. {remedy}")


def _text(handle: ModelHandle, count: int) -> np.ndarray:
    """Tokens from the middle of the vocabulary, since special ones lie at its ends."""
    size: int = handle.embeddings.num_embeddings
    return (size // 3 + np.arange(count) * 7 % 53) % size


class _Trial:
    def __init__(self, handle: ModelHandle, states: States) -> None:
        self.handle, self.states, self.obstacles = handle, states, list[str]()
        self.tree = PrefixTree.with_parents(_text(handle, _LENGTHS.sum()), _LENGTHS, _PARENTS, _SHARED)
        self.tree.tokens[_TWINS[1]] = self.tree.tokens[_TWINS[0]]
        self.clean = torch.ones(self.tree.num_tokens, dtype=torch.bool, device="cpu")
        self.clean[_POISONED] = False
        self.expected = self.padded(handle)
        self.mixers: list[nn.Module] = []
        self.counters: dict[nn.Module, IndexAsPosition] = {}

    def run(self) -> Findings:
        first = self.packed()
        layers = self.interface.layers
        if self.obstacles or not layers:
            return Findings([*self.obstacles, "its layers do not use Transformers' attention interface"][0])
        if not first[self.clean].isfinite().all():
            self.mixers = self.find_mixers(layers)
        self.counters = {layer: IndexAsPosition(torch.from_numpy(self.tree.positions)) for layer in layers}
        shared = self.packed()
        actual = shared[self.clean]
        if not actual.isfinite().all():
            return Findings("its tokens also mix outside attention, in no module that can be given whole rows")
        # A model that ignores position_ids must have no positions at all. Then a branch's place changes nothing.
        ignores = torch.equal(self.packed(positions=self.tree.positions // 2)[self.clean], actual)
        if ignores and distance(*(shared[twin] for twin in _TWINS)) > 1e-5:
            return Findings("it takes no notice of position_ids")
        if not agrees(self.handle, shared[_COMPARED], self.expected, self.padded, rounded=self.interface.rounds):
            return Findings("its packed states differ from its padded ones")
        takes_counts = has_router(self.handle) and torch.equal(self.packed(counted=True)[self.clean], actual)
        return Findings(None, self.mixers, [layer for layer, mode in self.counters.items() if mode.used], takes_counts)

    def padded(self, handle: ModelHandle) -> Tensor:
        rows = np.arange(len(_LENGTHS))
        found = self.states(handle, row_inputs(self.tree, *padded_places(self.tree, rows), handle.device))
        return found.flatten(0, 1).cpu().float()[ranges(rows * _LENGTHS.max() + _SHARED, _LENGTHS - _SHARED)[_COMPARED]]

    def packed(
        self, handle: ModelHandle | None = None, *, positions: np.ndarray | None = None, counted: bool = False
    ) -> Tensor:
        handle = handle or self.handle
        self.interface = Interface(handle, self.tree, self.obstacles)
        told = self.tree if positions is None else self.tree._replace(positions=positions)
        running = on_tree(handle, self.tree, self.interface, self.mixers, self.counters, self.poison)
        return self.states(running, tree_inputs(handle, told, counted=counted))[0].cpu().float()

    def poison(self, embedded: Tensor) -> Tensor:
        return embedded.masked_fill(~self.clean[:, None].to(embedded.device), torch.nan)

    def find_mixers(self, layers: set[nn.Module]) -> list[nn.Module]:
        """The modules that are given clean tokens, and return them poisoned. Each is mended, so one pass finds all."""
        found: list[nn.Module] = []

        def watch(module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            was_clean = self.is_clean(leading_tensor(args, kwargs))
            output = call(*args, **kwargs)
            for states in tree_leaves(output):
                if was_clean and self.is_clean(states) is False:
                    inner = set(module.modules())
                    found[:] = [*(each for each in found if each not in inner), module]
                    states[0, self.clean.to(states.device)] = 1
            return output

        candidates = [
            module
            for module in self.handle.core.modules()
            if not type(module).__module__.startswith("torch.nn.") and layers.isdisjoint(module.modules())
        ]
        self.packed(self.handle.with_overrides(calls={module: partial(watch, module) for module in candidates}))
        return found

    def is_clean(self, states: object) -> bool | None:
        """None for anything but a state for each token."""
        if not isinstance(states, Tensor) or states.ndim < 3 or states.shape[:2] != (1, len(self.clean)):
            return None
        return bool(states[0].cpu()[self.clean].isfinite().all())
