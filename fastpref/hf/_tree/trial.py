"""Find out whether a model can run a prefix tree, and which of its modules need help, from passes over made-up text."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastpref.hf._compat import PADDING_REMEDIES, PreTrainedConfig
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head import last_hidden
from fastpref.hf._model.overrides import Override
from fastpref.hf._tree.forks import try_forking
from fastpref.hf._tree.interface import IndexAsPosition
from fastpref.hf._tree.layouts import Findings, Layout, around_forward, has_user_s_hook, in_rows, on_tree, watching
from fastpref.hf._tree.mixers import leading_tensor
from fastpref.hf._tree.tree import PrefixTree, ranges

# Rows 0 to 3 share a prompt, and so do rows 4 and 5.
_LENGTHS, _SHARED, _PARENTS = np.array([[9, 7, 8, 8, 4, 8], [0, 5, 5, 5, 0, 2], [0, 0, 0, 0, 0, 4]])
_COMPARED = np.r_[8:27]  # the tokens that packing moves, and the end of the longest row
_TWIN, _FILLER = 6, 32  # the lengths of the rows of the long pass
_EXACT, _ROUNDED = 1e-3, 0.05  # above the noise of most models, in float32 and in 16 bits


def real_length(handle: ModelHandle) -> int:
    return 1024 if handle.device.type == "cpu" else 2048


def try_sharing(handle: ModelHandle) -> Findings:
    if handle.learns_prompt:
        found = Findings("PEFT puts virtual tokens before each sequence")
    elif handle.has_activated_lora:
        found = Findings("an activated LoRA looks for its tokens in each row")
    else:
        trial = _Trial(handle)
        try:
            found = trial.run()
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, TypeError, ValueError, LookupError, RuntimeError) as error:  # the padded pass went well
            found = Findings(f"it builds its attention in a way of its own ({type(error).__name__}: {error})")
    return found if found.obstacle is None else found._replace(refusal=_try_padding(handle))


def _try_padding(handle: ModelHandle) -> str | None:
    """A refusal, if padding on the right changes a row."""
    lengths = np.array([7, 24])
    tree = PrefixTree.of(text(handle, lengths.sum()), lengths, share=False)

    def first_row(count: int, *overrides: Override) -> Tensor:
        row = _states(handle, in_rows(handle, tree, np.arange(count)), *overrides)[0]
        return row[-lengths[count - 1] :][: lengths[0]]  # after any virtual tokens

    if not (expected := first_row(1)).isfinite().all():
        return (
            f"{handle.name} gives hidden states that are not finite for a short sequence on its own. Check its weights "
            "for NaN, and its dtype for overflow."
        )
    if _agrees(handle, first_row(2), expected, partial(first_row, 1)):
        return None
    remedy = PADDING_REMEDIES.get(
        handle.core.config.model_type,
        "So its sequences cannot share a batch: give it one at a time, with no padding and no packing.",
    )
    return f"Padding changes the results of {handle.name}, although the mask hides it. {remedy}"


def text(handle: ModelHandle, count: int) -> np.ndarray:
    """Tokens from the middle of the vocabulary, since special ones lie at its ends."""
    size: int = handle.embeddings.num_embeddings
    return (size // 3 + np.arange(count) * 7 % 53) % size


def _states(handle: ModelHandle, layout: Layout, *overrides: Override) -> Tensor:
    return last_hidden(handle, handle.probe, layout.inputs, [*layout.overrides, *overrides]).cpu().float()


class _Trial:
    def __init__(self, handle: ModelHandle) -> None:
        self.handle, self.names = handle, {module: name for name, module in handle.core.named_modules()}
        configs = {id(x): name for module, name in self.names.items() if _is_config(x := vars(module).get("config"))}
        for tower in ("vision_config", "audio_config"):  # ms-swift runs one on a blank input beside any text
            configs.pop(id(getattr(handle.core.config, tower, None)), None)
        self.found = Findings(None, configured=list(configs.values()), reaches={})
        self.tree = PrefixTree.with_parents(text(handle, _LENGTHS.sum()), _LENGTHS, _PARENTS, _SHARED)
        self.ends = handle.core.get_input_embeddings(), handle.core.get_output_embeddings()  # each pass checks these
        self.expected = self.padded()

    def run(self) -> Findings:
        first, layout = self.packed(self.tree)
        interface = layout.interface
        assert interface is not None
        if interface.obstacles or not interface.layers:
            return Findings([*interface.obstacles, "its layers do not use Transformers' attention interface"][0])
        # A model that ignores position_ids must have no positions. If it has, their table ends at its context.
        ignores = torch.equal(self.packed(self.tree._replace(positions=self.tree.positions // 2))[0], first)
        length = min(real_length(self.handle), self.handle.context or 2**31) if ignores else real_length(self.handle)
        if (obstacle := self.compare_twins(length, set(interface.layers), interface.rounds)) is not None:
            return Findings("it takes no notice of position_ids" if ignores else obstacle)
        if self.found.mixers:
            self.fork(interface.rounds)
        idle = {x: name for x, name in self.names.items() if name and has_user_s_hook(x) and x not in self.ends}
        actual = self.packed(self.tree, *(x for y in idle for x in watching(y, partial(idle.pop, y, None))))[0]
        if not _agrees(self.handle, actual[_COMPARED], self.expected, self.padded, rounded=interface.rounds):
            return Findings("its packed states differ from its padded ones")
        counts = _has_router(self.handle) and torch.equal(self.packed(self.tree, counted=True)[0], actual)
        # A layer that attends twice would have two sets of keys in one place.
        carries = not self.found.mixers and len(set(interface.layers)) == len(interface.layers)
        carried_bytes = interface.carried_bytes + 8 * actual.shape[-1] if carries else None
        return self.found._replace(watched=list(idle.values()), takes_counts=counts, carried_bytes=carried_bytes)

    def padded(self, *overrides: Override) -> Tensor:
        rows = np.arange(len(_LENGTHS))
        found = _states(self.handle, in_rows(self.handle, self.tree, rows), *overrides).flatten(0, 1)
        return found[ranges(rows * _LENGTHS.max() + _SHARED, _LENGTHS - _SHARED)[_COMPARED]]

    def packed(self, tree: PrefixTree, *overrides: Override, counted: bool = False) -> tuple[Tensor, Layout]:
        layout = on_tree(self.handle, tree, self.found, counted=counted)
        return _states(self.handle, layout, *overrides)[0], layout

    def fork(self, rounded: bool) -> None:
        """Each mixer is tried on its own, on the arguments that a pass gives it."""
        tolerance, sizes = _ROUNDED if _may_round(self.handle, rounded) else _EXACT, dict[str, int | None]()

        def attempt(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if self.names[module] not in sizes:
                sizes[self.names[module]] = try_forking(module, forward, args, kwargs, tolerance)
            return forward(*args, **kwargs)

        self.packed(self.tree, *(around_forward(self.handle.core.get_submodule(x), attempt) for x in self.found.mixers))
        forked = [name for name, size in sizes.items() if size]
        others = [name for name in self.found.mixers if name not in forked]
        self.found = self.found._replace(forked=forked, mixers=others, state_bytes=sum(filter(None, sizes.values())))

    def compare_twins(self, length: int, layers: set[nn.Module], rounded: bool) -> str | None:
        """One row stands first and last in a long pass, and every module should treat the two alike.

        One that is given them alike and returns them different mixes tokens, or reads their index, and needs whole
        rows. Its result is mended, so one pass finds them all, each against its own rounding and no other's.
        """
        lengths = np.r_[_TWIN, np.full(max(length - 2 * _TWIN, 0) // _FILLER, _FILLER), _TWIN]
        tokens = text(self.handle, lengths.sum())
        tokens[-_TWIN:] = tokens[:_TWIN]
        tree, noise = PrefixTree.of(tokens, lengths, share=False), 2**-7 if rounded or _is_narrow(self.handle) else 1e-5
        counters = {layer: IndexAsPosition(torch.from_numpy(tree.positions)) for layer in layers}
        uneven: list[nn.Module] = []

        def gap(states: object) -> float:
            """NaN for anything but a state for each token."""
            if not isinstance(states, Tensor) or states.ndim < 3 or states.shape[:2] != (1, len(tokens)):
                return torch.nan
            wide = torch.promote_types(states.dtype, torch.float32)
            first, last = (x.flatten(1).to(wide) for x in (states[0, :_TWIN], states[0, -_TWIN:]))
            return float(((first - last).norm(dim=1) / first.norm(dim=1).clamp(min=1e-30)).max())

        def watch(module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            alike = gap(leading_tensor(args, kwargs)) <= noise / 8
            output = counters[module].around(call, *args, **kwargs) if module in counters else call(*args, **kwargs)
            for states in tree_leaves(output) if alike else ():
                if (apart := gap(states)) > noise:
                    inner = set(module.modules())
                    uneven[:] = [*(each for each in uneven if each not in inner), module]
                if apart > 0:
                    states[0, -_TWIN:] = states[0, :_TWIN]
            return output

        watched = [x for x in self.names if not type(x).__module__.startswith("torch.nn.") or has_user_s_hook(x)]
        overrides = [(x, "__call__", partial(watch, x)) for x in watched[1:] if x not in self.ends]
        if not gap(self.packed(tree, *overrides)[0][None]) <= noise:
            return "its states depend on where a row stands among the others"
        for module in uneven:
            is_mixer = layers.isdisjoint(module.modules()) and next(module.parameters(), None) is not None
            if has_user_s_hook(module) or not is_mixer:
                return f"what {self.names[module]} returns depends on where a row stands among the others"
        used = [self.names[layer] for layer, mode in counters.items() if mode.used]
        self.found = self.found._replace(mixers=[self.names[module] for module in uneven], counters=used)
        return None


def _agrees(
    handle: ModelHandle, actual: Tensor, expected: Tensor, again: Callable[[Override], Tensor], *, rounded: bool = False
) -> bool:
    """Up to the model's own rounding. States are `[tokens, H]`, and `again` gives `expected` anew."""
    if not _may_round(handle, rounded):
        return _distance(actual, expected) <= _EXACT

    def measure(states: Tensor) -> float:
        """Rounding may send a few tokens to other experts, which changes them by far more than the rest."""
        return float(np.median([*map(_distance, states, expected)])) if routes else _distance(states, expected)

    def nudged(call: Callable[..., Tensor], ids: Tensor) -> Tensor:
        """Up or down by one step of bfloat16, which shows how much the model amplifies noise."""
        found = call(ids)
        return found * (1 + 2**-7 * torch.arange(found.shape[-1], device=found.device).sin().sign()).to(found)

    routes, embeddings = _has_router(handle), handle.core.get_input_embeddings()
    return measure(actual) <= _ROUNDED or measure(actual) <= 2 * measure(again((embeddings, "__call__", nudged)))


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def _may_round(handle: ModelHandle, rounded: bool) -> bool:
    return rounded or _is_narrow(handle) or handle.device.type != "cpu"  # a GPU may use TF32


def _is_narrow(handle: ModelHandle) -> bool:
    return torch.is_autocast_enabled(handle.device.type) or any(x.element_size() < 4 for x in handle.core.parameters())


def _is_config(value: object) -> bool:
    return isinstance(value, PreTrainedConfig)


def _has_router(handle: ModelHandle) -> bool:
    configs = filter(_is_config, (vars(module).get("config") for module in handle.core.modules()))
    return any("expert" in name or "router" in name for config in configs for name in vars(config))
