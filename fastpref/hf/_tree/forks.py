"""Fork a recurrent or convolution layer's state down the prefix tree, on the model's own kernels.

The module's forward runs once, on the packed row. For that call alone, the kernels that it names are wrapped:

- A convolution gets each branch behind the few tokens that precede it in its own row.
- A scan gets the tree level by level. Each piece starts from the final state of the piece that it hangs from.

Both are gathers around the kernel, so autograd sums the branches' gradients into their prefix. A stretch that
is carried across micro-batches leaves the convolution's last inputs and the scan's state, in place of keys and values.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import count, pairwise
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastpref._engine.rows import upload
from fastpref.hf._model.overrides import class_of
from fastpref.hf._tree.carry import Carry
from fastpref.hf._tree.mixers import WholeRows, leading_tensor, mapped_arguments
from fastpref.hf._tree.tree import PrefixTree, by_length

Function = Callable[..., Any]
REPLAY = 64  # a branch scans up to this many of its prefix's tokens again, which costs less than a level of its own


class _Path(NamedTuple):
    """What is fed of a row, as indices into the packed row."""

    start: int | None  # the stored node before it
    tokens: np.ndarray
    shared: int


class _Piece(NamedTuple):
    parent: int | None  # the node whose state it starts from
    tokens: np.ndarray


class _Scan(NamedTuple):
    buckets: list[tuple[int, list[_Piece]]]  # each with its width, parents first
    tokens: Tensor  # of all the buckets, flattened
    padding: Tensor
    order: Tensor  # for each token, its first place in the buckets


class _Convolution(NamedTuple):
    """Indices into the packed row, followed by the stored tails and one zero."""

    tokens: Tensor
    tails: Tensor  # [the carry's kept stretches, span]
    order: Tensor  # for each token, its own place in `tokens`


class Forks:
    """One batch's branches. The mixers of a pass share their layout."""

    def __init__(self, tree: PrefixTree, carry: Carry | None = None, replay: int = REPLAY) -> None:
        self._tree, self._carry, self._replay = tree, carry, replay
        self._stored, self._starts = (carry.stored, [span.stop - 1 for span in carry.borrowed]) if carry else (0, [])
        self._ends = [span.stop - 1 for span in carry.kept] if carry else []
        self._layouts: dict[object, Any] = {}
        self.state_bytes: dict[Hashable, int] = {}  # by kernel call: one node's state, and its gradient in float32

    def __call__(self, module: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        """What the module's `forward` would return for the tree's tokens, had it seen each in its own row."""
        if not isinstance(forward, MethodType):
            raise TypeError(f"The forward of {type(module).__name__} is no method, so its kernels are out of sight.")
        sites = ((id(module), number) for number in count())
        wrappers: dict[str, Function] = {name: partial(_Wrapped, x, self, sites) for name, x in _KERNELS.items()}
        args, kwargs = mapped_arguments(module, lambda x: x, args, kwargs)
        return _rebound(forward.__func__, wrappers)(_stand_in(module, wrappers), *args, **kwargs)

    def convolve(self, site: Hashable, kernel: Callable[[Tensor], Tensor], x: Tensor, span: int) -> Tensor:
        """`[1, channels, tokens]`, in and out. An output reads `span` inputs before its own."""
        layout: _Convolution = self._laid_out(self._convolution, span, x.device)
        tails = self._carry.borrow(site, x) if self._carry and self._starts else []
        inputs = torch.cat([x.squeeze(0).T, *tails, x.new_zeros((1, x.shape[1]))]).to(x.dtype)
        out = kernel(inputs.index_select(0, layout.tokens).T[None]).squeeze(0).T.index_select(0, layout.order).T[None]
        self.state_bytes[site] = span * x.shape[1] * (x.element_size() + 4)
        if self._carry and self._ends:
            return self._carry.keep(site, [inputs.index_select(0, tail) for tail in layout.tails], out)
        return out

    def scan(self, site: Hashable, kernel: Function, inputs: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
        """`[1, tokens, ...]`, in and out. `kernel(*inputs, *gates, state)` keeps its state where the gates are 0."""
        layout: _Scan = self._laid_out(self._scan, inputs[0].device)
        columns = [x.squeeze(0).index_select(0, layout.tokens) for x in (*inputs, *gates)]
        columns[len(inputs) :] = (x.index_fill(0, layout.padding, 0) for x in columns[len(inputs) :])
        parts = zip(*(x.split([width * len(pieces) for width, pieces in layout.buckets]) for x in columns), strict=True)
        states, outputs = dict[int | None, Tensor](), []
        if self._carry and self._starts:
            anchor = max((*inputs, *gates), key=lambda x: x.requires_grad)
            states.update(zip(self._starts, self._carry.borrow(site, anchor), strict=True))
        for (width, pieces), own in zip(layout.buckets, parts, strict=True):
            state = None if pieces[0].parent is None else torch.stack([states[each.parent] for each in pieces])
            out, finals = kernel(*(x.unflatten(0, (-1, width)) for x in own), state)
            states.update(zip((self._stored + int(each.tokens[-1]) for each in pieces), finals, strict=True))
            outputs.append(out.flatten(0, 1))
        out = torch.cat(outputs).index_select(0, layout.order)[None]
        self.state_bytes[site] = finals.shape[1:].numel() * (finals.element_size() + 4)
        if self._carry and self._ends:
            return self._carry.keep(site, [states[end] for end in self._ends], out)
        return out

    def _laid_out(self, *recipe: Any) -> Any:
        lay_out, *arguments = recipe
        if (name := (lay_out.__name__, *arguments)) not in self._layouts:
            self._layouts[name] = lay_out(*arguments)
        return self._layouts[name]

    def _paths(self) -> Iterator[_Path]:
        """Of the rows that add a token to the packed row, in its order."""
        tree = self._tree
        for start, shared, length in np.stack([tree.starts, tree.shared, tree.lengths], 1)[tree.adding].tolist():
            nodes = tree.nodes[start : start + length]
            if (stored := int(nodes.searchsorted(self._stored))) < length:
                before = int(nodes[stored - 1]) if stored else None
                yield _Path(before, nodes[stored:] - self._stored, max(shared - stored, 0))

    def _convolution(self, span: int, device: torch.device) -> _Convolution:
        size, lines, order = self._tree.num_tokens - self._stored, [], []
        tails = {start: size + number * span + np.arange(span) for number, start in enumerate(self._starts)}
        zeros = np.full(span, size + len(tails) * span)
        for start, tokens, shared in self._paths():
            lines.append(np.r_[zeros if start is None else tails[start], tokens][shared:])
            order.append(tokens[shared:] + len(lines) * span)
        tokens, own = np.concatenate(lines), np.concatenate(order)
        ends = own[np.array(self._ends, np.int64) - self._stored]
        at_ends = tokens[ends[:, None] + np.arange(1 - span, 1)]
        return _Convolution(*(upload(x, device) for x in (tokens, at_ends, own)))

    def _scan(self, device: torch.device) -> _Scan:
        paths, cut = list(self._paths()), np.zeros(self._tree.num_tokens - self._stored, bool)  # after which tokens
        cut[np.array(self._ends, np.int64) - self._stored] = True
        for _, tokens, shared in sorted(paths, key=lambda path: path.shared):
            if shared > self._replay and not cut[tokens[shared - self._replay - 1 : shared]].any():
                cut[tokens[shared - 1]] = True
        levels = defaultdict[int, list[_Piece]](list)
        for start, tokens, shared in paths:
            bounds = [0, *(np.flatnonzero(cut[tokens[:-1]]) + 1).tolist(), len(tokens)]
            for level, (first, stop) in enumerate(pairwise(bounds), start is not None):
                if stop > shared:
                    parent = self._stored + int(tokens[first - 1]) if first else start
                    levels[level].append(_Piece(parent, tokens[first:stop]))
        buckets = []
        for _, pieces in sorted(levels.items()):
            lengths = np.array([len(each.tokens) for each in pieces])
            for rows in by_length(np.arange(len(pieces)), lengths, in_step=False):
                buckets.append((int(lengths[rows].max()), [pieces[row] for row in rows]))
        padded = [(each.tokens, np.arange(width)) for width, pieces in buckets for each in pieces]
        tokens = np.concatenate([own.take(steps, mode="clip") for own, steps in padded])
        padding = np.flatnonzero(np.concatenate([steps >= len(own) for own, steps in padded]))
        return _Scan(buckets, *(upload(x, device) for x in (tokens, padding, np.unique(tokens, return_index=True)[1])))


def try_forking(module: nn.Module, forward: Function, args: Any, kwargs: Any, tolerance: float) -> int | None:
    """The bytes of the module's state, if it can be forked. The arguments are those of a call on whole rows.

    On a GPU the rows have real lengths, since fla tunes each kernel's tiles on its first call.
    """
    hidden = leading_tensor(args, kwargs)
    prompt = 8 if hidden.device.type == "cpu" else 1024
    # Two prompts that share a bucket, and a branch that scans one token again. Row 1 is changed below.
    parents, shared = np.array([0, 0, 0, 0, 3]), np.array([0, prompt, prompt + 1, 0, prompt - 2])
    lengths = prompt * 3 // 2 + np.array([0, 1, -1, -2, 0])
    tree = PrefixTree.with_parents(np.zeros(lengths.sum(), np.int64), lengths, parents, shared)
    forks, sources = Forks(tree, replay=1), np.arange(tree.num_tokens)
    changed = np.isin(sources, tree.nodes[tree.starts[1] + prompt : tree.starts[2]])

    def run(function: Function, sources: np.ndarray) -> Tensor:
        def by_token(x: Tensor) -> Tensor:
            index = upload(sources % (hidden.shape[0] * hidden.shape[1]), x.device)
            return x.flatten(0, 1)[index][None] if x.shape[:2] == hidden.shape[:2] else x

        positional, named = mapped_arguments(module, by_token, args, kwargs)
        return torch.as_tensor(tree_leaves(function(*positional, **named))[0][0]).detach().flatten(1).cpu().float()

    try:
        actual, other = (run(partial(forks, module, forward), x) for x in (sources, sources + changed))
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, TypeError, ValueError, LookupError, RuntimeError):  # kernels that only share our names
        return None
    expected = run(partial(WholeRows(tree), module, forward), sources)
    agrees = (actual - expected).norm(dim=1).max() <= tolerance * expected.norm(dim=1).max()
    is_isolated = np.array_equal(actual.numpy()[~changed], other.numpy()[~changed])
    return sum(forks.state_bytes.values()) if agrees and is_isolated else None


def _convolution(forks: Forks, site: Hashable, kernel: Function, /, x: Tensor, *args: Any, **options: Any) -> Tensor:
    if isinstance(kernel, nn.Conv1d):
        return forks.convolve(site, kernel, x, (kernel.kernel_size[0] - 1) * kernel.dilation[0])
    span = ((args[0] if args else options["weight"]).shape[-1] - 1) * options.get("dilation", 1)
    return forks.convolve(site, lambda x: kernel(x, *args, **options), x, span)


def _delta_rule(
    forks: Forks, site: Hashable, kernel: Function, /, *inputs: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    def step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> Any:
        return kernel(q, k, v, g=g, beta=beta, **options | {"initial_state": state, "output_final_state": True})

    return forks.scan(site, step, inputs, (g, beta)), None


def _mamba2(forks: Forks, site: Hashable, kernel: Function, /, *inputs: Tensor, **options: Any) -> Tensor:
    """The time step is finished here: the kernel's lower limit would let padding move the state."""
    x, dt, a, b, c = inputs
    dt = dt.float() + options.pop("dt_bias")
    dt = nn.functional.softplus(dt) if options.pop("dt_softplus", False) else dt
    dt = dt.clamp(*options.pop("dt_limit", None) or (0, None))
    if a.requires_grad and not dt.requires_grad:  # a borrowed state gets a gradient only if one of these does
        dt.requires_grad_()

    def step(x: Tensor, b: Tensor, c: Tensor, dt: Tensor, state: Tensor | None) -> Any:
        return kernel(x, dt, a, b, c, **options | {"initial_states": state, "return_final_states": True})

    return forks.scan(site, step, (x, b, c), (dt,))


_KERNELS: dict[str, Function] = {
    **dict.fromkeys(("causal_conv1d_fn", "conv1d", "conv"), _convolution),
    **dict.fromkeys(("torch_chunk_gated_delta_rule", "chunk_gated_delta_rule"), _delta_rule),
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba2_split_conv1d_scan_combined": lambda *args, **kwargs: None,  # as without it: the mixer takes its steps apart
}


class _Wrapped:
    """Takes a kernel's place, and has its attributes, such as a convolution's weight."""

    def __init__(self, wrapper: Function, forks: Forks, sites: Iterator[Hashable], kernel: Function) -> None:
        self._wrapper, self._forks, self._sites, self._kernel = wrapper, forks, sites, kernel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._forks, next(self._sites), self._kernel, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)


def _stand_in(module: nn.Module, wrappers: dict[str, Function]) -> nn.Module:
    """The module with wrapped kernels. Earlier releases of Transformers keep them as its attributes."""
    twin = object.__new__(class_of(module))
    kernels = {name: getattr(module, name, None) for name in wrappers}
    vars(twin).update(vars(module), **{name: wrappers[name](x) for name, x in kernels.items() if x is not None})
    return twin


def _rebound(function: Any, wrappers: dict[str, Function]) -> Any:
    """A copy of `function` that finds wrapped kernels among its globals, as do the helpers that it calls."""
    if hasattr(function, "kernel_layer_name") and isinstance(function, nn.Module):  # a helper that the Hub may replace
        forward = type(function).forward
        cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
        function = cells["func"].cell_contents if "func" in cells else function
    if not isinstance(function, FunctionType):
        return function
    names, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):  # a decorator
        closure = closure and tuple(
            CellType(_rebound(inner, wrappers)) if x.cell_contents is inner else x for x in closure
        )
    else:
        used = names.keys() & function.__code__.co_names
        names = names | {name: _rebound(names[name], wrappers) for name in used if name.endswith("_forward")}
        names |= {name: wrappers[name](names[name]) for name in used & wrappers.keys()}
    copy = FunctionType(function.__code__, names, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
