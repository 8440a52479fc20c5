"""Triton's interpreter, spared two kinds of work that change no result and take half of its time."""

import dataclasses
import functools

from triton.runtime import interpreter


@functools.cache
def hasten():
    # It prepares the assertions of integer overflow, and then drops them unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # At each call of a device function it patches the whole language again. Once a launch is enough, and once more for
    # Triton's own functions, which know the language by another name.
    function, patched = interpreter.InterpretedFunction, set()
    run, call = function.run, function.__call__

    def launch(self, *arguments, **options):
        patched.clear()
        return run(self, *arguments, **options)

    def call_within(self, *arguments, **options):
        if (module := self.fn.__module__).startswith("triton") and module not in patched:
            patched.add(module)
            return call(self, *arguments, **options)
        return self.rewrite()(*arguments, **options)

    function.run, function.__call__ = launch, call_within
