"""For `VERL_USE_EXTERNAL_MODULES`: a platform for the CPU, and in vLLM's place a server of made-up rollouts."""

import collections
import os
import random
import sys
from types import SimpleNamespace
from unittest import mock

import ray
import torch
from verl.plugin.platform import platform_cuda, set_platform

from fastpref._startup.sitecustomize import when_imported

# `torch.cpu`, with the questions about memory that verl asks of a GPU
_MEMORY = "empty_cache", "max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved"
_DEVICE = SimpleNamespace(**vars(torch.cpu), **dict.fromkeys(_MEMORY, lambda: 0), mem_get_info=lambda: (0, 0))
_DEVICE.get_device_name = lambda: "CPU"


class Processor(platform_cuda.PlatformCUDA):
    """verl has no platform for a CPU. Its modules read this one when they are imported."""

    device_name, device_module = "cpu", _DEVICE

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings):
        pass


class Server:
    """A prompt's rollouts differ from each other, and are the same in every run."""

    def __init__(self):
        self.asked = collections.Counter()

    def generate(self, prompt_ids, **others):
        from verl.workers.rollout.replica import TokenOutput

        self.asked[prompt := bytes(token % 256 for token in prompt_ids)] += 1
        draw = random.Random(prompt + bytes([self.asked[prompt]]))
        ids = [*draw.choices(range(2, 258), k=draw.randint(1, 7)), 1]
        return TokenOutput(token_ids=ids, log_probs=[-5.0] * len(ids), extra_fields={"global_steps": 0})


def add_replica(module):
    class Replica(module.RolloutReplica):
        async def launch_servers(self):
            self._server_address, self._server_handle = "none", ray.remote(Server).remote()

    module.RolloutReplicaRegistry.register("vllm", lambda: Replica)


def drop_weights(module):
    module.get_rollout_class = lambda name, mode: lambda **settings: mock.AsyncMock()


def on_gloo(module):
    start = module.initialize_global_process_group_ray
    module.initialize_global_process_group_ray = lambda **options: start(**options | {"backend": "gloo"})


def reward(solution_str, **others):
    return sum(map(ord, solution_str)) % 97 / 97


if __name__ == os.environ.get("VERL_USE_EXTERNAL_MODULES"):
    set_platform(Processor())
    torch.Tensor.pin_memory = lambda tensor: tensor  # for the reference, which verl offloads
    sys.modules["megatron"] = None  # FSDP needs none of it, and it cannot be imported on the newest PyTorch
    when_imported("verl.workers.rollout.replica", add_replica)
    when_imported("verl.workers.rollout.base", drop_weights)
    when_imported("verl.utils.distributed", on_gloo)
    # Even with the dashboard and the statistics off, this server would ask clouds' metadata services where it runs.
    mock.patch("ray._private.node.Node.start_api_server").start()
