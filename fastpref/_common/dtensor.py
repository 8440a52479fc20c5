"""Recognising a DTensor without importing its module, which is slow."""

import sys

import torch


def is_distributed(tensor: object) -> bool:
    """Whether this is a DTensor. Nobody can hold one before its module is loaded."""
    if tensor is None or type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)
