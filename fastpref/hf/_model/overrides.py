"""What one forward pass does differently from the model's own, and which thread sees it.

The overrides live in a context variable, so other threads see the plain model and an exception has nothing to undo.
To consult them, a module or a configuration is lent a subclass of its own class, for as long as some pass needs it. No
class is changed, and a copy or a pickle has the plain one.

Gradient checkpointing runs layers again in backward, perhaps on another thread. There the overrides are found on the
autograd node that is being executed, and the subclasses stay until that graph is freed.
"""

import copyreg
import functools
import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface

Result = TypeVar("Result")

Override = tuple[Any, str, Any]
"""An object, the name of an attribute, and the value that this thread reads.

For `"__call__"` the value is `replacement(call, *args, **kwargs)`, where `call` runs the module with its hooks.
"""

_ATTENTION, _IMPLEMENTATION, _NODE_KEY = "fastpref_packed", "_attn_implementation", "fastpref overrides"


def overriding(overrides: Iterable[Override], function: Callable[[], Result], once: Iterable[Override] = ()) -> Result:
    """`function()`, with `overrides` on top of the present ones. It must return the tensors that backward starts at.

    Those in `once` do not hold in a recomputation. They may refer to the pass's outputs, which a node must not.
    """
    overrides, first_node = list(overrides), torch.autograd._get_sequence_nr()
    loan = _Loan([*overrides, *once])
    try:
        loan.begin()
        scope = _Scope((_CURRENT.get() or _NONE).values | loan.values, set())
        result = _within(scope, function)
        if overrides and scope.checkpointed and torch.is_grad_enabled():
            lasting = _GraphLoan(overrides)
            lasting.begin()
            _mark_nodes(result, first_node, lasting)
        return result
    finally:
        loan.end()


def attention_overrides(configs: Iterable[Any], interface: Any) -> list[Override]:
    """The layers that have these configurations call `interface.attend`, and build masks with `interface.mask`."""
    AttentionInterface.register(_ATTENTION, _attend)
    AttentionMaskInterface.register(_ATTENTION, _mask)
    return [(None, _IMPLEMENTATION, interface), *((config, _IMPLEMENTATION, _ATTENTION) for config in configs)]


