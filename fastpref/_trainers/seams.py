"""Check a method of another library, and put our code in front of it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def check_seam(owner: Any, name: str, parameters: str, release: str, *, calls: str | None = None) -> None:
    """A release whose function takes anything else, or no longer `calls` a name, means something else by it."""
    needed = f"fastpref needs {owner.__name__}.{name}({parameters}), as in {release}."
    if (function := getattr(owner, name, None)) is None:
        raise ValueError(f"{needed} This release has none.")
    if (found := ", ".join(inspect.signature(function).parameters)) != parameters:
        raise ValueError(f"{needed} This one takes {found}.")
    if calls is not None and calls not in inspect.unwrap(function).__code__.co_names:
        raise ValueError(f"{needed} This one does not call {calls}.")


def around(trainer: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of this trainer's method go to `wrapper(trainer, method, ...)`. A second request changes nothing."""
    done = vars(trainer).setdefault("_fastpref_wrapped", set())
    if (key := (name, getattr(wrapper, "func", wrapper).__qualname__)) not in done:
        done.add(key)
        setattr(trainer, name, functools.partial(wrapper, trainer, getattr(trainer, name)))


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """An object or a module has these attributes for the time being."""
    own = vars(owner)
    before = {name: own[name] for name in attributes.keys() & own.keys()}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
