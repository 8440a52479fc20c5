"""For trainers that log the mean of all their logits, even of those that predict no label."""

import numpy as np
import torch
from torch import Tensor

from fastpref._api.scores import logprobs_of, mean_logits_of, only
from fastpref._autograd.inputs import Inputs
from fastpref.hf._adapter import HeadOutputs, Request, Targets, run


def with_mean_logits(request: Request, wanted: Tensor) -> HeadOutputs:
    """Three values for each position: its log-prob if that is `wanted`, its mean logit, and 1 if the model was fed it.

    They are 0 where `request` has no label. Give it a shifted one everywhere: only the wanted ones cost a scan.
    """
    by_slot = wanted.flatten().cpu().numpy()

    def head(inputs: Inputs, targets: Targets) -> list[Tensor]:
        keep = np.bincount(targets.owners, by_slot[targets.slots], len(targets.firsts)) > 0
        return [logprobs_of(only(inputs, keep)), means := mean_logits_of(inputs), torch.ones_like(means)]

    (logprobs, means, present), aux_loss, _ = run(request, head)
    return HeadOutputs([logprobs.masked_fill(~wanted, 0), means, present], aux_loss)
