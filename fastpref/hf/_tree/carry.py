"""Carry a prefix from one micro-batch of an optimiser step to the next, with the exact gradient.

1. Before its first user, a pass without gradient stores what later tokens read of a stretch: each layer's keys and
   values, and the last hidden states.
2. Its users borrow those, and sum their gradients for them in float32. That sum is *owed*.
3. The last user feeds the stretch as ordinary tokens, and adds the sum to the gradient of the same tensors.

So each micro-batch stays one forward and one backward pass. A model that is run without gradients owes nothing, and
stores in its first user's own pass. Dropout layers draw a stretch's noise from a seed of its own, the same in steps 1
and 3. A model that draws any other noise carries nothing.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastpref._engine.workspace import MIB
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head import forward_name
from fastpref.hf._model.overrides import Override, Result, class_of, eagerly
from fastpref.hf._tree.stretches import StepRows, Stretch, openings, shared_stretches
from fastpref.hf._tree.tree import PrefixTree

CARRY_MIB = 8192
_HOST = torch.device("cpu")
_CURRENT: ContextVar["Step | None"] = ContextVar("fastpref step", default=None)


@dataclass(eq=False)
class _Held:
    """One model's tensors for one stretch, by the site in the model where they arise."""

    stretch: Stretch
    cost: int  # bytes
    seed: int  # of its dropout
    home: torch.device | None = None  # where they wait between uses, if not where they arose
    values: dict[Hashable, Tensor] = field(default_factory=dict)
    owed: dict[Hashable, Tensor] = field(default_factory=dict)
    turn: int | None = None  # the micro-batch whose backward pass may add to what is owed, or pay it

    def rest(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.home or tensor.device, non_blocking=True)


class Carry:
    """One pass's part in a step. Its tree begins with the stretches that it borrows, and then those that it keeps.

    To keep a stretch is to feed it, and either store it or repay what it is owed.
    """

    def __init__(self, borrowed: list[_Held], kept: list[_Held], rows: Sequence[np.ndarray], *, stores: bool) -> None:
        self._borrowed, self._kept, self._stores = borrowed, kept, stores
        paths = [each.stretch.path for each in (*borrowed, *kept)]
        sequences = [*paths, *rows] or [np.zeros(2, np.int64)]  # a rank with nothing to store makes the pass too
        self.tree = tree = PrefixTree.of(np.concatenate(sequences), np.array([*map(len, sequences)]))
        ends = (tree.nodes[tree.starts + tree.lengths - 1][: len(paths)] + 1).tolist()
        spans = [slice(end - each.stretch.size, end) for each, end in zip((*borrowed, *kept), ends, strict=True)]
        self.borrowed, self.kept = spans[: len(borrowed)], spans[len(borrowed) :]  # of nodes
        self.stored = sum(each.stretch.size for each in borrowed)  # the leading nodes, which are not fed
        self.commit: Callable[[set[object]], None] = lambda noisy: None  # takes what the pass stored, once it is done
        self.dropouts: list[nn.Dropout] = []
        self.seed = 0  # of the dropout outside the kept stretches
        self.nodes = tree.nodes[sum(map(len, paths)) :]  # of `rows`

    def extend(self, site: Hashable, fed: Tensor) -> Tensor:
        """From a tensor with a row for each node that is fed, to one with a row for every node."""
        parts = [fed[span.start - self.stored : span.stop - self.stored] for span in self.kept]
        fed = self.keep(site, parts, fed)
        return torch.cat([*self.borrow(site, fed), fed]) if self._borrowed else fed

    def overrides(self) -> list[Override]:
        return [
            (x, forward_name(x), partial(eagerly, self._dropout, x, number)) for number, x in enumerate(self.dropouts)
        ]

    def _dropout(self, layer: nn.Dropout, number: int, x: Tensor) -> Tensor:
        if x.shape[:2] != (1, self.tree.num_tokens - self.stored):
            return nn.Dropout.forward(layer, x)
        mask, generator = torch.empty(x.shape, dtype=torch.bool, device=x.device), torch.Generator(x.device)
        spans = [*self.kept, slice(self.kept[-1].stop, self.tree.num_tokens)]
        for span, own in zip(spans, (*(held.seed for held in self._kept), self.seed), strict=True):
            part = mask[0, span.start - self.stored : span.stop - self.stored]
            part.bernoulli_(1 - layer.p, generator=generator.manual_seed(own + number))
        return (x * mask).mul_(1 / (1 - layer.p or 1))

    def borrow(self, site: Hashable, anchor: Tensor) -> Sequence[Tensor]:
        """What each borrowed stretch stored. They get a gradient if `anchor` does."""
        found: Sequence[Tensor] = _Borrow.apply(anchor, self._borrowed, site) if self._borrowed else ()
        return found

    def keep(self, site: Hashable, parts: Sequence[Tensor], carrier: Tensor) -> Tensor:
        """Store a part for each kept stretch, or have it repaid when `carrier` gets its gradient. Use the result."""
        if not self._stores:
            return _Repay.apply(carrier, self._kept, site, *parts) if self._kept else carrier
        for held, part in zip(self._kept, parts, strict=True):
            held.values[site] = held.rest(part.detach().clone(memory_format=torch.contiguous_format))
        return carrier


