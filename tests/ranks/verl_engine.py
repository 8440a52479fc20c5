"""Run by test_verl.py in two processes, with the plug-in turned on: verl's FSDP engine, and its Megatron head."""

import os
import sys
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from tensordict import TensorDict
from verl.plugin.platform import platform_cuda, set_platform

import fastpref
from fastpref._tools.tiny import byte_tokenizer
from tests.support.helpers import assert_gradient, assert_values, problem
from tests.support.models import tiny

PROMPT, RESPONSE = 5, 6


class Processor(platform_cuda.PlatformCUDA):
    """verl has no platform for a CPU. Its modules read this one when they are imported."""

    device_name = "cpu"
    device_module = torch.cpu

    def current_device(self):
        return "cpu"


def rollouts():
    """Prompts padded on the left and responses on the right, as verl's trainer hands them over."""
    from verl.utils.tensordict_utils import assign_non_tensor
    from verl.workers.utils.padding import left_right_2_no_padding

    torch.manual_seed(dist.get_rank())
    ids, columns = torch.randint(2, 258, (4, PROMPT + RESPONSE)), torch.arange(PROMPT + RESPONSE)
    mask = ((columns >= torch.tensor([[0], [2], [3], [1]])) & (columns < torch.tensor([[11], [7], [9], [10]]))).long()
    fields = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    fields |= {"prompts": ids[:, :PROMPT], "responses": ids[:, PROMPT:], "response_mask": mask[:, PROMPT:]}
    fields |= {"old_log_probs": torch.randn(4, RESPONSE) / 10 - 5.5, "advantages": torch.randn(4, RESPONSE)}
    data = left_right_2_no_padding(TensorDict(fields, batch_size=4))
    assign_non_tensor(data, temperature=0.6, calculate_entropy=True, global_batch_size=8)
    assign_non_tensor(data, use_dynamic_bsz=False, micro_batch_size_per_gpu=2)
    return data


def train(folder, *, fused, unpadded):
    """Two PPO steps with an entropy bonus, under FSDP2: the losses, and the last gradients."""
    from verl.trainer.config import CheckpointConfig
    from verl.utils.tensordict_utils import assign_non_tensor
    from verl.workers import config
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
    from verl.workers.utils.losses import ppo_loss

    switches = {"use_remove_padding": unpadded, "use_fused_kernels": fused is not None}
    model = config.HFModelConfig(
        path=folder,
        override_config={"attn_implementation": "sdpa"},
        fused_kernel_options={"impl_backend": fused},
        **switches,
    )
    sharding = config.FSDPEngineConfig(
        strategy="fsdp2", mixed_precision={"param_dtype": "fp32"}, use_torch_compile=False
    )
    engine = FSDPEngineWithLMHead(model, sharding, config.FSDPOptimizerConfig(lr=1e-3), CheckpointConfig())
    actor = config.ActorConfig(strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True, entropy_coeff=0.1)
    losses = []
    with mock.patch.object(transformers.LlamaForCausalLM, "forward", transformers.LlamaForCausalLM.forward):
        engine.initialize()  # which replaces that forward
        for _ in range(2):
            assign_non_tensor(data := rollouts(), **switches)
            losses += engine.train_batch(data, partial(ppo_loss, actor))["loss"]
    return torch.tensor(losses), [each.grad.full_tensor() for each in engine.module.parameters()]


def saved(folder, *, tied):
    if dist.get_rank() == 0:
        tiny("llama", vocab_size=258, tie_word_embeddings=tied).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
    dist.barrier()
    return folder


def fsdp_engine(folder):
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    assert linear_cross_entropy.func.__module__.startswith("fastpref")
    true_losses, true_grads = train(folder, fused=None, unpadded=False)
    for fused, unpadded in [("torch", False), *product(("torch", "triton"), [True])]:
        losses, grads = train(folder, fused=fused, unpadded=unpadded)
        assert_values(losses, true_losses)
        for grad, true_grad in zip(grads, true_grads, strict=True):
            assert_gradient(grad, true_grad, 1e-3)


def megatron_head():
    """Each rank has half of the head's rows and half of the sequence."""
    from megatron.core import parallel_state
    from verl.models.mcore import model_forward_fused as fused

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    torch.manual_seed(0)
    hidden, weight, labels = problem(8, 1)
    upstream = [torch.randn(8), torch.randn(8)]
    halves = [each.detach().chunk(2)[dist.get_rank()].requires_grad_() for each in (hidden, weight)]
    with mock.patch.object(torch.cuda, "current_device", return_value="cpu"):
        output = fused.fused_output_processor(
            hidden_states=halves[0],
            output_layer=None,
            output_weight=halves[1],
            labels=labels.T,
            context=fused.FusedOutputProcessorContext(temperature=0.6),
            config=mock.Mock(sequence_parallel=True, config_logger_dir=""),
        )
        grads = torch.autograd.grad([output.log_probs, output.entropy], halves, upstream)
    true = fastpref.reference.token_stats(hidden[:, 0], weight, labels[:, 0], temperature=0.6)
    assert_values(output.log_probs, true.logprobs)
    assert_values(output.entropy, true.entropy)
    true_grads = torch.autograd.grad([true.logprobs, true.entropy], [hidden, weight], upstream)
    for grad, true_grad in zip(grads, true_grads, strict=True):
        assert_gradient(grad, true_grad.chunk(2)[dist.get_rank()])


if __name__ == "__main__":
    vars(torch.jit).setdefault("script", lambda function: function)  # Megatron names it, and PyTorch has dropped it
    set_platform(Processor())
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    fsdp_engine(saved(f"{sys.argv[1]}/tied", tied=True))
    with pytest.raises(ValueError, match="untied head"):
        train(saved(f"{sys.argv[1]}/untied", tied=False), fused="torch", unpadded=True)
    megatron_head()
    print("passed", flush=True)
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads can outlive the group, and then sometimes abort the interpreter's shutdown
