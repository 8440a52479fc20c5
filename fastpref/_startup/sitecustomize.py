"""Every Python process under `fastpref run` starts here. It imports fastpref only once the process begins to train.

Any interpreter that the command starts reads this, so it needs nothing but an old standard library. As a script, it
waits for the command to end.
"""

from __future__ import annotations

import atexit
import functools
import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False  # `typing` takes longer to import than all the rest
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# A module, the method in it whose call means that this process trains, and who in `fastpref._serve` then acts.
_TRIGGERS = {
    "transformers.trainer": ("Trainer", "train", "serve_trainer"),
    "openrlhf.models.actor": ("Actor", "__init__", "serve_openrlhf"),
}


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Give `callback` this module once it has run, which may be now. Nothing is imported for it."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


class _Finder:
    """Lets the other finders find one module, and follows its loader."""

    def __init__(self, name: str, callback: Callable[[Any], None]) -> None:
        self._name, self._callback, self._is_finding = name, callback, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
        return spec

    def _run(self, run: Callable[[Any], None], module: Any) -> None:
        run(module)
        if module.__name__ == self._name:  # a loader may serve other modules too
            self._callback(module)


def _arm(owner: str, name: str, action: str, module: Any) -> None:
    if (method := getattr(getattr(module, owner, None), name, None)) is None:
        return

    @functools.wraps(method)
    def armed(self: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            serve = importlib.import_module("fastpref._serve")
        except ImportError as error:
            print(f"fastpref: {sys.executable} trains as stock. It cannot import fastpref: {error}", file=sys.stderr)
        else:
            getattr(serve, action)(self)
        return method(self, *arguments, **keywords)

    setattr(getattr(module, owner), name, armed)


def _say_if_unused(mark: str) -> None:
    """A process that is served removes the mark. Of those who come to look at the end, only the first can find it."""
    try:
        os.remove(mark)
    except OSError:
        return
    print("fastpref: nothing was patched, so the command ran as it does without `fastpref run`.", file=sys.stderr)


def _watch(mark: str) -> None:
    """For a command that is not Python, or is killed. It holds the other end of our input for as long as it lives."""
    import select

    if os.fork() == 0:  # an orphan, so that the command has no child that it does not know of
        while os.path.exists(mark) and not select.select([sys.stdin], [], [], 1)[0]:
            pass
        _say_if_unused(mark)


def _start() -> None:
    for module, trigger in _TRIGGERS.items():
        when_imported(module, functools.partial(_arm, *trigger))
    process, _, mark = os.environ.get("FASTPREF_RUN", "").partition(":")
    if process == str(os.getpid()):  # the command itself, whose word comes before the shell's next prompt
        atexit.register(_say_if_unused, mark)
        os.register_at_fork(after_in_child=lambda: atexit.unregister(_say_if_unused))
    # The user's own sitecustomize, which this one hides.
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    if importlib.machinery.PathFinder.find_spec("sitecustomize") is not None:
        del sys.modules["sitecustomize"]
        importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    _start()
elif __name__ == "__main__":
    _watch(sys.argv[1])
