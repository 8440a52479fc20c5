"""DeepSpeed's ZeRO-3 on gloo."""

import importlib

import torch


def skip_the_extension():
    """gloo needs no help from DeepSpeed's shared-memory extension, which takes minutes to compile."""
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def engine_for(model):
    import deepspeed

    skip_the_extension()
    settings = {"stage": 3, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": settings, "zero_allow_untested_optimizer": True}
    return deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.0), config=config)[0]
