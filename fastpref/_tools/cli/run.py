"""`fastpref run`: this process becomes the command, which so gets its own arguments, signals and exit status."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from fastpref._startup import sitecustomize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-pack", action="store_true", help="fuse the head, but keep padding and repeated prompts")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND [ARG ...]", help="such as: trl dpo --config run.yaml"
    )
    parser.usage, parser.allow_abbrev = "%(prog)s [--no-pack] COMMAND [ARG ...]", False


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ValueError("name a command, as in `fastpref run trl dpo --config run.yaml`")
    if os.name != "posix":
        raise OSError("this needs Linux or macOS. Elsewhere, call fastpref.trl.patch in your script")
    if (program := shutil.which(command[0])) is None:
        exists = os.sep in command[0] and os.path.exists(command[0])
        problem = "cannot be executed" if exists else "command not found"
        hint = f". Write `fastpref run python {command[0]}`." if command[0].endswith(".py") else ""
        print(f"fastpref run: {command[0]}: {problem}{hint}", file=sys.stderr)
        return 126 if exists else 127  # as in a shell
    mark = _watched_mark()
    path = [str(Path(sitecustomize.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    ours = {"PYTHONPATH": os.pathsep.join(path), "FASTPREF_RUN": f"{os.getpid()}:{mark}"}
    # DeepSpeed's launcher gives other nodes the variables that start with PYTHON, and all ranks must agree on this one.
    ours["PYTHON_FASTPREF_PACK"] = "0" if args.no_pack else "1"
    ours["FASTPREF_VERL"] = "no-pack" if args.no_pack else "1"  # verl loads our plug-in by itself
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, at its start
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execve(program, command, os.environ | ours)
    except OSError as error:
        os.remove(mark)
        print(f"fastpref run: {command[0]}: {error.strerror}", file=sys.stderr)
        return 126


def _watched_mark() -> str:
    """A file that stands for "nothing was patched yet". A small process looks for it when the command has ended."""
    descriptor, mark = tempfile.mkstemp(prefix="fastpref-run-")
    os.close(descriptor)
    ending, held = os.pipe()
    os.set_inheritable(held, True)
    watcher = [sys.executable, "-I", "-S", sitecustomize.__file__, mark]
    subprocess.run(watcher, stdin=ending, stdout=subprocess.DEVNULL, start_new_session=True, check=True)
    return mark