@torch.compiler.disable
def eagerly(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Put this before a replacement for `forward`, which a compiled model would otherwise trace."""
    return function(*args, **kwargs)


def class_of(instance: object) -> Any:
    """Its class, without any subclass that it has been lent."""
    return vars(cls := type(instance)).get("_lent_to", cls)


class _Scope(NamedTuple):
    values: dict[tuple[int, str], Any]
    checkpointed: set[str]  # the names that were read where a checkpoint may run again


class _Thread(threading.local):
    attends = False  # for `torch.compile`, which cannot read a context variable but can guard on this


_OWN, _NONE, _THREAD = object(), _Scope({}, set()), _Thread()
_CURRENT: ContextVar[_Scope | None] = ContextVar("fastpref overrides", default=None)


def _within(scope: _Scope, function: Callable[[], Result]) -> Result:
    context, attended = copy_context(), _THREAD.attends  # Python leaves a context, wherever an interrupt strikes
    context.run(_CURRENT.set, scope)
    try:
        _THREAD.attends = (id(None), _IMPLEMENTATION) in scope.values
        return context.run(function)
    finally:
        _THREAD.attends = attended


without_overrides: Callable[[Callable[[], Any]], Any] = functools.partial(_within, _NONE)


@torch.compiler.disable
def _lookup(instance: object, name: str) -> Any:
    if (scope := _CURRENT.get()) is None:
        node: Any = torch._C._current_autograd_node()
        return (_NONE if node is None else node.metadata.get(_NODE_KEY, _NONE)).values.get((id(instance), name), _OWN)
    found = scope.values.get((id(instance), name), _OWN)
    # A reentrant checkpoint turns gradients off, and the other kind takes over the saved tensors.
    if found is not _OWN:
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        if hooks is not None or not torch.is_grad_enabled():
            scope.checkpointed.add(name)
    return found


@torch.compiler.disable
def _attend(*args: Any, **kwargs: Any) -> Any:
    return _lookup(None, _IMPLEMENTATION).attend(*args, **kwargs)


@torch.compiler.disable
def _mask(*args: Any, **kwargs: Any) -> Any:
    return _lookup(None, _IMPLEMENTATION).mask(*args, **kwargs)


def _mark_nodes(result: object, first_node: int, loan: "_Loan") -> None:
    waiting: list[Any] = [leaf.grad_fn for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    while waiting:
        node = waiting.pop()
        if node is None or node._sequence_nr() < first_node or _NODE_KEY in node.metadata:
            continue
        if earlier := node.next_functions:  # a parameter's node has none, and outlives the pass
            node.metadata[_NODE_KEY] = loan
            waiting.extend(each for each, _ in earlier)


_RUNNING: "WeakSet[_Loan]" = WeakSet()
_CHANGING = threading.RLock()


class _Loan:
    """Keeps some objects in their subclasses. One that an interrupt leaves there behaves as its own class does."""

    def __init__(self, overrides: list[Override]) -> None:
        self._instances = {id(instance): instance for instance, _, _ in overrides if instance is not None}
        self._names: dict[int, set[str]] = {key: set() for key in self._instances}
        self.values = {(id(instance), name): value for instance, name, value in overrides}
        for key, name in self.values:
            self._names.get(key, set()).add(name)

    def begin(self) -> None:
        with _CHANGING:
            _RUNNING.add(self)
            self._settle()

    def end(self) -> None:
        with _CHANGING:
            _RUNNING.discard(self)
            self._settle()

    def _settle(self) -> None:
        loans = list(_RUNNING)  # a collection may end one of them meanwhile, which leaves a name too many
        for key, instance in self._instances.items():
            names = frozenset().union(*(loan._names.get(key, ()) for loan in loans))
            cls = _subclass(class_of(instance), names) if names else class_of(instance)
            object.__setattr__(instance, "__class__", cls)


class _GraphLoan(_Loan):
    def __del__(self) -> None:
        self.end()


class _Lent:
    __slots__ = ()

    def __init_subclass__(cls, **unused: object) -> None:
        """Transformers and DeepSpeed would wrap the methods of a new subclass once more."""


@functools.lru_cache(maxsize=1024)  # the same class each time, on which compiled code guards
def _subclass(cls: Any, names: frozenset[str]) -> type:
    @torch.compiler.disable
    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        own, replacement = functools.partial(cls.__call__, module), _lookup(module, "__call__")
        return own(*args, **kwargs) if replacement is _OWN else replacement(own, *args, **kwargs)

    def reduce(instance: Any, protocol: int) -> Any:
        make, arguments, *state = cls.__reduce_ex__(instance, 2)
        return (object.__new__, (cls,), *state) if make is vars(copyreg)["__newobj__"] else (cls, arguments, *state)

    def mro(lent: type) -> list[type]:
        """As a second base, `_Lent` could change the layout, and then no instance could take the subclass."""
        first, *others = type.mro(lent)
        return [first, *others] if _Lent in others else [first, _Lent, *others]

    members = {name: call if name == "__call__" else _overridable(cls, name) for name in names}
    members |= {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__reduce_ex__": reduce}
    metaclass = type(type(cls).__name__, (type(cls),), {"mro": mro})
    lent: type = metaclass(cls.__name__, (cls,), members | {"_lent_to": cls})
    return lent


def _overridable(cls: Any, name: str) -> property:
    inherited: Any = getattr(cls, name, None)

    @torch.compiler.disable
    def read(instance: Any) -> Any:
        if (found := _lookup(instance, name)) is not _OWN:
            return found
        if name in vars(instance):
            return vars(instance)[name]
        return inherited.__get__(instance) if hasattr(inherited, "__get__") else getattr(cls, name)

    def read_implementation(config: Any) -> Any:  # every layer does, and must not break its compiled graph there
        if torch.compiler.is_compiling():
            return _ATTENTION if _THREAD.attends else inherited.fget(config)
        return read(config)

    def write(instance: Any, value: Any) -> None:
        inherited.__set__(instance, value) if isinstance(inherited, property) else vars(instance).update({name: value})

    return property(read_implementation if name == _IMPLEMENTATION else read, write, lambda x: vars(x).pop(name))
