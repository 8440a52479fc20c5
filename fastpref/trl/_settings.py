"""What a trainer is, and what it was patched with."""

from dataclasses import dataclass
from typing import Any

from fastpref.hf._adapter import CARRY_MIB

KINDS = ("DPOTrainer", "GRPOTrainer", "KTOTrainer", "RewardTrainer", "RLOOTrainer", "SFTTrainer")
SAMPLING_KINDS = ("GRPOTrainer", "RLOOTrainer")


@dataclass(frozen=True)
class Settings:
    pack: bool = False
    workspace_mib: float = 640
    backend: str = "auto"
    share: bool = True  # without it, packing only removes padding: the benchmark's baseline
    reference: str = "auto"
    carry_mib: float = CARRY_MIB
    unpacked_for: str | None = None  # why pack="auto" does not pack


def settings_of(trainer: Any) -> Settings:
    """The wrappers of a trainer's methods read these at each call, so patching again changes them all."""
    settings: Settings = trainer._fastpref_settings
    return settings


def keep_settings(trainer: Any, settings: Settings) -> None:
    trainer._fastpref_settings = settings


def stock_class(trainer: Any) -> Any:
    """The class of TRL's that `trainer` is, or derives from."""
    for each in type(trainer).__mro__:
        if each.__name__ in KINDS and each.__module__.startswith("trl.trainer."):
            return each
    raise TypeError(f"fastpref.trl takes an instance of TRL's {', '.join(KINDS)}, got {type(trainer).__name__}.")


def kind_of(trainer: Any) -> str:
    return str(stock_class(trainer).__name__)