class _Borrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, borrowed: list[_Held], site: Hashable) -> tuple[Tensor, ...]:
        if not all(site in held.values for held in borrowed):  # a checkpoint is being recomputed too late
            raise _out_of_order()
        ctx.borrowed, ctx.site, ctx.turn = borrowed, site, borrowed[0].turn
        return tuple(held.values[site].to(anchor.device, non_blocking=True).detach() for held in borrowed)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        for held, grad in zip(_in_turn(ctx, ctx.borrowed), grads, strict=True):
            if (owed := held.owed.get(ctx.site)) is None:
                owed = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)
            else:
                owed = owed.to(grad.device, non_blocking=True).add_(grad)
            held.owed[ctx.site] = held.rest(owed)
        return None, None, None


class _Repay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, kept: list[_Held], site: Hashable, *parts: Tensor) -> Tensor:
        ctx.kept, ctx.site, ctx.turn = kept, site, kept[0].turn
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        owed = [held.owed.pop(ctx.site, None) for held in _in_turn(ctx, ctx.kept)]
        return grad, None, None, *(x if x is None else x.to(grad.device, non_blocking=True) for x in owed)


def _in_turn(ctx: Any, helds: list[_Held]) -> list[_Held]:
    turn, ctx.turn = ctx.turn, None
    if turn is None or any(held.turn != turn for held in helds):
        raise _out_of_order()
    return helds


def _out_of_order() -> RuntimeError:
    return RuntimeError(
        "This micro-batch shares a prefix with others of its step. Call backward() for it once, before the next one."
    )


class Store:
    """What one model, in one state, carries through a step."""

    def __init__(self, step: "Step", handle: ModelHandle, state: object, costs: list[int]) -> None:
        self._state = state
        self._step, self._device, self._costs = step, handle.device, dict(zip(step.stretches, costs, strict=False))
        self._held: dict[Stretch, _Held] = {}
        self._weights = list(handle.core.parameters()) if costs else []
        self._written = self._writes()
        layers: Iterable[Any] = handle.core.modules() if costs else ()
        self._dropouts = [x for x in layers if class_of(x) is nn.Dropout and x.training and x.p]
        self.openings = openings(step.batches, step.stretches[: len(costs)], costs, step.cap)
        self.passes_ahead: list[bool] | None = None  # for each micro-batch, whether one is due; agreed between ranks

    def has_more_to_store(self) -> bool:
        return bool(self._to_store([]))

    def ahead(self) -> Carry:
        """For the pass that stores what this micro-batch opens."""
        new = self._to_store([])
        ancestors = {x for each in new for x in _ancestors(each.stretch)}
        return self._carry([held for x, held in self._held.items() if x in ancestors], new, [], stores=True)

    def for_rows(self, rows: Sequence[np.ndarray], *, whole: bool) -> Carry | None:
        """For a micro-batch's own pass. With `whole`, a stretch is borrowed only if no row leaves it before its end."""
        if self._writes() != self._written:
            self.forget("The model's weights changed")
        index, trains = self._step.index, torch.is_grad_enabled()
        last = [held for stretch, held in self._held.items() if trains and index == stretch.users[-1]]
        for held in last:
            held.values.clear()
        kept = [held for held in last if held.owed] if trains else self._to_store(rows)
        needed = {stretch for held in kept for stretch in _ancestors(held.stretch)}
        borrowed: dict[Stretch | None, _Held] = {}
        for stretch, held in self._held.items():
            if held.values and (stretch.parent is None or stretch.parent in borrowed):
                fits = any(map(stretch.is_in, rows)) and not (whole and any(map(stretch.is_cut_by, rows)))
                borrowed |= {stretch: held} if fits or (trains and stretch in needed) else {}
        if not trains:  # a stretch is stored only after the very tensors that its users will borrow
            kept = [x for x in kept if all(y in borrowed or y not in self._held for y in _ancestors(x.stretch))]
        return self._carry([*borrowed.values()], kept, rows, stores=not trains) if borrowed or kept else None

    def _commit(self, kept: list[_Held], before: list[Tensor], noisy: set[object]) -> None:
        """The last user would draw any noise anew, so a model that has drawn some carries nothing in this state."""
        if all(map(torch.equal, before, self._random_states())):
            self._held |= {held.stretch: held for held in kept}
        else:
            self.openings = [[] for _ in self.openings]
            noisy.add(self._state)

    def forget(self, reason: str) -> None:
        """What is stored no longer holds. That is an error once a gradient has been computed from it."""
        self._close(list(self._held), f"{reason} in the middle of a step")
        self._written = self._writes()

    def finish(self, index: int) -> None:
        for held in self._held.values():
            held.turn = None
        done = [stretch for stretch in self._held if stretch.users[-1] <= index]
        self._close(done, "A micro-batch was left out, or its backward() was not called before the next one")

    def holds_any(self, weights: set[int]) -> bool:
        return not weights.isdisjoint(map(id, self._weights))

    def _close(self, stretches: list[Stretch], reason: str) -> None:
        closed = [self._held.pop(stretch) for stretch in stretches]
        unpaid = any(held.owed for held in closed)
        for held in closed:
            held.values, held.owed, held.turn = {}, {}, None
        if unpaid:
            raise RuntimeError(
                f"{reason}, so the gradients lack the share of a prefix that its micro-batches carried. Zero them."
            )

    def _to_store(self, rows: Sequence[np.ndarray]) -> list[_Held]:
        new: dict[Stretch, _Held] = {}
        for stretch in self.openings[self._step.index]:
            follows = all(x in new or (x in self._held and self._held[x].values) for x in _ancestors(stretch))
            if stretch not in self._held and follows and (not rows or any(map(stretch.is_in, rows))):
                new[stretch] = _Held(stretch, self._costs[stretch], self._seed())
        return list(new.values())

    def _carry(self, borrowed: list[_Held], kept: list[_Held], rows: Sequence[np.ndarray], *, stores: bool) -> Carry:
        carry = Carry(borrowed, kept, rows, stores=stores)
        for held in (*borrowed, *kept):
            held.turn = self._step.index
        if kept:
            carry.dropouts, carry.seed = self._dropouts, self._seed()
        if stores and kept:
            carry.commit = partial(self._commit, kept, self._random_states())
        self._step.make_room(self._device, [*borrowed, *kept], carry.tree.num_tokens - carry.stored)
        return carry

    def _seed(self) -> int:
        return int(torch.randint(2**62, (), device="cpu")) if self._dropouts else 0

    def _writes(self) -> int:
        return sum(0 if weight.is_inference() else weight._version for weight in self._weights)

    def _random_states(self) -> list[Tensor]:
        on_gpu = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]


