"""The weights that a policy began with, from which RLPR's baselines come however late a prompt is first seen."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastpref._common.dtensor import is_distributed
from fastpref.hf._model.ranks import gathers_weights


class InitialWeights:
    """A checksum of the trainable weights, and a copy of them on the host where they are whole."""

    def __init__(self, checksum: str | None = None, copies: dict[Tensor, Tensor] | None = None) -> None:
        self.checksum, self.copies = checksum, copies  # None: the model has not been seen yet

    def note(self, model: nn.Module, *, is_sound: bool) -> None:
        """Before each update. A weight that is seen for the first time, such as a new adapter's, is an initial one."""
        if not (is_sound or gathers_weights(model)):  # its weights may yet be mended. Shards must all act alike.
            return
        if self.copies is None:
            present = _checksum(model)
            self.checksum, self.copies = self.checksum or present, {}
            if present != self.checksum:  # a resumed run
                return
        elif not self.copies:
            return
        if gathers_weights(model):
            self.copies = {}
        else:
            new = (x for x in model.parameters() if x.requires_grad and not x.is_meta and x not in self.copies)
            self.copies |= {weight: weight.detach().to("cpu", copy=True) for weight in new}

    @contextmanager
    def restored(self, model: nn.Module) -> Iterator[None]:
        copies = {} if self.checksum in (None, _checksum(model)) else self.copies or None
        if copies is None:
            raise ValueError(
                "A prompt has no baseline yet, and the initial weights that it must come from are gone: the model is "
                "sharded, or the run was resumed. Before training or resuming, call scorer.baselines on all prompts, "
                "or reward.precompute_baselines(trainer) in TRL. Or give the scorer initial_model=."
            )
        trained = {weight: weight.data for weight in copies}
        try:
            for weight, initial in copies.items():
                weight.data = initial.to(weight.device, weight.dtype)
            yield
        finally:
            for weight, data in trained.items():
                weight.data = data


def _checksum(model: nn.Module) -> str:
    """Of this rank's part of the trainable weights. Their bits are added as integers, alike on every device."""
    for module in model.modules():
        if hasattr(module, "reshard"):  # FSDP2 keeps some weights gathered after a pass
            module.reshard()  # type: ignore[operator]
    weights = (x for x in model.parameters() if x.requires_grad and not x.is_meta)
    parts = (x.to_local() if is_distributed(x) else getattr(x, "ds_tensor", x) for x in weights)  # type: ignore[attr-defined]
    sums = [chunk.sum() for x in parts for chunk in x.detach().flatten().view(torch.int16).split(2**24)]
    return f"{sum(map(int, sums)) % 2**64:x}"
