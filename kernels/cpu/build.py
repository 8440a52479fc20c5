"""Build the C++ kernels on first use, once for each source, PyTorch and instruction set.

The library is built in a folder of its own and then renamed into the cache, under a lock that the system releases when
its holder dies. So ranks that start together build it once, and a killed build leaves nothing that a later one trusts.
"""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from filelock import FileLock

_SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_INSTRUCTIONS = {"AVX2": _AVX2, "AVX512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}


class BuildError(RuntimeError):
    """The message completes the sentence "The CPU kernels ..."."""


def load(definitions: Mapping[str, object]) -> None:
    """Register `torch.ops.fastpref_cpu`. `definitions` are the macros that the sources expect."""
    flags = [*_compiler_flags(), *(f"-D{name}={value}" for name, value in definitions.items())]
    sources = [path.read_bytes() for path in sorted(_SOURCES.iterdir()) if path.suffix in (".cpp", ".h")]
    identity = (sources, flags, torch.__version__, torch.version.git_version, platform.machine(), platform.libc_ver())
    library = cache_folder() / f"kernels-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.so"
    try:
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(library.with_suffix(".lock")):
                if not library.exists():
                    _build(library, flags)
    except OSError as error:
        raise BuildError(f"cannot be built in {library.parent} ({error}). Set TORCH_EXTENSIONS_DIR") from error
    try:
        torch.ops.load_library(library)
    except OSError as error:
        raise BuildError(f"do not load ({error.__cause__ or error}). Delete {library} to build them again") from error


def cache_folder() -> Path:
    """Where PyTorch keeps its own extensions."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "torch_extensions"
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or default).absolute() / "fastpref"


def _compiler_flags() -> list[str]:
    """PyTorch's choice of vector instructions is ours, so ATEN_CPU_CAPABILITY governs both."""
    capability = torch.backends.cpu.get_cpu_capability()
    flags = ["-std=c++20", "-O3", "-fPIC", "-shared", "-fvisibility=hidden", "-DNDEBUG"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    if capability in _INSTRUCTIONS:
        flags += [*_INSTRUCTIONS[capability], f"-DCPU_CAPABILITY={capability}", f"-DCPU_CAPABILITY_{capability}"]
    if capability == "AVX512" and torch.cpu._is_avx512_bf16_supported():
        flags.append("-mavx512bf16")
    return flags


def _build(library: Path, flags: list[str]) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    ninja = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
    if sys.platform == "win32":
        raise BuildError("are not built on Windows")
    if shutil.which(compiler[0]) is None:
        raise BuildError(f"need a C++ compiler, and {compiler[0]!r} was not found. Install g++ or clang++, or set CXX")
    if ninja is None:
        raise BuildError("need ninja, which was not found. Run `pip install ninja`")
    print(f"fastpref: building the CPU kernels in {library.parent}. This happens once.", file=sys.stderr, flush=True)
    for abandoned in library.parent.glob(f"{library.stem}-*"):
        shutil.rmtree(abandoned, ignore_errors=True)

    torch_flags = ["-isystem", f"{_TORCH}/include", f"-L{_TORCH}/lib", "-ltorch_cpu", "-lc10"]
    command = shlex.join([*compiler, *flags, str(_SOURCES / "ops.cpp"), *torch_flags, "-o", library.name])
    with tempfile.TemporaryDirectory(prefix=f"{library.stem}-", dir=library.parent) as folder:
        rules = f"rule compile\n  command = {command.replace('$', '$$')}\nbuild {library.name}: compile\n"
        Path(folder, "build.ninja").write_text(rules, encoding="utf-8")
        done = subprocess.run([ninja], cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise BuildError(f"did not compile:\n{(done.stdout + done.stderr)[-3000:]}")
        Path(folder, library.name).replace(library)