def _ancestors(stretch: Stretch) -> Iterator[Stretch]:
    while stretch.parent is not None:
        yield (stretch := stretch.parent)


class Step:
    """The micro-batches of one optimiser step, which are run in this order. Packed calls carry within `current`."""

    def __init__(self, batches: StepRows, carry_mib: float = CARRY_MIB) -> None:
        self.batches, self.stretches, self.index = batches, shared_stretches(batches), 0
        self.cap = min(carry_mib * MIB, psutil.virtual_memory().available / 4) if self.stretches else 0
        self.stores: dict[Hashable, Store] = {}
        self._largest = max((len(rows) * max(map(len, rows)) for rows in batches if len(rows)), default=0)
        hook = register_optimizer_step_pre_hook(partial(_before_update, weakref.ref(self)))
        self._unhook = weakref.finalize(self, hook.remove)

    @staticmethod
    def running() -> "Step | None":
        step = _CURRENT.get()
        return step if step is not None and step.index < len(step.batches) else None

    @staticmethod
    def forget(handle: ModelHandle) -> None:
        """The model has changed, and what it stored in the running step with it."""
        stores = getattr(Step.running(), "stores", {})
        for name in [name for name in stores if name[0] is handle.core]:
            stores.pop(name).forget("The model was changed")

    @contextmanager
    def current(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        except BaseException:
            self.drop()
            raise
        finally:
            _CURRENT.reset(token)

    def run(self, work: Callable[[int], Result]) -> list[Result]:
        """`work(index)` for each micro-batch in its turn."""
        found = []
        with self.current():
            for index in range(len(self.batches)):
                found.append(work(index))
                self.advance()
        return found

    def advance(self) -> None:
        """The present micro-batch has had its backward pass."""
        self.index += 1
        for store in self.stores.values():
            store.finish(self.index - 1)
        if self.index >= len(self.batches):
            self.drop()

    def drop(self) -> None:
        """Free all that is carried."""
        stores, self.stores, self.index = self.stores, {}, len(self.batches)
        self._unhook()
        for store in stores.values():
            with suppress(RuntimeError):
                store.finish(self.index)

    def make_room(self, device: torch.device, needed: list[_Held], fed: int) -> None:
        """A run that fits without carrying must fit with it, so a GPU keeps nothing through one of the larger passes.

        The others leave half of their room, of which a half may be used. The rest waits on the host.
        """
        if device.type != "cuda":
            return
        others = [held for store in self.stores.values() for held in store._held.values() if held not in needed]
        room = 0.0
        if not torch.is_grad_enabled() or 2 * fed <= self._largest:
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            room = (torch.cuda.mem_get_info(device)[0] + cached) / 4
        for held in (*needed, *others):
            room -= held.cost
            held.home = None if room >= 0 else _HOST
            if held.home is not None or held in needed:
                for tensors in (held.values, held.owed):
                    tensors |= {site: x.to(held.home or device, non_blocking=True) for site, x in tensors.items()}


def _before_update(step: "weakref.ref[Step]", optimizer: Any, *unused: object) -> None:
    """Fused optimisers change a weight without changing its version."""
    weights = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    for store in getattr(step(), "stores", {}).values():
        if store.holds_any(weights):
            store.forget("The optimiser was called")
