"""Give a trainer the adapter that fits it, or leave it as it is and say why."""

import importlib
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from fastpref._trainers.report import say, say_stock
from fastpref._trainers.seams import around

_ADAPTERS = {"llamafactory": "fastpref._llamafactory", "swift": "fastpref._swift", "trl": "fastpref.trl._patch"}


def serve_trainer(trainer: Any) -> None:
    """Any Transformers `Trainer`. One that the user has patched keeps the user's options."""
    if vars(trainer).keys() & {"_fastpref_saving", "_fastpref_declined"}:
        return
    name = type(trainer).__name__
    try:
        _patch(trainer)
    except (ValueError, TypeError) as refusal:
        if "_fastpref_settings" in vars(trainer):  # TRL's adapter got as far as the data's stored scores
            say(f"{name} ignores the stored reference log-probs, as the stock trainer does. {refusal}")
            _patch(trainer, reference="model")
        else:
            trainer._fastpref_declined = True
            say_stock(name, refusal)


def _patch(trainer: Any, **options: str) -> None:
    if "unsloth" in sys.modules:
        raise ValueError("Unsloth has replaced the models' forward passes")
    adapter = _adapter_of(type(trainer))
    if adapter.__name__ == _ADAPTERS["trl"] and adapter.is_better_patched_later(trainer):
        around(trainer.callback_handler, "on_train_begin", partial(_on_train_begin, trainer))
        return
    with warnings.catch_warnings():  # the adapter's own line gives the same reason
        warnings.filterwarnings("ignore", ".*(runs this trainer unpacked|without shared prompts)")
        adapter.patch(trainer, pack=_pack(), **options)


def _on_train_begin(trainer: Any, handler: object, begin: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    serve_trainer(trainer)
    # ZeRO-3 would prefetch by our trial's pass, and TRL's own fused head fails on a weight that was prefetched.
    offload = getattr(getattr(trainer.model_wrapped, "optimizer", None), "parameter_offload", None)
    if offload is not None and offload.get_param_coordinator().is_record_trace():
        offload.get_param_coordinator()._invalidate_trace()
    return begin(*arguments, **keywords)


def serve_openrlhf(actor: Any) -> None:
    from fastpref.openrlhf._patch import serve

    serve(type(actor), _pack())


def _pack() -> Literal["auto", False]:
    return False if os.environ.get("PYTHON_FASTPREF_PACK") == "0" else "auto"


def _adapter_of(kind: type) -> Any:
    """The frameworks build on TRL's classes, so the nearest base decides."""
    for base in kind.__mro__:
        if (library := base.__module__.partition(".")[0]) in _ADAPTERS:
            return importlib.import_module(_ADAPTERS[library])
        if "_get_per_token_logps_and_entropies" in vars(base):  # as in Axolotl's asynchronous GRPO
            raise ValueError(f"{base.__name__} computes its log-probs in a way of its own")
    raise ValueError("fastpref serves the preference trainers of TRL, Axolotl, LLaMA-Factory and ms-swift")
