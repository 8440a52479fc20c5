"""The token counts, in what OpenRLHF's trainers send to TensorBoard and W&B."""

import functools
import sys
from typing import Any

from fastpref._trainers.report import Saving, say
from fastpref._trainers.seams import check_seam

RELEASE = "OpenRLHF 0.11.2"
SAVING = Saving("OpenRLHF's Actor", pack=False)  # of all the actors in this process


def join_logs() -> None:
    """Of the trainers that have been imported. The others may need vLLM, and are not training."""
    for module, owner in list(_UNJOINED):
        if (kind := getattr(sys.modules.get(f"openrlhf.trainer.{module}"), owner, None)) is not None:
            name, parameters, wrap = _UNJOINED.pop((module, owner))
            try:
                check_seam(kind, name, parameters, RELEASE)
            except ValueError as change:
                say(f"The logs of {owner} get no token counts. {change}")
            else:
                setattr(kind, name, functools.wraps(getattr(kind, name))(wrap(getattr(kind, name))))


def _into_argument(method: Any) -> Any:
    def logging(self: Any, args: Any, step: int, bar: Any, logs_dict: Any = None, *others: Any, **named: Any) -> None:
        method(self, args, step, bar, (logs_dict or {}) | SAVING.take(), *others, **named)
        SAVING.take()  # those of an evaluation

    return logging


def _into_result(method: Any) -> Any:
    return lambda *arguments, **keywords: method(*arguments, **keywords) | SAVING.take()


_LOGGING = "save_logs_and_checkpoints", "self, args, global_step, step_bar, logs_dict, client_states", _into_argument
_UNJOINED = {
    ("dpo_trainer", "DPOTrainer"): _LOGGING,
    ("sft_trainer", "SFTTrainer"): _LOGGING,
    ("ray.ppo_actor", "ActorPPOTrainer"): ("ppo_train", "self, kl_ctl", _into_result),
}
