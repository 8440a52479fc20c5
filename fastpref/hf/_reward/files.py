"""A checkpoint's files: reading its tensors in any of the usual forms, and replacing it without risk.

Format 1 is one safetensors file, so that one rename replaces all of it. docs/margin-ranking.md lists what it holds.
"""

import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

Location = str | PathLike[str]
WEIGHTS, ADAPTER_CONFIG = "model.safetensors", "adapter_config.json"
VERSION_KEY, VERSION = "fastpref_format_version", "1"
BACKBONE, HEAD = "backbone.model.", "reward_head.weight"
MIXED_DTYPES = "fastpref_mixed_dtypes"  # in an exported configuration: do not cast the tensors to one dtype
EXPORTED = "fastpref_reward_model"  # likewise: it was a `RewardModel`
_WHOLE_MODELS = (WEIGHTS, "pytorch_model.bin", "pytorch_model_fsdp.bin")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_SCRATCH = ".saving-"
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|\b_(orig_mod|\w+_wrapped_module)\.|\bbase_model\.model\.")


def find(source: Location, name: str) -> str | None:
    """The local path of a file in a folder or on the Hub."""
    path: str | None = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    return path


def read_tensors(source: Location, *, adapter: bool = False) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors under their `plain_name`, mapped into memory, and the metadata. Without a file, both are empty."""
    for name in _ADAPTERS if adapter else _WHOLE_MODELS:
        if path := find(source, name):
            return _read(path)
        if index := find(source, f"{name}.index.json"):
            shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
            return {key: x for shard in shards for key, x in _read(cached_file(source, shard))[0].items()}, {}
    return {}, {}


def plain_name(name: str) -> str:
    """A tensor's name without what DDP, FSDP, `torch.compile` and a `PeftModel` put into it."""
    return _WRAPPERS.sub("", name)


@contextmanager
def replacing(folder: Location) -> Iterator[Path]:
    """A scratch folder, whose files are renamed into `folder` at the end. What a killed save left is removed first."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    with FileLock(lock := folder / ".saving.lock"):  # so that no other process's scratch folder is in use
        for stale in folder.glob(f"{_SCRATCH}*"):
            shutil.rmtree(stale)
        (scratch := folder / f"{_SCRATCH}{os.getpid()}").mkdir()
        try:
            yield scratch
            drafts = sorted(scratch.iterdir())
            for draft in drafts:
                with draft.open("rb+") as written:
                    os.fsync(written.fileno())
            for draft in drafts:
                draft.replace(folder / draft.name)
        finally:
            shutil.rmtree(scratch)
            with suppress(PermissionError):  # Windows removes it on release instead
                lock.unlink()


def _read(path: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    metadata: dict[str, str] = {}
    if path.endswith(".bin"):
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    else:
        try:
            with safe_open(path, "pt") as file:
                tensors, metadata = {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}
        except SafetensorError as error:
            raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    return {plain_name(name): tensor for name, tensor in tensors.items()}, metadata
