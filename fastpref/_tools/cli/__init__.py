"""The `fastpref` command. Each subcommand is a module here with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import importlib
import io
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

_COMMANDS = {
    "run": "run any training command with fastpref on",
    "demo": "train a small model for a few DPO steps through the fused log-probs",
    "score": "add a model's log-probs or rewards to each pair of a data set",
    "evaluate": "report how often, and by how much, a model prefers the chosen completions",
    "verify": "check every backend and schedule on this machine against the float64 reference",
    "bench": "measure time, memory and error beside other libraries",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, without argparse's usage text."""
        self.exit(2, f"{self.prog}: error: {' '.join(message.split())}\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status. Bad input or a missing package gives one line and status 2."""
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = _Parser(prog="fastpref", description="Fused kernels for preference training.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv[:1] == [name]:  # the others are never imported, which keeps --help quick
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.add_argument("--traceback", action="store_true", help="show where an error was raised")
            return _run(module.run, command, argv[1:])
    parser.parse_args(argv)
    parser.error("the command comes first, as in `fastpref demo`")


def _run(run: Callable[[argparse.Namespace], int], parser: argparse.ArgumentParser, argv: list[str]) -> int:
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label or a path that the terminal cannot show must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return run(args)
    except (ValueError, OSError, ImportError) as error:
        if args.traceback:
            raise
        parser.error(str(error))
    except KeyboardInterrupt:
        return 130
