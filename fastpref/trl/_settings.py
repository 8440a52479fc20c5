"""What a trainer is, and what it was patched with."""

from dataclasses import dataclass
from typing import Any

from fastpref.hf._adapter import CARRY_MIB

KINDS = ("DPOTrainer", "GRPOTrainer", "KTOTrainer", "RewardTrainer", "RLOOTrainer", "SFTTrainer")
OWN_LOSS_KINDS = ("DistillationTrainer", "GKDTrainer", "ORPOTrainer", "CPOTrainer", "OnlineDPOTrainer")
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
    for each in (each for each in type(trainer).__mro__ if each.__module__.startswith("trl.")):
        if each.__name__ in ("GOLDTrainer", "ServerDistillationTrainer"):  # which share no loss with their bases
            break
        # Some classes in trl.experimental only subclass a stable trainer of the same name.
        if each.__name__ in KINDS + OWN_LOSS_KINDS and each.__name__ != each.__mro__[1].__name__:
            return each
    raise TypeError(
        f"fastpref.trl takes an instance of TRL's {', '.join(KINDS + OWN_LOSS_KINDS)}, got {type(trainer).__name__}. "
        "In its compute_loss, call fastpref.hf.model_logprobs or model_loss for log-probs, model_divergence_loss for a "
        "teacher's whole distribution, or model_gather_logprobs for a teacher's top k."
    )


def kind_of(trainer: Any) -> str:
    return str(stock_class(trainer).__name__)
