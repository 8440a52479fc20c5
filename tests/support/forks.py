"""Processes on the CPU that start at once, where a new interpreter spends ten seconds on imports.

As a script, this imports the libraries, and then forks for each line of its input. It imports nothing of ours and runs
no model, so each fork begins clean. Each rank has a server of its own, so that their hashes and addresses differ.
"""

import contextlib
import functools
import gc
import json
import multiprocessing
import os
import runpy
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
_LIBRARIES = [
    "from transformers import LlamaForCausalLM, Trainer",
    "from trl import DPOTrainer, GRPOTrainer",
    "import deepspeed",
    "import peft",
    "import pytest",
]
# These are read on import.
_SETTINGS = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "1"}
_FIRST_ENVIRONMENT = dict(os.environ)


def forked(*arguments, check=True, cwd=ROOT, **environment):
    """As `helpers.python`, for a test that is not about imports. Its `stdout` holds the error stream too."""
    return _run_all(arguments, [environment], cwd, check)


def two_ranks(*arguments, cwd=ROOT, **environment):
    """Run a program in two processes, with `torchrun`'s variables. Returns what both printed."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    environment |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "test"}
    return _run_all(arguments, [environment | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"], cwd, True).stdout


def _run_all(arguments, environments, cwd, check):
    """One process for each environment. The first to fail ends the others."""
    servers, running, status = [*map(_server, range(len(environments)))], {}, 0
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(server.pid)) for server in servers]
        try:
            for server, environment, log in zip(servers, environments, logs, strict=True):
                job = [*map(str, arguments)], environment, str(cwd), str(log)
                server.stdin.write(json.dumps(job).encode() + b"\n")
                running[server.stdout] = int(server.stdout.readline())
            while running and status == 0 and (ended := select.select(running, [], [], 600)[0]):
                status = int(ended[0].readline())
                del running[ended[0]]
        finally:
            for replies, process in running.items():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
                replies.readline()
        printed = [log.read_text(encoding="utf-8") for log in logs]
    tails = "".join(f"\n\n{text[-4000:]}" for text in printed)
    assert status or not running, f"Timed out.{tails}"
    assert status == 0 or not check, f"Exit status {status}.{tails}"
    return subprocess.CompletedProcess(arguments, status, "".join(printed))


@functools.cache
def _server(rank):
    """It ends with its input, and so with this process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    return subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, env=_FIRST_ENVIRONMENT | _SETTINGS, **pipes)


def _serve():
    """Replies to each job with the id of its process, and then with its exit status."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gc.disable()
    for line in _LIBRARIES:
        with contextlib.suppress(ImportError):
            exec(line)
    gc.freeze()  # or each fork's collections would walk and copy all that
    gc.enable()
    for line in sys.stdin:
        (process := multiprocessing.get_context("fork").Process(target=_run, args=json.loads(line))).start()
        print(process.pid, file=replies, flush=True)
        process.join()
        print(process.exitcode, file=replies, flush=True)


def _run(words, environment, cwd, log):
    with open(log, "wb") as printed:
        for stream in (1, 2):
            os.dup2(printed.fileno(), stream)
    del os.environ["TRITON_INTERPRET"]  # Triton's own functions have read it, and ours will if `environment` has it
    os.environ.update(environment)
    os.chdir(cwd)
    sys.path.insert(0, cwd)
    match words:
        case "-c", code, *arguments:
            sys.argv[1:] = arguments
            exec(code, {"__name__": "__main__"})
        case "-m", module, *arguments:
            sys.argv[1:] = arguments
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case script, *arguments:
            sys.argv[1:] = arguments
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    _serve()
    os._exit(0)  # the libraries take seconds to unload
